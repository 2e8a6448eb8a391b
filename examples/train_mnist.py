"""Robust and standard training on MNIST: python examples/train_mnist.py MNIST_FOLDER OUT

It runs the commands that it prints, and resumes them if it is run again. OUT/robust/model.onnx is
then the robust network, and OUT/curves.png shows both runs.
"""

import argparse
import json
import shlex
from pathlib import Path

from torch import nn

from crosscheck.cli import app
from crosscheck.train.curves import curves_png

RECIPES = {
    # Its bounds take far longer than its training, so it is evaluated on fewer images.
    "standard": "--method standard --epochs 10 --epoch-size 20000 --focus 0.8 "
    "--evaluate 100 --evaluate-last 1000",
    "robust": "--method ibp --attack-weight 0.9 --train-eps 0.12 --epochs 30 --ramp 0 9 "
    "--batch-norm --shift 1 --l1 2e-6 --rate 0.003 --cool-down 0.7 --batch-size 128 "
    "--max-gradient 10 --validation 2000 --random-validation --evaluate 200",
}


def large_cnn() -> nn.Module:
    """A network of 877,000 weights, for a longer run. docs/training.md has its command."""
    convolutions = nn.Conv2d(1, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1), nn.Conv2d(64, 64, 3, 1, 1)
    model = nn.Sequential()
    for convolution in convolutions:
        model.extend([convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Linear(64 * 7 * 7, 256), nn.BatchNorm1d(256), nn.ReLU()])
    return model.append(nn.Linear(256, 10))


def curves(out: Path) -> bytes:
    def log(name: str) -> list[dict]:
        text = (out / name / "log.jsonl").read_text(encoding="utf-8")
        return [json.loads(line) for line in text.splitlines()]

    return curves_png(
        {"Standard, 100 test images": log("standard"), "Robust, 200 held-out images": log("robust")}
    )


def dualcheck(*words: object) -> None:
    arguments = [str(word) for word in words]
    print("dualcheck", shlex.join(arguments), flush=True)
    if status := app(arguments, standalone_mode=False):
        raise SystemExit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    arguments = parser.parse_args()
    task = "--data", arguments.mnist, "--eps", 0.08, "--clip", 0, 1
    for name, recipe in RECIPES.items():
        dualcheck("train", "cnn", *task, "--out", arguments.out / name, *recipe.split())
    (arguments.out / "curves.png").write_bytes(curves(arguments.out))
    dualcheck("certify", arguments.out / "robust/model.onnx", *task, "--method", "optimized")
    dualcheck("check", arguments.out / "robust/model.onnx", *task, "--select", "0:20")


if __name__ == "__main__":
    main()
