"""One region of each kind that is more than a box or a norm ball, around any batch of inputs."""

import math

import torch

import fastdual
from fastdual import Ball, Box, Constrained
from fastdual.regions import Substitutions


def cut(region, rows):
    """Each example's own conditions, the first of which its centre breaks."""
    x, generator = region.centre, torch.Generator().manual_seed(rows)
    A = torch.randn(len(x), rows, *x.shape[1:], generator=generator, dtype=x.dtype)
    b = (A * x.detach()[:, None]).flatten(2).sum(2) + 0.1
    b[:, 0] -= 0.15
    return Constrained(region, A, b)


def on_a_plane(x):
    A = torch.arange(1, 1 + x[0].numel()) * x.new_tensor([[1], [-1]])
    return Constrained(Ball(x, 0.3), A, x.detach().flatten(1) @ A.T)


def words(x):
    """Any input, read as a sentence along its first axis."""
    generator = torch.Generator().manual_seed(0)
    options = torch.rand(*x.shape[:2], 3, x.shape[2], generator=generator, dtype=x.dtype)
    return Substitutions(x, options, 1 + torch.arange(len(x)))


REGIONS = {
    "one condition": lambda x: cut(Box(x - 0.3, x + 0.2), 1),
    "conditions": lambda x: cut(Ball(x, 0.3, math.inf, (0, 1)), 3),
    "an equality": on_a_plane,
    "conditions in l1": lambda x: cut(Ball(x, 1.0, 1, (0, 1)), 2),
    "conditions in l2": lambda x: cut(Ball(x, 0.6, 2), 2),
    "l0": lambda x: Ball(x, 1 + torch.arange(len(x)), 0, (0, 1)),
    "words": words,
}


def small_problem(kind, bend=torch.nn.ReLU, dtype=torch.float64):
    """Two hidden layers, over two examples of shape (3, 2)."""
    torch.manual_seed(1)
    nn = torch.nn
    layers = nn.Flatten(), nn.Linear(6, 7), bend(), nn.Linear(7, 6), bend(), nn.Linear(6, 3)
    model = nn.Sequential(*layers).to(dtype).requires_grad_(False)
    for layer in model[1::2]:
        layer.weight *= 3
    region = REGIONS[kind](torch.rand(2, 3, 2, dtype=dtype))
    return model, region, fastdual.margins([0, 1], 3)


def extreme_points(region, count):
    """(count, batch, *shape), each farthest in a random direction."""
    x = region.anchor
    directions = torch.randn(len(x), count, *x.shape[1:], dtype=x.dtype)
    return region.support().maximiser(directions).transpose(0, 1).to(x.dtype)
