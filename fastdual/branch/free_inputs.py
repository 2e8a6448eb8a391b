"""Which inputs of a region are free, and how much each one matters."""

import math

import torch
from torch import Tensor

from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.layers import Affine
from fastdual.regions.constrained import Constrained
from fastdual.regions.shapes import Ball, Box, Region

# An input that is fixed at a decimal lies between two floats that are this near.
FIXED = 4 * torch.finfo(torch.float64).eps


def free_inputs(region: Region) -> Tensor:
    """For each example their number, or ∞ if the region is no box or part of a box."""
    inner = region.region if isinstance(region, Constrained) else region
    count = are_free(*region.hull()).sum(1).double()
    is_box = isinstance(inner, Box) or (isinstance(inner, Ball) and inner.p == math.inf)
    return count if is_box else count + math.inf


def are_free(lower: Tensor, upper: Tensor) -> Tensor:
    return (upper - lower > FIXED * upper.abs()).flatten(1)


def influence(graph: Graph, hull: Interval, is_free: Tensor) -> Tensor:
    """(regions, inputs): how fast each input moves what the first nonlinearities read."""
    lower, upper = hull
    is_linear = set(graph.inputs)
    names: list[str] = []
    for name, layer in graph.bind(lower).items():
        if is_linear.issuperset(layer.node.inputs):
            if isinstance(layer, Affine):
                is_linear.add(name)
            else:
                names += layer.node.inputs
    names = names or [graph.output]

    def read(points: Tensor) -> Tensor:
        values = graph.activations(points.view(-1, *graph.input_shapes[0]))
        return torch.cat([values[name].reshape(len(points), -1) for name in names], 1)

    width, at_lower, speeds = (upper - lower) * is_free, read(lower), torch.zeros_like(lower)
    free = is_free.sum(1, keepdim=True)
    for axis in width.topk(int(free.max())).indices.T[..., None]:
        moved = (read(lower.scatter(1, axis, upper.gather(1, axis))) - at_lower).abs()
        speed = moved.sum(1, keepdim=True) / width.gather(1, axis)
        speeds.scatter_(1, axis, speed.nan_to_num(0.0, 0.0))
    # An input that joins the network later still has to be halved in the end.
    floor = 0.01 * speeds.sum(1, keepdim=True) / free
    return speeds.maximum(floor.where(floor > 0, 1.0)) * is_free
