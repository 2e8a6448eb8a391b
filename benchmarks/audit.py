"""Audits auto_LiRPA on small random networks, as it is and with each relaxation made unsound.

A relaxation's lower or upper side is moved inwards by 0.2% of its box's width, inside auto_LiRPA,
so that its later boxes and bounds inherit the error. auto_LiRPA has to be importable.
"""

import argparse
import contextlib
import itertools
import runpy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm, operators
from torch import Tensor, nn

import crosscheck

EXAMPLE = Path(__file__).parents[1] / "examples/audit_auto_lirpa.py"
audit_bounded = runpy.run_path(str(EXAMPLE))["audit_bounded"]

METHODS = ("IBP", "CROWN", "alpha-CROWN")
RADII = (0.01, 0.1, 0.5)
SHIFT = 0.002
TOKENS, WIDTH = 3, 4


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.hidden = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(TOKENS * WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.query(x) @ self.key(x).transpose(1, 2)).softmax(-1)
        return self.head(self.hidden(x + weights @ self.value(x)).relu().flatten(1))


def mlp(activation: type[nn.Module]) -> nn.Module:
    layers = nn.Linear(16, 16), activation(), nn.Linear(16, 16), activation(), nn.Linear(16, 3)
    return nn.Sequential(*layers)


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "ReLU": lambda: mlp(nn.ReLU),
    "tanh": lambda: mlp(nn.Tanh),
    "sigmoid": lambda: mlp(nn.Sigmoid),
    "attention": Attention,
}


def problem(network: str, seed: int) -> tuple[nn.Module, Tensor]:
    """The weights are twice torch's own, so that the activations bend."""
    torch.manual_seed(seed)
    model = NETWORKS[network]().eval()
    for weight in model.parameters():
        weight.data *= 2
    return model, torch.randn(1, *((TOKENS, WIDTH) if network == "attention" else (16,)))


def relaxed_nodes(bounded: BoundedModule) -> Iterator[Any]:
    for node in bounded.nodes():
        is_product = hasattr(node, "mul_helper") and all(j.perturbed for j in node.inputs[:2])
        is_curve = isinstance(node, operators.BoundActivation | operators.BoundSoftmax)
        if is_product if hasattr(node, "mul_helper") else is_curve:
            yield node


def shift(node: Any, side: str) -> None:
    step = SHIFT if side == "lower" else -SHIFT

    def change(owner: Any, method: str, changed: Callable[..., Any]) -> None:
        original = getattr(owner, method)
        setattr(owner, method, lambda *a, **k: changed(original(*a, **k), *a))

    def moved(parts: tuple, position: int, width: Tensor) -> tuple:
        offset = step * width + (0 if parts[position] is None else parts[position])
        return (*parts[:position], offset, *parts[position + 1 :])

    def of_product(planes: tuple, *ends: Tensor) -> tuple:
        corners = torch.stack([x * y for x in ends[:2] for y in ends[2:4]])
        return moved(planes, 2 if side == "lower" else 5, corners.amax(0) - corners.amin(0))

    def of_relu(lines: tuple, *_: Any) -> tuple:
        return moved(lines, 3 if side == "lower" else 1, width()[None])

    def of_curve(*_: Any) -> None:
        setattr(node, f"{side[0]}b", getattr(node, f"{side[0]}b") + step * width())

    def width() -> Tensor:
        return node.inputs[0].upper - node.inputs[0].lower

    if hasattr(node, "mul_helper"):
        change(node.mul_helper, "get_relaxation", of_product)
    elif isinstance(node, operators.BoundRelu):
        change(node, "_backward_relaxation", of_relu)
    elif isinstance(node, operators.BoundSoftmax):
        change(node, f"_softmax_lse_{side}", lambda planes, *_: moved(planes, 1, width()))
    else:
        change(node, "bound_relax", of_curve)


def run(
    case: tuple[str, str, int, float], seconds: float, fault: tuple[str, str] | None = None
) -> crosscheck.Audit:
    network, method, seed, eps = case
    model, x = problem(network, seed)
    # With sparse boxes, its α-CROWN fails on a product of two activations.
    options = {"sparse_intermediate_bounds": network != "attention"}
    bounded = BoundedModule(model, x, bound_opts=options)
    if fault:
        shift(bounded[fault[0]], fault[1])
    ball = BoundedTensor(x, PerturbationLpNorm(eps=eps))
    with contextlib.redirect_stdout(None):  # α-CROWN prints when it stops early.
        return audit_bounded(model, bounded, ball, method=method, seconds=seconds)


def honest(networks: list[str], seeds: int, radii: list[float], seconds: float) -> None:
    print("| Network | Method | Proved | Open | Refuted | Unmatched |\n|---|---|--:|--:|--:|--:|")
    for network, method in itertools.product(networks, METHODS):
        counts, unmatched = Counter[str](), 0
        for case in itertools.product([network], [method], range(seeds), radii):
            result = run(case, seconds)
            counts.update(result.counts)
            unmatched = max(unmatched, len(result.unmatched))
            if result.fault:
                print(case, result.fault, file=sys.stderr)
        cells = " | ".join(f"{counts[status]:,}" for status in ("proved", "open", "refuted"))
        print(f"| {network} | {method} | {cells} | {unmatched} |", flush=True)


def shifted(networks: list[str], seeds: int, radii: list[float], seconds: float) -> None:
    """A relaxation with room to spare is still sound after the shift, and must not be refuted."""
    columns = "Right layer", "Proved still sound", "Open", "Wrong layer", "Behind a false line"
    print(f"| Network | Relaxation | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for network in networks:
        tallies: dict[str, Counter[str]] = {}
        for node in relaxed_nodes(BoundedModule(*problem(network, 0))):
            kind = type(node).__name__.removeprefix("Bound")
            cases = itertools.product([network], METHODS[1:], range(seeds), radii)
            for case, side in itertools.product(cases, ("lower", "upper")):
                result, name = run(case, seconds, (node.name, side)), f"{kind} {node.name}"
                if fault := result.fault:
                    is_right = (fault.name, fault.kind, fault.side) == (name, "lines", side)
                    # A line inherits no error, so an earlier one that is false is auto_LiRPA's own.
                    is_behind = fault.kind == "lines" and result.lines[name].status == "refuted"
                    outcome = columns[0 if is_right else 4 if is_behind else 3]
                else:
                    outcome = columns[1 if result.lines[name].status == "proved" else 2]
                if outcome != columns[0]:
                    print(case, name, side, outcome, fault, file=sys.stderr)
                tallies.setdefault(kind, Counter())[outcome] += 1
        for kind, tally in tallies.items():
            cells = " | ".join(str(tally[column]) for column in columns)
            print(f"| {network} | {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["honest", "shifted"])
    parser.add_argument("--networks", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--radii", nargs="+", type=float, default=RADII)
    parser.add_argument("--seconds", type=float, default=20.0, help="for each audit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    part = honest if arguments.part == "honest" else shifted
    part(arguments.networks, arguments.seeds, arguments.radii, arguments.seconds)
