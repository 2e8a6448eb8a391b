"""Sizes of certificates, and the times to write and recheck them.

`queries` takes each VNN-COMP query that is unsat and has a certificate, beside its search's time.
`images` takes the first test images, for each MLP and for `mnist-cnn`, with the LP's multipliers.
Times are CPU seconds after start-up. A search and a recheck each read all their files afresh.
Run the same command again to resume from the checkpoint. It prints the table of what is there.
"""

import argparse
import csv
import io
import json
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from networks import data_folder

from crosscheck.commands import tree_certificate  # noqa: F401  (loading it is start-up)
from crosscheck.commands.certificates import QueryCertificate
from crosscheck.commands.query_network import load_model
from crosscheck.commands.recheck import run_recheck
from crosscheck.commands.request import Request
from crosscheck.decide.classifier import decide
from crosscheck.decide.outcome import Clock
from crosscheck.decide.query import verify
from crosscheck.vnnlib import read_query
from exact.proof import NotProved, parse_certificate, read_onnx, recheck
from exact.proof.tree import EMPTY
from exact.proof_writer import write_certificate


def measure_query(network: Path, query_file: Path, seconds: float, file: Path) -> dict:
    try:
        certificate = QueryCertificate(file, network, read_query(query_file), query_file)
    except ValueError as error:
        return {"verdict": "not covered", "reason": str(error)}
    trees = certificate.trees_for(load_model([network], read_query(query_file)))
    start, query = time.process_time(), read_query(query_file)
    verdict = verify(load_model([network], query), query, Clock(seconds), trees=trees).verdict
    record = {"verdict": verdict, "search": time.process_time() - start}
    if verdict != "unsat":
        return record
    try:
        start = time.process_time()
        certificate.write(seconds)
    except NotProved as error:
        return record | {"reason": str(error)}
    record |= {"write": time.process_time() - start, "kB": file.stat().st_size / 1000}
    with redirect_stdout(io.StringIO()):
        start = time.process_time()
        record["proved"] = run_recheck(network, [file], True, query_file)
    record["recheck"] = time.process_time() - start
    read = parse_certificate(file.read_bytes(), read_onnx(network))
    return record | {"leaves": len(read.leaves.node) + int((read.trees.neuron == EMPTY).sum())}


def print_queries(records: list[dict]) -> None:
    unsat = [record for record in records if record["verdict"] == "unsat"]
    families = {f"`{record['family']}`": [] for record in unsat}
    for record in unsat:
        families[f"`{record['family']}`"].append(record)
    print("| Family | `unsat` | Rechecked | Leaves | kB | Search | Write | Recheck | Ratio |")
    print("|---|" + "--:|" * 8)
    for family, own in (dict(sorted(families.items())) | {"All": unsat}).items():
        proved = [r | {"ratio": r["recheck"] / r["search"]} for r in own if r.get("proved")]
        styles = {
            "leaves": ",.0f",
            "kB": ",.0f",
            "search": ".2f",
            "write": ".2f",
            "recheck": ".2f",
            "ratio": ".2f",
        }
        cells = [
            f"{median(values):{style}} ({max(values):{style}})" if values else ""
            for key, style in styles.items()
            for values in [[record[key] for record in proved]]
        ]
        print(f"| {family} | {len(own)} | {len(proved)} |", " | ".join(cells), "|")
    for record in records:
        if record["verdict"] != "not covered" and not record.get("proved"):
            print(
                f"{record['verdict']}, not rechecked: {record['query']} {record.get('reason', '')}"
            )


def queries(checkpoint: Path, only: str, seconds: float) -> None:
    records = [*map(json.loads, checkpoint.read_text().splitlines())]
    for folder in data_folder() / "vnncomp", data_folder() / "vnncomp2021":
        for row in csv.DictReader((folder / "instances.csv").read_text().splitlines()):
            key = f"{folder.name} {row['onnx']} {row['vnnlib']}"
            is_done = any(record["query"] == key for record in records)
            if row["verdict"] == "unsat" and re.search(only, key) and not is_done:
                with TemporaryDirectory() as scratch, checkpoint.open("a") as file:
                    files = folder / row["onnx"], folder / row["vnnlib"]
                    record = measure_query(*files, seconds, Path(scratch) / "proof.json")
                    records.append({"query": key, "family": row["vnnlib"].split("/")[0], **record})
                    print(json.dumps(records[-1]), file=file)
                print(records[-1], file=sys.stderr)
    print_queries(records)


def measure_images(network: Path, eps: float, images: int, folder: Path) -> str:
    mnist = data_folder() / "mnist"
    request = Request(network, mnist, eps, float("inf"), (0.0, 1.0), f"0:{images}", "test", None)
    task, model = request.load(), read_onnx(network)
    decisions = decide(task.graph, task.ball, task.labels, "lp-all")
    certified = [i for i, decision in enumerate(decisions) if decision.verdict == "certified"]
    writing, checking, sizes = [], [], []
    for i in certified:
        start = time.process_time()
        text = write_certificate(model, request.claim(task.ball.x[i].numpy(), int(task.labels[i])))
        writing.append(time.process_time() - start)
        if text is not None:
            sizes.append((folder / "proof.json").write_text(text) / 1000)
            start, fresh = time.process_time(), read_onnx(network)
            recheck(fresh, parse_certificate((folder / "proof.json").read_bytes(), fresh))
            checking.append(time.process_time() - start)
    row = f"| `{network.stem}` | {eps} | {len(certified)} | {len(checking)} |"
    if not checking:
        return f"{row} | | |"
    return f"{row} {median(sizes):.0f} | {median(writing):.2f} | {max(checking):.2f} |"


def images(checkpoint: Path, only: str, count: int) -> None:
    data = data_folder()
    rows = [*csv.DictReader((data / "lp-barrier/table1.csv").read_text().splitlines())]
    radii = {data / f"lp-barrier/{row['network']}.onnx": float(row["eps"]) for row in rows[::-1]}
    radii |= dict.fromkeys(data.glob("lp-barrier/mlp-*.onnx"), 0.01)
    radii[data / "wong-kolter/mnist-cnn.onnx"] = 0.1
    for network, eps in sorted(radii.items()):
        if re.search(only, network.stem) and f"`{network.stem}`" not in checkpoint.read_text():
            with TemporaryDirectory() as folder, checkpoint.open("a") as file:
                print(measure_images(network, eps, count, Path(folder)), file=file)
    print("| Network | ε | Certified | Rechecked | Median kB | Median write | Slowest recheck |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(checkpoint.read_text(), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["queries", "images"])
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file of finished rows")
    parser.add_argument("--only", default="", help="a regular expression for the files' names")
    parser.add_argument("--seconds", type=float, default=60, help="for each query's search")
    parser.add_argument("--images", type=int, default=5)
    arguments = parser.parse_args()
    arguments.checkpoint.touch()
    if arguments.table == "queries":
        queries(arguments.checkpoint, arguments.only, arguments.seconds)
    else:
        images(arguments.checkpoint, arguments.only, arguments.images)


if __name__ == "__main__":
    main()
