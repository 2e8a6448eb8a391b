"""Learn a rule for α on some networks, and measure it on others:

    python examples/learn_alpha_rule.py

The rule is a small module, trained by gradient ascent on the bound itself. The report says how much
of CROWN's gap to the LP it closes on networks that it has not seen, and how much longer it takes.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import crosscheck
import fastdual

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU}
DERIVATIVES = {
    "relu": lambda z: (z > 0).to(z.dtype),
    "tanh": lambda z: 1 - z.tanh() ** 2,
    "sigmoid": lambda z: z.sigmoid() * (1 - z.sigmoid()),
    "gelu": lambda z: torch.special.ndtr(z) + z * (-(z**2) / 2).exp() / (2 * torch.pi) ** 0.5,
}
INPUTS, CLASSES = 10, 4
SEEN_WIDTHS = [(16, 16), (24, 24, 24)]
UNSEEN_WIDTHS = [(32, 32), (20, 20, 20, 20)]
LEAST_EPS, MOST_EPS = 0.05, 0.4


class LearnedSlopes(nn.Module):
    """Each line's slope is a mixture of the chord's and of three tangents'.

    A small network for each op weighs them, from the box and from where the centre lies in it.
    """

    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.weigh = nn.ModuleDict(
            {
                op: nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 2 * 4))
                for op in DERIVATIVES
            }
        )

    def forward(self, site) -> tuple[Tensor, Tensor] | None:
        if site.op not in DERIVATIVES:
            return None  # CROWN's lines
        width = (site.upper - site.lower).clamp(min=1e-6)
        middle = (site.upper + site.lower) / 2
        relative = [2 * middle / width, 2 * site.centre / width, 4 * (site.centre - middle) / width]
        features = torch.stack([*relative, middle, width], -1).asinh().clamp(-3, 3)
        weights = self.weigh[site.op](features).unflatten(-1, (2, 4)).softmax(-1)
        tangents = DERIVATIVES[site.op](torch.stack([site.lower, site.centre, site.upper], -1))
        # Written as steps from the chord, so that a stable ReLU keeps its slope exactly.
        steps = (tangents - site.chord.unsqueeze(-1)).unsqueeze(-2)
        lower, upper = (weights[..., 1:] * steps).sum(-1).unbind(-1)
        return site.chord + lower, site.chord + upper


@dataclass(frozen=True)
class Task:
    name: str
    model: nn.Module | fastdual.Graph
    region: fastdual.Ball
    C: Tensor

    def bound(self, alpha, intermediate="crown") -> fastdual.Bounds:
        return fastdual.bound(
            self.model, self.region, self.C, alpha, intermediate=intermediate, upper=False
        )


def classifier_task(op: str, widths: tuple[int, ...], examples: int) -> Task:
    """A network trained on a random problem of its own, with balls of many radii."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((INPUTS, *widths, CLASSES)):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[op]()]
    model = nn.Sequential(*layers[:-1])
    x, prototypes = torch.randn(512, INPUTS), torch.randn(3 * CLASSES, INPUTS)
    labels = torch.cdist(x, prototypes).argmin(1) % CLASSES
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=1e-4)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    x, eps = torch.randn(examples, INPUTS), torch.linspace(LEAST_EPS, MOST_EPS, examples)
    C = fastdual.margins(model.requires_grad_(False)(x).argmax(1), CLASSES)
    return Task(f"{op} {'-'.join(map(str, widths))}", model, fastdual.Ball(x, eps), C)


def demo_task(examples: int) -> Task:
    """A convolutional MNIST network, which is like none of those that the rule learns on."""
    demo = files("crosscheck") / "demo_data"
    digits = np.load(demo / "digits.npz")
    x = torch.tensor(digits["x"][:examples] / 255).float().reshape(-1, 1, 28, 28)
    C = fastdual.margins(digits["y"][:examples], classes=10)
    network = fastdual.load_onnx(demo / "mnist-small.onnx")
    return Task("relu MNIST CNN", network, fastdual.Ball(x, 0.08, clip=(0, 1)), C)


def learn(tasks: list[Task], steps: int) -> LearnedSlopes:
    """Raise each task's bounds over CROWN's boxes, measured in CROWN's distance from the truth."""
    module = LearnedSlopes()
    rule = fastdual.Rule(module)
    with torch.no_grad():
        crown = [task.bound("crown") for task in tasks]
        at_centre = [(task.C @ task.model(task.region.x).unsqueeze(2))[..., 0] for task in tasks]
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        for task, start, value in zip(tasks, crown, at_centre, strict=True):
            gain = task.bound(rule, start.intermediate).lower - start.lower
            (-gain / (value - start.lower).mean(1, keepdim=True)).mean().backward()
        optimizer.step()
        schedule.step()
    return module


@torch.no_grad()
def seconds(task: Task, alpha, repeats: int) -> float:
    """The least processor time of one call of `bound`, with the boxes."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        task.bound(alpha)
        times.append(time.process_time() - start)
    return min(times)


def report(tasks: list[Task], rule: fastdual.Rule) -> Iterator[str]:
    yield f"{'':22}{'CROWN':>8}{'learned rule':>24}{'optimiser':>18}"
    yield f"{'network':22}{'gap':>8}{'closed':>9}{'looser':>8}{'time':>7}{'closed':>10}{'time':>8}"
    for task in tasks:
        policies = ["crown", rule, "optimized"]
        study = crosscheck.study(
            task.model, task.region, task.C, policies=policies, intermediate="crown"
        )
        crown, learned, optimized = (one.gap for one in study.trials[0].policies.values())
        unit = seconds(task, "crown", repeats=9)
        yield (
            f"{task.name:22}{crown.mean():8.3f}"
            f"{1 - learned.mean() / crown.mean():9.0%}{(learned > crown + 1e-6).mean():8.0%}"
            f"{seconds(task, rule, repeats=9) / unit:6.1f}×"
            f"{1 - optimized.mean() / crown.mean():10.0%}"
            f"{seconds(task, 'optimized', repeats=1) / unit:7.0f}×"
        )


def main(steps: int, examples: int) -> None:
    torch.manual_seed(0)
    seen = [classifier_task(op, widths, 32) for op in ACTIVATIONS for widths in SEEN_WIDTHS]
    rule = fastdual.Rule(learn(seen, steps))
    unseen = [
        classifier_task(op, widths, examples) for op in ACTIVATIONS for widths in UNSEEN_WIDTHS
    ]
    for line in report([*unseen, demo_task(examples)], rule):
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="steps of training")
    parser.add_argument("--examples", type=int, default=8, help="examples for each unseen network")
    main(**vars(parser.parse_args()))
