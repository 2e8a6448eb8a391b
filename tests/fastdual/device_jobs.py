"""The work that must come out the same on every device. It needs no solver and no hypothesis.

A job puts its inputs on a device, and returns a function that computes a list of tensors there.
"""

import math
from functools import cache, partial

import torch
from torch import nn

import fastdual
from crosscheck.testing.cases import CASES
from crosscheck.testing.networks import INPUTS, around
from crosscheck.testing.subject import Subject
from fastdual.layers import LAYERS
from fastdual.training.loss import METHODS
from tests.blocks import Block
from tests.networks import FAMILIES, mlp, random_network

REGIONS = {
    "box": lambda x: fastdual.Box(x - 0.2 * x.flip(-1), x + 0.1),
    "inf": lambda x: fastdual.Ball(x, 0.2),
    "eps by coordinate": lambda x: fastdual.Ball(x, x / 3, clip=(x / 2, x + 1)),
    "clipped": lambda x: fastdual.Ball(x, x.new_tensor([0.1, 0.3]), clip=(0, 1)),
    "l1": lambda x: fastdual.Ball(x, 0.8, p=1),
    "clipped l1": lambda x: fastdual.Ball(x, 0.8, p=1, clip=(0, 1)),
    "l2": lambda x: fastdual.Ball(x, 0.4, p=2),
    "clipped l2": lambda x: fastdual.Ball(x, 0.4, p=2, clip=(0, math.inf)),
}
RULES = {
    **{policy: policy for policy in fastdual.POLICIES},
    "a number": 0.3,
    "a function": lambda lower, upper: (lower + upper).sigmoid(),
}


def examples(shape, device):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(2, *shape, generator=generator, dtype=torch.float64).to(device)


@cache
def network(name, device):
    """A model with three outputs, and two examples. The same module is traced only once."""
    if name in FAMILIES:
        model, shape = random_network(name, 3, seed=3)
        return model.to(device), examples(shape, device)
    block = Block.random(name, seed=1)
    return block.graph(), examples(block.shapes[0], device) / 2


def ends(*results):
    return [end for bounds in results for end in (bounds.lower, bounds.upper)]


def an_op(op, case, device):
    graph = around(Subject(LAYERS[op], case), op, deep=False)
    ball = fastdual.Ball(examples((INPUTS,), device) - 0.5, 0.4)
    return lambda: ends(
        fastdual.bound(graph, ball),
        fastdual.bound(graph, ball, alpha="wong-kolter", all_boxes=True),
        fastdual.interval_bound(graph, ball),
    )


def a_region(family, kind, device):
    model, x = network(family, device)
    labels = torch.tensor([0, 2], device=device)
    return lambda: ends(
        fastdual.bound(model, REGIONS[kind](x), fastdual.margins(labels, 3)),
        fastdual.bound(model, REGIONS[kind](x), alpha=0.5, all_boxes=True),
        fastdual.interval_bound(model, REGIONS[kind](x)),
    )


def a_rule(name, rule, device):
    model, x = network(name, device)
    return lambda: ends(fastdual.bound(model, fastdual.Ball(x, 0.05), alpha=RULES[rule]))


def the_optimiser(name, kind, device, boxes=None, **settings):
    model, x = network(name, device)
    options = {"alpha": fastdual.Optimizer(**settings), "intermediate": boxes, "upper": False}
    return lambda: [fastdual.bound(model, REGIONS[kind](x), **options).lower]


def the_loss(method, device):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 2, 2, 1)]
    layers += [nn.ReLU(), nn.AvgPool2d(2, 1), nn.Flatten(), nn.Linear(8, 3)]
    model, x = nn.Sequential(*layers).to(device, torch.float64), examples((1, 8, 8), device)

    def compute():
        ball = fastdual.Ball(x, 0.05, clip=(0, 1))
        loss = fastdual.robust_loss(model, ball, [0, 2], method=method, clean_weight=0.3)
        return [loss, *torch.autograd.grad(loss, [*model.parameters()])]

    return compute


def the_second_screen(policy, device):
    """It needs a first layer that narrows its input."""
    torch.manual_seed(0)
    model, x = mlp(48, 16, 16, 16, 3).to(device, torch.float64), examples((48,), device)

    def compute():
        loss = fastdual.robust_loss(model, fastdual.Ball(x, 0.05), [0, 2], policy)
        return [loss, *torch.autograd.grad(loss, [*model.parameters()])]

    return compute


BY_OP = {
    f"{op} {number}": partial(an_op, op, case)
    for op, cases in CASES.items()
    for number, case in enumerate(cases)
}
BY_REGION = {f"{f} {kind}": partial(a_region, f, kind) for f in FAMILIES for kind in REGIONS}
BY_RULE = {
    f"{name} {rule}": partial(a_rule, name, rule)
    for name in ("convolutional", "attention")
    for rule in RULES
}
BY_LOSS = {f"{method} loss": partial(the_loss, method) for method in METHODS}
SCREENED = {f"{p} screen": partial(the_second_screen, p) for p in ("wong-kolter", "crown")}
SPLITTING = {
    "dense splitting": partial(the_optimiser, "dense", "inf"),
    "l1 splitting": partial(the_optimiser, "residual", "clipped l1"),
    "l2 splitting": partial(the_optimiser, "convolutional", "clipped l2", boxes="crown"),
}
GRADIENT = {
    "attention gradient": partial(the_optimiser, "attention", "l2", steps=2),
    "fourier gradient": partial(the_optimiser, "fourier", "inf", steps=2),
}
