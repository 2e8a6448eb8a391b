"""Two Transformers whose head reads one token: python examples/train_transformers.py MNIST OUT

MNIST is the folder of the four IDX files. The script trains each model normally and robustly, and
prints the errors on the test images. It resumes if it is run again. OUT/curves.png then shows the
robust runs.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdual
from crosscheck.cli import app
from crosscheck.data.datasets import load_dataset
from crosscheck.decide.classifier import attacked, decide
from crosscheck.train.ablation import with_averaged_mixing
from crosscheck.train.checkpoint import CHECKPOINT, load_checkpoint
from crosscheck.train.curves import curves_png
from fastdual.models import FourierTransformer, Transformer

EPS, SMALL_EPS, FEW = 0.08, 0.02, 300
BANDS, PATCH, CHANNELS, WIDTH, HIDDEN = 4, 7, 48, 20, 16
SHARED = (
    f"--eps {EPS} --clip 0 1 --batch-size 100 --focus 0.6 --validation 2000 --random-validation "
    "--certify-by interval"
)
RECIPES = {
    "robust": "--method ibp --epochs 12 --epoch-size 30000 --ramp 0 1.5 --rate 0.015",
    "standard": "--method standard --epochs 3 --rate 0.005 --evaluate 100 --evaluate-last 100",
}


class Tokens(nn.Module):
    """A blank token for the head, and then a token for each band of 7 rows of pixels.

    Each band has weights of its own, so that a sum of tokens still says where a stroke was.
    """

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(BANDS, BANDS * CHANNELS, PATCH, PATCH, groups=BANDS)
        self.bands = nn.Conv2d(BANDS * CHANNELS, BANDS * WIDTH, (1, 28 // PATCH), groups=BANDS)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.bands(self.patches(images.reshape(-1, BANDS, PATCH, 28)).relu())
        return F.pad(tokens.reshape(-1, BANDS, WIDTH), (0, 0, 1, 0))


def attention() -> nn.Module:
    body = Transformer(1 + BANDS, WIDTH, 10, heads=1, pooling="first", norm="none", hidden=HIDDEN)
    # It starts as the mean of the tokens, which does not widen their intervals.
    mix = body.get_submodule("encoder.blocks.0.mix")
    for name in ("value", "out"):
        nn.init.eye_(mix.get_parameter(f"{name}.weight"))
    for weight in mix.get_submodule("query").parameters():
        nn.init.zeros_(weight)
    nn.init.normal_(mix.get_parameter("key.weight"), std=1e-3)
    return on_images(body)


def fourier() -> nn.Module:
    return on_images(
        FourierTransformer(
            1 + BANDS, WIDTH, 10, gain=1, pooling="first", norm="none", hidden=HIDDEN
        )
    )


def on_images(body: nn.Module) -> nn.Module:
    # A random MLP would only widen the intervals of the first steps.
    nn.init.zeros_(body.get_parameter("encoder.blocks.0.mlp.2.weight"))
    return nn.Sequential(Tokens(), body)


def certified(graph: fastdual.Graph, region: fastdual.Ball, y: Tensor, method: str) -> Tensor:
    return torch.tensor([own.verdict == "certified" for own in decide(graph, region, y, method)])


@torch.no_grad()
def errors(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    """In percent. CROWN gets the images that neither intervals nor the attack decide."""
    graph, region = fastdual.trace(model, x[:1]), fastdual.Ball(x.double(), EPS, clip=(0, 1))
    wrong = model(x).argmax(1) != y
    by_intervals = certified(graph, region, y, "interval")
    broken, proved = wrong.clone(), by_intervals.clone()
    for part in (~wrong & ~proved).nonzero()[:, 0].split(100):
        broken[part] = attacked(graph, region[part], y[part])
    if (left := ~broken & ~proved).any():
        proved[left] = certified(graph, region[left], y[left], "crown")
    start = time.process_time()
    small = fastdual.Ball(x[:FEW].double(), SMALL_EPS, clip=(0, 1))
    at_small_eps = certified(graph, small, y[:FEW], "crown")
    seconds = time.process_time() - start
    averaged = with_averaged_mixing(model)
    assert averaged is not None
    failures = {
        "clean": wrong,
        "clean with averaged mixing": averaged(x).argmax(1) != y,
        "attacked": broken,
        "certified by intervals": ~by_intervals,
        "certified": ~proved,
        f"attacked at {SMALL_EPS}, first {FEW}": attacked(graph, small, y[:FEW]),
        f"certified at {SMALL_EPS}, first {FEW}": ~at_small_eps,
    }
    shares = {name: 100 * own.double().mean().item() for name, own in failures.items()}
    return shares | {"CPU seconds for the last": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    arguments = parser.parse_args()
    test = load_dataset(arguments.mnist, (1, 28, 28), 10)
    x, y = torch.from_numpy(test.x).float(), torch.from_numpy(test.y)
    logs = {}
    for training, recipe in RECIPES.items():
        for build in fourier, attention:
            out = arguments.out / f"{build.__name__}-{training}"
            files = "--data", str(arguments.mnist), "--out", str(out)
            words = "train", f"{__file__}:{build.__name__}", *files, *f"{recipe} {SHARED}".split()
            if status := app(words, standalone_mode=False):
                raise SystemExit(status)
            model, checkpoint = build().eval(), load_checkpoint(out / CHECKPOINT, {})
            assert checkpoint is not None
            model.load_state_dict(checkpoint.weights)
            print(out.name, json.dumps(errors(model, x, y), indent=2), flush=True)
            if training == "robust":
                logs[build.__name__.capitalize()] = checkpoint.log
    (arguments.out / "curves.png").write_bytes(curves_png(logs))


if __name__ == "__main__":
    main()
