"""How time and memory grow at ten times the width, the depth and the number of examples.

The networks have seeded, untrained weights that keep a signal's size from layer to layer. Each case
has its own process. The memory of the result, which grows with the examples, is counted apart.
"""

from itertools import pairwise

import torch
from networks import mnist
from timing import DEVICE, added_memory, in_own_process, machine, now
from torch import nn

import fastdual

EPS = 0.002
# Width (neurons or channels), hidden layers and examples. The first of each kind is the base.
CASES = {
    "MLP": [(100, 2, 1000), (1000, 2, 500), (100, 20, 500), (100, 2, 10_000)],
    "CNN": [(8, 2, 200), (80, 2, 200), (8, 20, 20), (8, 2, 2000)],
}


def network(kind: str, width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    if kind == "MLP":
        hidden = [nn.Linear(a, b) for a, b in pairwise([784] + depth * [width])]
        first, last = [nn.Flatten()], [nn.Linear(width, 10)]
    else:
        hidden = [nn.Conv2d(channels, width, 4, 2, 1) for channels in (1, width)]
        hidden += [nn.Conv2d(width, width, 3, 1, 1) for _ in range(depth - 2)]
        first, last = [], [nn.Flatten(), nn.Linear(49 * width, 10)]
    for layer in hidden:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*first, *(m for layer in hidden for m in (layer, nn.ReLU())), *last)


def measure(kind: str, width: int, depth: int, count: int) -> tuple[float, float, float, float]:
    """ms per example, MB added, MB of them in the result, and the share of unstable neurons."""
    model = network(kind, width, depth).to(DEVICE).requires_grad_(False)
    x, labels = mnist(count)
    ball, c = fastdual.Ball(x, EPS, clip=(0, 1)), fastdual.margins(labels, 10)
    fastdual.bound(model, ball[:1], c[:1])
    megabytes = added_memory(lambda: fastdual.bound(model, ball, c, upper=False))
    start = now()
    bounds = fastdual.bound(model, ball, c, upper=False)
    milliseconds = (now() - start) * 1000 / count
    boxes = bounds.intermediate.values()
    result = sum(t.nbytes for t in (*bounds.alpha.values(), *(e for box in boxes for e in box)))
    unstable = torch.cat([((l < 0) & (u > 0)).flatten() for l, u in boxes]).float().mean()
    return milliseconds, megabytes, result / 2**20, unstable.item()


def main() -> None:
    print(
        f"{machine()}\n\n| Network | Width | Depth | Examples | Unstable | ms per example "
        "| Times the base | MB added | Of them the result |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for kind, cases in CASES.items():
        base = None
        for width, depth, count in cases:
            (time, added, result, unstable), _ = in_own_process(measure, kind, width, depth, count)
            base = base or time
            print(
                f"| {kind} | {width} | {depth} | {count} | {unstable:.1%} | {time:.3g} "
                f"| {time / base:.1f} | {added:.0f} | {result:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
