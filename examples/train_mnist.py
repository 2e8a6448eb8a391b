"""Robust and standard training on MNIST: python examples/train_mnist.py MNIST_FOLDER OUT

It runs the commands that it prints, and resumes them if it is run again. OUT/robust/model.onnx is
then the robust network, and OUT/curves.png shows all the runs.
"""

import argparse
import json
import shlex
from pathlib import Path

from crosscheck.cli import app
from crosscheck.train.curves import curves_png

HELD_OUT = "--validation 5000 --focus 0.8"
RECIPES = {
    # Its bounds take far longer than its training, so it is evaluated on fewer images.
    "standard": "--method standard --epochs 10 --epoch-size 20000 --focus 0.8 "
    "--evaluate 100 --evaluate-last 1000",
    "intervals": f"{HELD_OUT} --method ibp --epochs 24 --epoch-size 80000 --batch-size 100 "
    "--rate 0.005 --weight-decay 0.01 --train-eps 0.1 --ramp 0 3 --shift 1 --clean-weight 0.5 "
    "--evaluate 300",
    "dual": f"{HELD_OUT} --method dual --epochs 8 --epoch-size 20000 --rate 0.0007 "
    "--train-eps 0.09 --ramp 0 0 --shift 0.7 --clean-weight 0.5 --evaluate 1000",
    "robust": f"{HELD_OUT} --method dual --epochs 2 --epoch-size 18000 --rate 0.0003 "
    "--train-eps 0.1 --ramp 0 0 --clean-weight 0.3 --evaluate 1000",
}
STARTS = {"dual": "intervals", "robust": "dual"}


def curves(out: Path) -> bytes:
    def log(*names: str) -> list[dict]:
        texts = ((out / name / "log.jsonl").read_text(encoding="utf-8") for name in names)
        entries = (json.loads(line) for text in texts for line in text.splitlines())
        return [entry | {"epoch": epoch} for epoch, entry in enumerate(entries, 1)]

    return curves_png(
        {
            "Standard, 100 test images": log("standard"),
            "Robust, on intervals, 300 held-out images": log("intervals"),
            "Then on the dual, 1,000 held-out images": log("dual", "robust"),
        }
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
        start = ("--start-from", arguments.out / STARTS[name]) if name in STARTS else ()
        dualcheck("train", "cnn", *task, "--out", arguments.out / name, *start, *recipe.split())
    (arguments.out / "curves.png").write_bytes(curves(arguments.out))
    dualcheck("certify", arguments.out / "robust/model.onnx", *task, "--method", "crown")
    dualcheck("check", arguments.out / "robust/model.onnx", *task, "--select", "0:20")


if __name__ == "__main__":
    main()
