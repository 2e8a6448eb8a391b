"""Where the bounds of an attention classifier and of a Fourier classifier lose their tightness:

    python examples/study_transformers.py MNIST_FOLDER OUT

It trains one small classifier of each kind on digits of 8 × 8 pixels, and studies both. Their
tables and figures go to OUT/attention and OUT/fourier. With `--norm centre` their LayerNorms only
subtract the mean.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import crosscheck
import fastdual
from crosscheck.data.datasets import load_dataset
from fastdual.models import FourierTransformer, PatchEmbedding, Transformer

CLASSIFIERS = {"attention": Transformer, "fourier": FourierTransformer}
TOKENS, WIDTH, CLASSES = 4, 8, 10
STEPS, BATCH = 3000, 128
RADII = (0.01, 0.02)
POLICIES = ["wong-kolter", "crown", "optimized"]


def digits(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """The middle 24 × 24 pixels of each digit, averaged down to 8 × 8."""
    data = load_dataset(folder, (1, 28, 28), CLASSES, split=split)
    images = torch.from_numpy(data.x).float()
    return F.avg_pool2d(images[..., 2:26, 2:26], 3), torch.from_numpy(data.y)


def trained(kind: str, norm: str, x: Tensor, y: Tensor) -> nn.Module:
    torch.manual_seed(0)
    classifier = CLASSIFIERS[kind](TOKENS, WIDTH, CLASSES, norm=norm, pooling="flatten")
    model = nn.Sequential(OrderedDict(patches=PatchEmbedding(1, 4, WIDTH), net=classifier))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS)
    for batch in torch.randint(len(x), (STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def closest_margin(logits: Tensor) -> Tensor:
    """One objective for each example: the predicted class against the runner-up."""
    first, second = F.one_hot(logits.topk(2).indices, CLASSES).unbind(1)
    return (first - second).unsqueeze(1).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--examples", type=int, default=16, help="how many test digits to study")
    parser.add_argument("--norm", choices=["layer", "centre"], default="layer")
    arguments = parser.parse_args()
    train, (x, y) = digits(arguments.mnist, "train"), digits(arguments.mnist, "test")
    for kind in CLASSIFIERS:
        model = trained(kind, arguments.norm, *train)
        logits = model(x).detach()
        print(f"\n{kind}: {(logits.argmax(1) == y).float().mean():.1%} of test digits are right\n")
        region = fastdual.Ball(x[: arguments.examples], RADII[0], clip=(0, 1))
        C = closest_margin(logits[: arguments.examples])
        result = crosscheck.study(
            model,
            region,
            C,
            eps=RADII,
            policies=POLICIES,
            intermediate="crown",
            tighter="optimized",
        )
        print(result)
        folder = arguments.out / kind
        result.save_figures(folder, "svg")
        result.to_csv(folder / "bounds.csv")
        result.to_csv(folder / "parts.csv", "parts")


if __name__ == "__main__":
    main()
