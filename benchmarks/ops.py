"""Each op's CROWN bounds beside auto_LiRPA's, which has to be importable.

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


class Recurrent(nn.Module):
    """Reads its input as four steps, and gives the outputs at all of them."""

    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layer = kind(WIDTH // 4, WIDTH // 4, batch_first=True).requires_grad_(False)

    def forward(self, z: Tensor) -> Tensor:
        return self.layer(3 * z.reshape(-1, 4, WIDTH // 4))[0].flatten(1)


class BySteps(Recurrent):
    def forward(self, z: Tensor) -> Tensor:
        layer, width = self.layer, WIDTH // 4
        h = memory = 0 * z[:, :width]
        outputs = []
        for start in range(0, WIDTH, width):
            fed = F.linear(3 * z[:, start : start + width], layer.weight_ih_l0, layer.bias_ih_l0)
            back = F.linear(h, layer.weight_hh_l0, layer.bias_hh_l0)
            a, b = ([y[:, i : i + width] for i in range(0, WIDTH, width)] for y in (fed, back))
            first, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
            if isinstance(layer, nn.GRU):
                h = (1 - keep) * (a[2] + first * b[2]).tanh() + keep * h
            else:
                memory = keep * memory + first * (a[2] + b[2]).tanh()
                h = (a[3] + b[3]).sigmoid() * memory.tanh()
            outputs.append(h)
        return torch.cat(outputs, 1)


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
    "log-softmax": lambda z: (3 * z).log_softmax(1),
    "LSTM": Recurrent(nn.LSTM),
    "GRU": Recurrent(nn.GRU),
}
# auto_LiRPA reads these only when they are spelled out.
SPELLED: dict[str, Callable[[Tensor], Tensor]] = {
    "log-softmax": lambda z: 3 * z - (3 * z).exp().sum(1, keepdim=True).log(),
    "LSTM": BySteps(nn.LSTM),
    "GRU": BySteps(nn.GRU),
}


class Network(nn.Module):
    def __init__(self, op: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.op, self.layers = op, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.op(layer(x))
        return self.layers[-1](x)


def compared(name: str, seed: int) -> Iterator[tuple[float, bool, bool]]:
    """For each radius: our mean width over theirs, and whether a corner refutes ours or theirs."""
    torch.manual_seed(seed)
    model, x = Network(OPS[name]).requires_grad_(False), torch.randn(EXAMPLES, WIDTH)
    spelled = Network(SPELLED.get(name, OPS[name]))
    spelled.load_state_dict(model.state_dict())
    torch.testing.assert_close(spelled(x), model(x))
    peer = BoundedModule(spelled.requires_grad_(False), x)
    for eps in RADII:
        ball = BoundedTensor(x, PerturbationLpNorm(eps=eps))
        lower, upper = peer.compute_bounds((ball,), method="CROWN")
        ours = fastdual.bound(model, fastdual.Ball(x, eps), alpha="crown")
        corners = x + eps * torch.randn(CORNERS, *x.shape).sign()
        y = model(corners.flatten(0, 1)).reshape(corners.shape)
        ratio = (ours.upper - ours.lower).mean() / (upper - lower).mean()
        yield ratio.item(), is_outside(y, ours.lower, ours.upper), is_outside(y, lower, upper)


def is_outside(y: Tensor, lower: Tensor, upper: Tensor) -> bool:
    return bool(((y < lower - ROUNDING) | (y > upper + ROUNDING)).any())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    warnings.simplefilter("ignore")
    print("| Op | Mean ratio | Best | Worst | Refuted: ours | Theirs |\n" + "|---" * 6 + "|")
    for name in arguments.ops:
        ratios, ours, theirs = zip(
            *(r for seed in seeds for r in compared(name, seed)), strict=True
        )
        figures = (f"{summary(ratios):.3f}" for summary in (geometric_mean, min, max))
        print(f"| {name} | {' | '.join(figures)} | {sum(ours)} | {sum(theirs)} |")


if __name__ == "__main__":
    main()
