"""Each entrywise op's CROWN bounds beside auto_LiRPA's, which has to be importable.

The networks are random MLPs with two layers of the op, in float32. A ratio below 1 means that our
output ranges are narrower.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor, nn

import fastdual

RADII = (0.02, 0.1, 0.5)
WIDTH, EXAMPLES, CORNERS = 16, 16, 500
ROUNDING = 1e-5
# A scale or a shift keeps the boxes inside the domain.
OPS: dict[str, Callable[[Tensor], Tensor]] = {
    "sin": lambda z: (3 * z).sin(),
    "cos": lambda z: (3 * z).cos(),
    "tan": lambda z: (z / 4).tan(),
    "atan": lambda z: (3 * z).atan(),
    "log": lambda z: (z + 8).log(),
    "cube": lambda z: z**3,
    "fourth power": lambda z: z**4,
    "power 1.5": lambda z: (z / 4 + 2) ** 1.5,
    "SiLU": lambda z: F.silu(3 * z),
    "sign": torch.sign,
    "floor": lambda z: (2 * z).floor(),
}


class Network(nn.Module):
    def __init__(self, op: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op, self.layers = op, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.op(layer(x))
        return self.layers[-1](x)


def compared(op: Callable[[Tensor], Tensor], seed: int) -> Iterator[tuple[float, bool, bool]]:
    """For each radius: our mean width over theirs, and whether a corner refutes ours or theirs."""
    torch.manual_seed(seed)
    model, x = Network(op).requires_grad_(False), torch.randn(EXAMPLES, WIDTH)
    peer = BoundedModule(model, x)
    for eps in RADII:
        ball = BoundedTensor(x, PerturbationLpNorm(eps=eps))
        lower, upper = peer.compute_bounds((ball,), method="CROWN")
        ours = fastdual.bound(model, fastdual.Ball(x, eps), alpha="crown")
        y = model(x + eps * torch.randn(CORNERS, *x.shape).sign())
        ratio = (ours.upper - ours.lower).mean() / (upper - lower).mean()
        yield ratio.item(), is_outside(y, ours.lower, ours.upper), is_outside(y, lower, upper)


def is_outside(y: Tensor, lower: Tensor, upper: Tensor) -> bool:
    return bool(((y < lower - ROUNDING) | (y > upper + ROUNDING)).any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore")
    print("| Op | Mean ratio | Best | Worst | Refuted: ours | Theirs |\n" + "|---" * 6 + "|")
    for name, op in OPS.items():
        ratios, ours, theirs = zip(*(r for seed in seeds for r in compared(op, seed)), strict=True)
        figures = (f"{summary(ratios):.3f}" for summary in (geometric_mean, min, max))
        print(f"| {name} | {' | '.join(figures)} | {sum(ours)} | {sum(theirs)} |")


if __name__ == "__main__":
    main()
