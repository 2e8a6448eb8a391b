"""`alpha="optimized"` beside auto_LiRPA's α-CROWN on tanh, sigmoid and GELU MLPs, in float32.

Both run at their defaults, on the margins of the same MNIST images. Each network is trained here,
for one pass over the other test images. auto_LiRPA has to be importable.
"""

import argparse
import copy
import itertools
import warnings

import torch
import torch.nn.functional as F
from alpha_crown import alpha_crown
from auto_LiRPA.operators.gelu import GELU
from networks import mnist
from timing import DEVICE, Tool, machine, timed
from torch import Tensor, nn

import fastdual

ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "GELU": nn.GELU}
SHAPES = ((2, 30), (4, 100))  # hidden layers, and their width
RADII = (0.005, 0.02, 0.06)


def trained(activation: type[nn.Module], depth: int, width: int, skipped: int) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(784, width), activation()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), activation()]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(DEVICE)
    adam, (x, labels) = torch.optim.Adam(model.parameters(), 5e-3), mnist(10_000)
    for images, own in zip(x[skipped:].split(32), labels[skipped:].split(32), strict=True):
        adam.zero_grad()
        F.cross_entropy(model(images), own).backward()
        adam.step()
    return model.requires_grad_(False)


def ours(model: nn.Sequential, eps: float) -> Tool:
    def run(x: Tensor, c: Tensor) -> Tensor:
        ball = fastdual.Ball(x, eps, clip=(0, 1))
        return fastdual.bound(model, ball, c, "optimized", upper=False).lower

    return run


def compare(name: str, depth: int, width: int, images: int) -> None:
    model, (x, labels) = trained(ACTIVATIONS[name], depth, width, images), mnist(images)
    # auto_LiRPA takes a GELU only as its own module.
    theirs = nn.Sequential(*(GELU() if isinstance(m, nn.GELU) else m for m in copy.deepcopy(model)))
    c = fastdual.margins(labels, 10)
    for eps in RADII:
        tools, ratios = (alpha_crown(theirs, eps), ours(model, eps)), []
        for tool in tools:
            tool(x[:1], c[:1])  # so that no time includes an import or a table
        for count in 1, images:
            (slow, peer), (quick, own) = (timed(t, x[:count], c[:count], count) for t in tools)
            ratios.append(f"{slow / quick:.1f}")
        share = (own >= peer - 1e-4 * (1 + peer.abs())).float().mean()
        print(
            f"| {name}, {depth}×{width} | {eps} | {peer.mean():.3f} | {own.mean():.3f} "
            f"| {share:.0%} | {' | '.join(ratios)} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4)
    images = parser.parse_args().images
    warnings.simplefilter("ignore")
    print(
        f"{machine()}\n\n| Network | ε | α-CROWN | Ours | Margins at least as tight "
        f"| Times faster, one image | {images} images |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for activation, shape in itertools.product(ACTIVATIONS, SHAPES):
        compare(activation, *shape, images)
