"""Each entrywise op's CROWN bounds beside auto_LiRPA's, which has to be importable.

The networks are random MLPs with two layers of the op, in float32. A ratio below 1 means that our
output ranges are narrower.
"""

import argparse
import warnings
from collections.abc import Callable
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from torch import Tensor, nn

import fastdual

RADII = (0.02, 0.1, 0.5)
WIDTH, EXAMPLES = 16, 16
# A scale or a shift keeps the boxes inside the domain.
OPS: dict[str, Callable[[Tensor], Tensor]] = {
    "sin": lambda z: (3 * z).sin(),
    "cos": lambda z: (3 * z).cos(),
    "tan": lambda z: (z / 4).tan(),
    "atan": lambda z: (3 * z).atan(),
    "log": lambda z: (z + 8).log(),
    "cube": lambda z: z**3,
    "fourth power": lambda z: z**4,
    "softplus": lambda z: F.softplus(3 * z),
    "SiLU": lambda z: F.silu(3 * z),
    "sign": torch.sign,
}


class Network(nn.Module):
    def __init__(self, op: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op, self.layers = op, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.op(layer(x))
        return self.layers[-1](x)


def ratios(op: Callable[[Tensor], Tensor], seed: int) -> list[float]:
    """For each radius, our mean width over theirs."""
    torch.manual_seed(seed)
    model, x = Network(op).requires_grad_(False), torch.randn(EXAMPLES, WIDTH)
    peer, found = BoundedModule(model, x), []
    for eps in RADII:
        ball = BoundedTensor(x, PerturbationLpNorm(eps=eps))
        lower, upper = peer.compute_bounds((ball,), method="CROWN")
        ours = fastdual.bound(model, fastdual.Ball(x, eps), alpha="crown")
        found.append(((ours.upper - ours.lower).mean() / (upper - lower).mean()).item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore")
    print("| Op | Mean ratio | Best | Worst |\n|---|---|---|---|")
    for name, op in OPS.items():
        try:
            found = [ratio for seed in seeds for ratio in ratios(op, seed)]
        except (AssertionError, AttributeError, NotImplementedError) as error:
            print(f"| {name} | no result: {type(error).__name__} | | |")
            continue
        print(f"| {name} | {geometric_mean(found):.3f} | {min(found):.3f} | {max(found):.3f} |")


if __name__ == "__main__":
    main()
