"""Peak memory of `dualcheck certify` on each lp-barrier network (Linux)."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from networks import data_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eps", default="0.1")
    parser.add_argument("--select", default=":")
    parser.add_argument("--networks", default="*", help="a pattern for their names")
    arguments = parser.parse_args()
    data = data_folder()
    print("| Network | Examples | Certified | Peak memory (MB) |\n|---|--:|--:|--:|")
    for network in sorted((data / "lp-barrier").glob(f"{arguments.networks}.onnx")):
        command = [Path(sys.executable).with_name("dualcheck"), "certify", network, "--json"]
        command += ["--data", data / "mnist", "--eps", arguments.eps, "--clip", "0", "1"]
        command += ["--method", "wong-kolter", "--select", arguments.select]
        command += ["--chunk-size", "200"]  # what a whole data set gets
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            counts = json.load(run.stdout)
            peak = os.wait4(run.pid, 0)[2].ru_maxrss / 1024
        print(
            f"| {network.stem} | {counts['examples']} | {counts['certified']} | {peak:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
