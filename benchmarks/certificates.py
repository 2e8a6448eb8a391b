"""Writes and rechecks certificates of the first test images, for each MLP and for `mnist-cnn`.

Times are CPU seconds after start-up. A recheck reads the network and the certificate afresh.
"""

import argparse
import csv
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from networks import data_folder

from crosscheck.commands.request import Request
from crosscheck.decide.classifier import decide
from exact.proof import parse_certificate, read_onnx, recheck
from exact.proof_writer import write_certificate


def measure(network: Path, eps: float, images: int, folder: Path) -> str:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file of finished rows")
    arguments, data = parser.parse_args(), data_folder()
    rows = [*csv.DictReader((data / "lp-barrier/table1.csv").read_text().splitlines())]
    radii = {data / f"lp-barrier/{row['network']}.onnx": float(row["eps"]) for row in rows[::-1]}
    radii |= dict.fromkeys(data.glob("lp-barrier/mlp-*.onnx"), 0.01)
    radii[data / "wong-kolter/mnist-cnn.onnx"] = 0.1
    arguments.checkpoint.touch()
    for network, eps in sorted(radii.items()):
        if f"`{network.stem}`" not in arguments.checkpoint.read_text():
            with TemporaryDirectory() as folder, arguments.checkpoint.open("a") as file:
                print(measure(network, eps, arguments.images, Path(folder)), file=file)
    print("| Network | ε | Certified | Rechecked | Median kB | Median write | Slowest recheck |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(arguments.checkpoint.read_text(), end="")


if __name__ == "__main__":
    main()
