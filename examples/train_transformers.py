"""Two small Transformers on MNIST patches, each trained robustly and normally:

    python examples/train_transformers.py MNIST_FOLDER OUT

It runs the commands that it prints, and resumes them if it is run again. OUT/curves.png then shows
all four runs.
"""

import argparse
import json
from pathlib import Path

from train_mnist import dualcheck

from crosscheck.train.curves import curves_png

SHARED = "--epochs 8 --epoch-size 10000 --focus 0.7 --rate 0.008 --init keep --evaluate 200"
ROBUST = "--ramp 0 1.5 --clean-weight 0.2"
RUNS = {
    "fourier-robust": f"fourier-transformer --method dual {ROBUST}",
    "fourier-standard": "fourier-transformer --method standard",
    # The dual's own boxes take too long for 10,000 images; it is run on a few below.
    "attention-standard": "transformer --method standard --certify-by interval",
    "attention-robust": f"transformer --method ibp {ROBUST} --certify-by interval",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    arguments = parser.parse_args()
    task = "--data", arguments.mnist, "--eps", 0.08, "--clip", 0, 1
    logs = {}
    for name, recipe in RUNS.items():
        out = arguments.out / name
        dualcheck("train", *f"{recipe} {SHARED}".split(), *task, "--out", out)
        dualcheck("certify", out / "model.onnx", *task, "--method", "crown", "--select", ":100")
        lines = (out / "log.jsonl").read_text(encoding="utf-8").splitlines()
        logs[name] = [json.loads(line) for line in lines]
    (arguments.out / "curves.png").write_bytes(curves_png(logs))


if __name__ == "__main__":
    main()
