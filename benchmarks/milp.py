"""The true robust error of a row of Salman et al.'s Table 1, by a complete method of `certify`.

Rounds with growing time limits decide the easy images first. The run ends when every image is
decided or its minutes are spent. Run the same command again to resume from the checkpoint.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from vnncomp import children_cpu

TIME_LIMITS = (2, 15, 60, 240, 960, 3600)


def last_records(records: Path) -> list[dict]:
    """One for each image. A killed run may leave a last line that is not whole."""
    lines = records.read_text().split("\n")[1:-1] if records.exists() else []
    return list({record["example"]: record for record in map(json.loads, lines)}.values())


def verdicts(records: Path) -> Counter[str]:
    return Counter(record["verdict"] for record in last_records(records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", help="such as lpd-mlp-b-0.1")
    parser.add_argument("--eps", type=float, help="of its row, if that is not the network's first")
    parser.add_argument("--limits", type=float, nargs="+", default=TIME_LIMITS, help="seconds")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--method", choices=["complete", "milp"], default="milp")
    arguments = parser.parse_args()
    data, folder = Path(os.environ["DUALCHECK_DATA"]), arguments.checkpoint / arguments.network
    rows = csv.DictReader((data / "lp-barrier/table1.csv").read_text().splitlines())
    own = [row for row in rows if row["network"] == arguments.network]
    row = next((row for row in own if arguments.eps in (None, float(row["eps"]))), None)
    if row is None:
        parser.error("table1.csv has no row with this network and ε")
    folder = folder / row["eps"] / arguments.method
    folder.mkdir(parents=True, exist_ok=True)
    records, clock = folder / "records.jsonl", folder / "seconds.json"
    spent = json.loads(clock.read_text()) if clock.exists() else {"wall": 0, "cpu": 0}
    command = [Path(sys.executable).with_name("dualcheck"), "certify", "--method", arguments.method]
    command += [data / f"lp-barrier/{row['network']}.onnx", "--data", data / "mnist"]
    command += ["--eps", row["eps"], "--clip", "0", "1", "--records", records]
    command += ["--counterexamples", folder / "counterexamples"]
    for limit in arguments.limits:
        counts, left = verdicts(records), 60 * arguments.minutes - spent["wall"]
        tried = [record.get("time_limit", limit) >= limit for record in last_records(records)]
        if left <= 0 or sum(tried) == 10_000:
            continue
        # After the first round, each image is recorded as soon as it is decided.
        options = [
            "--time-limit",
            str(limit),
            "--chunk-size",
            "1" if counts.total() == 10_000 else "200",
        ]
        start, cpu = time.monotonic(), children_cpu()
        try:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run([*command, *options], stdout=sys.stderr, timeout=left, check=True)
        finally:
            spent["wall"] += time.monotonic() - start
            spent["cpu"] += children_cpu() - cpu
            clock.write_text(json.dumps(spent))
        print(f"limit {limit} s: {dict(verdicts(records))} after {spent}", file=sys.stderr)
    counts = verdicts(records)
    broken, certified = counts["misclassified"] + counts["attacked"], counts["certified"]
    print("| Network | ε | Published | Measured | Undecided | Wall seconds | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(
        f"| `{row['network']}` | {row['eps']} | {row['milp_lower']} to {row['milp_upper']} "
        f"| {broken / 100:.2f} to {100 - certified / 100:.2f} | {10_000 - broken - certified} "
        f"| {spent['wall']:.0f} | {spent['cpu']:.0f} |"
    )


if __name__ == "__main__":
    main()
