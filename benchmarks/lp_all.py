"""The LP-ALL column of Salman et al.'s Table 1, by `dualcheck certify --method lp-all`.

With --records, an interrupted run goes on where it stopped; its times then cover only the rest.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path

from networks import data_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--records", type=Path, help="a folder for the record files")
    arguments = parser.parse_args()
    data = data_folder()
    print("| Network | ε | Published | Measured | Attack | Undecided | Seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for row in csv.DictReader((data / "lp-barrier/table1.csv").read_text().splitlines()):
        command = [Path(sys.executable).with_name("dualcheck"), "certify", "--method", "lp-all"]
        command += [data / f"lp-barrier/{row['network']}.onnx", "--data", data / "mnist", "--json"]
        command += ["--eps", row["eps"], "--clip", "0", "1", "--jobs", arguments.jobs]
        if arguments.records:
            command += ["--records", arguments.records / f"{row['network']}-{row['eps']}.jsonl"]
        start = time.perf_counter()
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(
            f"| {row['network']} | {row['eps']} | {row['lp_all']} "
            f"| {100 * result['certified_error']:.2f} | {100 * result['attack_error']:.2f} "
            f"| {result['undecided']} | {time.perf_counter() - start:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
