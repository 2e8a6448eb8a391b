"""Attention against Fourier mixing: bound width, time and memory by sequence length.

The two ready-made classifiers differ only in how they mix tokens. They have one block, seeded
untrained weights, and every token moves. An attack shows how much of each width is real.
"""

import argparse
import time

import torch
from timing import in_own_process, peak_memory
from torch import Tensor, nn

import fastdual
from fastdual.models import FourierTransformer, Transformer

MODELS = {"attention": Transformer, "Fourier": FourierTransformer}
WIDTH, CLASSES, ATTACK_STEPS = 16, 4, 40


def attacked_width(model: nn.Module, x: Tensor, eps: float) -> float:
    """The mean range of the logits that projected gradient steps reach."""
    directions = torch.cat([torch.eye(CLASSES), -torch.eye(CLASSES)])
    delta = torch.zeros(len(directions), *x.shape[1:], requires_grad=True)
    for step in range(ATTACK_STEPS):
        (gradient,) = torch.autograd.grad((model(x + delta) * directions).sum(), delta)
        with torch.no_grad():
            delta.add_(gradient.sign() * eps / (1 + step)).clamp_(-eps, eps)
    return (model(x + delta) * directions).sum().item() / CLASSES


def measure(name: str, tokens: int, radii: list[float]) -> tuple[list[str], float, float]:
    """Each ε's width and its ratio to the attack's, seconds per bound, and the MB that they add."""
    torch.manual_seed(0)
    x = torch.randn(1, tokens, WIDTH)
    model = MODELS[name](tokens, WIDTH, CLASSES, pooling="flatten").eval().requires_grad_(False)
    graph, before, start = fastdual.trace(model, x), peak_memory(), time.perf_counter()
    bounds = [fastdual.bound(graph, fastdual.Ball(x, eps)) for eps in radii]
    seconds, memory = (time.perf_counter() - start) / len(radii), peak_memory() - before
    widths = [(b.upper - b.lower).mean().item() for b in bounds]
    cells = [
        f"{width:.3g} ({width / attacked_width(model, x, eps):.2f})"
        for width, eps in zip(widths, radii, strict=True)
    ]
    return cells, seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[8, 16, 32, 64, 128])
    parser.add_argument("--eps", nargs="+", type=float, default=[0.002, 0.02])
    arguments = parser.parse_args()
    widths = " | ".join(f"Width at ε {eps} (over the attack's)" for eps in arguments.eps)
    print(f"| Tokens | Mixing | {widths} | s | MB |\n|--:|---|{'--:|' * (len(arguments.eps) + 2)}")
    for tokens in arguments.lengths:
        for name in MODELS:
            (cells, seconds, memory), _ = in_own_process(measure, name, tokens, arguments.eps)
            row = f"| {tokens} | {name} | {' | '.join(cells)} | {seconds:.2f} | {memory:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
