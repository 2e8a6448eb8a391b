"""`dualcheck verify` on competition queries, with every `sat` replayed on onnxruntime.

Each query has a process of its own, so its time includes start-up. Rounds with growing limits
decide the easy ones first, and no limit exceeds a query's own time-out. Run the same command again
to resume from the checkpoint. It prints the table of what is there.

With --peer, that command runs in dualcheck's place, and the two are compared where both have run.
It gets {onnx} and {vnnlib}, which are unzipped, and {seconds}. It must write the competition's
result file to {result}.
"""

import argparse
import csv
import gzip
import json
import math
import os
import re
import resource
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

DECIDED = ("sat", "unsat")
TIMEOUT = 60  # where the set gives none
OVERRUN = 30  # seconds past its limit at which a tool is killed
DUALCHECK = (
    f"{shlex.quote(str(Path(sys.executable).with_name('dualcheck')))} verify {{vnnlib}} "
    "--network {onnx} --timeout {seconds} --result-file {result} --json"
)


def replays(model: Path, query: Path, result: str) -> bool:
    """Whether the result file's input is in the query's box, and bad on onnxruntime."""
    import numpy as np
    import onnxruntime

    from crosscheck.vnnlib import read_query

    x = [float(value) for value in re.findall(r"\(X_\d+ +([^\s)]+)\)", result)]
    session = onnxruntime.InferenceSession(model)
    (spec,) = session.get_inputs()
    shape = [length if isinstance(length, int) else 1 for length in spec.shape]
    (y,) = session.run(None, {spec.name: np.array(x, np.float32).reshape(shape)})
    return any(r.contains(x) and r.is_bad(y.ravel().tolist()) for r in read_query(query).regions)


def unzipped(path: Path, folder: Path) -> Path:
    if path.suffix != ".gz":
        return path
    (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder / path.stem


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command: str, model: Path, query: Path, seconds: float) -> dict:
    with TemporaryDirectory() as name:
        folder = Path(name)
        model, query, result = unzipped(model, folder), unzipped(query, folder), folder / "result"
        fields = {"onnx": model, "vnnlib": query, "seconds": f"{seconds:g}", "result": result}
        words = [word.format(**fields) for word in shlex.split(command)]
        wall, cpu, printed = time.monotonic(), children_cpu(), b""
        with suppress(subprocess.TimeoutExpired):
            printed = subprocess.run(words, capture_output=True, timeout=seconds + OVERRUN).stdout
        record = {"wall": time.monotonic() - wall, "cpu": children_cpu() - cpu}
        text = result.read_text() if result.exists() else ""
        record["verdict"] = (text.split() or ["error"])[0]
        if command == DUALCHECK and printed:
            record |= {key: json.loads(printed)[key] for key in ("stage", "reason")}
            if record["verdict"] == "sat":
                record["replays"] = replays(model, query, text)
    return record


def print_table(instances: dict[str, dict], records: dict[str, dict]) -> None:
    print("| Family | Queries | `sat` | `unsat` | Undecided | Wrong | Most seconds | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    groups: dict[str, list[str]] = {}
    for key, row in instances.items():
        groups.setdefault(f"`{row['vnnlib'].split('/')[0]}`", []).append(key)
    for name, keys in (groups | {"All": list(instances)}).items():
        done = {k: records[k] for k in keys if records.get(k, {}).get("verdict") in DECIDED}
        sat = sum(record["verdict"] == "sat" for record in done.values())
        wrong = sum(
            record["verdict"] != instances[key]["verdict"] or not record.get("replays", True)
            for key, record in done.items()
        )
        longest = max((record["wall"] for record in done.values()), default=0)
        cpu = sum(record["cpu"] for record in done.values())
        counts = len(keys), sat, len(done) - sat, len(keys) - len(done), wrong, longest, cpu
        print(f"| {name} |", " | ".join(f"{count:.0f}" for count in counts), "|")
    for key, record in records.items():
        if record["verdict"] not in DECIDED:
            print(f"{record['verdict']} in {record['limit']:g} s: {key}")
    print(f"not run: {len(instances.keys() - records.keys())}")


def print_comparison(ours: dict[str, dict], peers: dict[str, dict]) -> None:
    """Over the queries that both have run, and that dualcheck did not decide before branching."""
    pairs = [
        (ours[key], peers[key])
        for key in ours.keys() & peers.keys()
        if ours[key].get("stage") == "splitting" or ours[key]["verdict"] not in DECIDED
    ]
    decided = [tuple(record["verdict"] in DECIDED for record in pair) for pair in pairs]
    print(
        f"Of {len(pairs)} that need branching, both decide {decided.count((True, True))}, "
        f"only dualcheck {decided.count((True, False))} and only the peer "
        f"{decided.count((False, True))}."
    )
    both = [pair for pair, own in zip(pairs, decided, strict=True) if all(own)]
    for clock in ("wall", "cpu") if both else ():
        ratios = [peer[clock] / own[clock] for own, peer in both]
        print(
            f"The peer's {clock} time over dualcheck's: {geometric_mean(ratios):.1f} in the "
            f"geometric mean, from {min(ratios):.1f} to {max(ratios):.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=["vnncomp2021", "vnncomp"], default="vnncomp2021")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--limits", type=float, nargs="*", default=[math.inf], help="seconds")
    parser.add_argument("--only", default="", help="a regular expression for 'network query'")
    parser.add_argument("--again", action="store_true", help="retry every undecided query")
    parser.add_argument("--peer", metavar="COMMAND", help="run this tool instead")
    arguments = parser.parse_args()
    folder = Path(os.environ["DUALCHECK_DATA"]) / arguments.set
    rows = csv.DictReader((folder / "instances.csv").read_text().splitlines())
    instances = {f"{row['onnx']} {row['vnnlib']}": row for row in rows}
    arguments.checkpoint.touch()
    by_tool: dict[str, dict[str, dict]] = {"dualcheck": {}, "peer": {}}
    for record in map(json.loads, arguments.checkpoint.read_text().splitlines()):
        if record["instance"] in instances:
            by_tool[record.get("tool", "dualcheck")][record["instance"]] = record
    tool = "peer" if arguments.peer else "dualcheck"
    records = by_tool[tool]
    for cap in arguments.limits:
        for key, row in instances.items():
            limit, last = min(cap, float(row.get("timeout", TIMEOUT))), records.get(key, {})
            if last.get("verdict") in DECIDED or not re.search(arguments.only, key):
                continue
            if arguments.again or last.get("limit", 0) < limit:
                files = folder / row["onnx"], folder / row["vnnlib"]
                record = run(arguments.peer or DUALCHECK, *files, limit)
                records[key] = {"tool": tool, "instance": key, "limit": limit, **record}
                with arguments.checkpoint.open("a") as file:
                    print(json.dumps(records[key]), file=file)
                print(records[key], file=sys.stderr)
    print_table(instances, records)
    if by_tool["peer"]:
        print_comparison(by_tool["dualcheck"], by_tool["peer"])


if __name__ == "__main__":
    main()
