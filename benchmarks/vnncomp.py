"""`dualcheck verify` on the VNN-COMP 2021 instances, with every `sat` replayed on onnxruntime.

All instances run in this process, so each time-out is shortened by the CPU time of start-up.
Rounds with growing limits decide the easy instances first; the last round has the full time-outs.
Run the same command again to resume from the checkpoint. It prints the table of what is there.
"""

import argparse
import csv
import io
import json
import math
import os
import re
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

DECIDED = ("sat", "unsat")


def replays(model: Path, query: Path, result: str) -> bool:
    """Whether the result file's input is in the query's box, and bad on onnxruntime."""
    import numpy as np
    import onnxruntime

    from crosscheck.vnnlib import read_query

    x = [float(value) for value in re.findall(r"\(X_\d+ (\S+)\)", result)]
    session = onnxruntime.InferenceSession(model)
    (spec,) = session.get_inputs()
    shape = [length if isinstance(length, int) else 1 for length in spec.shape]
    (y,) = session.run(None, {spec.name: np.array(x, np.float32).reshape(shape)})
    return any(r.contains(x) and r.is_bad(y.ravel().tolist()) for r in read_query(query).regions)


def run(model: Path, query: Path, seconds: float) -> dict:
    from crosscheck.commands.verify import run_verify

    wall, cpu = time.monotonic(), time.process_time()
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        result = Path(folder) / "result.txt"
        try:
            run_verify(query, [str(model)], seconds, result, as_real=False, as_json=True)
            outcome = json.loads(output.getvalue())
        except ValueError as error:
            outcome = {"verdict": "error", "stage": "", "reason": str(error)}
        record = {key: outcome[key] for key in ("verdict", "stage", "reason")}
        record |= {"wall": time.monotonic() - wall, "cpu": time.process_time() - cpu}
        if record["verdict"] == "sat":
            record["replays"] = replays(model, query, result.read_text())
    return record


def print_table(instances: dict[str, dict], records: dict[str, dict]) -> None:
    print(
        "| Network | Instances | `sat` | `unsat` | Undecided | Wrong | Most seconds | CPU seconds |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    groups: dict[str, list[str]] = {}
    for key, row in instances.items():
        folder = row["onnx"].split("/")[0]
        name = folder if folder in ("acasxu", "test") else row["onnx"].removesuffix(".onnx")
        groups.setdefault(f"`{name}`", []).append(key)
    for name, keys in (groups | {"All": list(instances)}).items():
        done = {k: records[k] for k in keys if records.get(k, {}).get("verdict") in DECIDED}
        sat = sum(record["verdict"] == "sat" for record in done.values())
        wrong = sum(
            record["verdict"] != instances[key]["verdict"] or not record.get("replays", True)
            for key, record in done.items()
        )
        longest = max((record["wall"] + record["start"] for record in done.values()), default=0)
        cpu = sum(record["cpu"] for record in done.values())
        counts = len(keys), sat, len(done) - sat, len(keys) - len(done), wrong, longest, cpu
        print(f"| {name} |", " | ".join(f"{count:.0f}" for count in counts), "|")
    for key, row in instances.items():
        if (record := records.get(key)) is None:
            print(f"not run: {key}")
        elif record["verdict"] not in DECIDED:
            print(f"{record['verdict']} in {record['limit']:g} of {row['timeout']} s: {key}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--limits", type=float, nargs="*", default=[30, math.inf], help="seconds")
    parser.add_argument("--only", default="", help="a regular expression for 'network query'")
    parser.add_argument("--again", action="store_true", help="retry every undecided instance")
    arguments = parser.parse_args()
    folder = Path(os.environ["DUALCHECK_DATA"]) / "vnncomp2021"
    rows = csv.DictReader((folder / "instances.csv").read_text().splitlines())
    instances = {f"{row['onnx']} {row['vnnlib']}": row for row in rows}
    arguments.checkpoint.touch()
    lines = arguments.checkpoint.read_text().splitlines()
    records = {record["instance"]: record for record in map(json.loads, lines)}
    loaded = "decide.query", "commands.verify", "decide.solvers"
    for module in loaded if arguments.limits else ():
        import_module(f"crosscheck.{module}")
    start = time.process_time()
    for cap in arguments.limits:
        for key, row in instances.items():
            limit, last = min(cap, float(row["timeout"])), records.get(key, {})
            if last.get("verdict") in DECIDED or not re.search(arguments.only, key):
                continue
            if arguments.again or last.get("limit", 0) < limit:
                seconds = min(limit, float(row["timeout"]) - start)
                record = run(folder / row["onnx"], folder / row["vnnlib"], seconds)
                records[key] = {"instance": key, "limit": limit, "start": start, **record}
                with arguments.checkpoint.open("a") as file:
                    print(json.dumps(records[key]), file=file)
                print(records[key], file=sys.stderr)
    print_table(instances, records)


if __name__ == "__main__":
    main()
