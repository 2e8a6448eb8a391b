"""Counterexamples: rounded to the network's dtype, and replayed on the original model."""

import math

import torch
from torch import Tensor

import fastdual


def rounded_within(points: Tensor, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
    """Float64 points in the box, with values of `dtype` wherever the box holds one."""
    points = points.clamp(lower, upper)
    nearest = points.to(dtype)
    inward = torch.where(nearest.double() > upper, -math.inf, math.inf).to(dtype)
    for candidate in (nearest.nextafter(inward).double(), nearest.double()):
        points = candidate.where((lower <= candidate) & (candidate <= upper), points)
    return points


def least_margin(outputs: Tensor, labels: Tensor) -> Tensor:
    others = outputs.scatter(1, labels[:, None], -torch.inf)
    return outputs.gather(1, labels[:, None])[:, 0] - others.amax(1)


def replay(
    graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether the graph and the original model both misclassify each point, and the points.

    Rounding must not leave an ℓ1 or ℓ2 ball, so there it goes towards the centre.
    """
    box = ball.hull() if ball.p == math.inf else (ball.x.minimum(points), ball.x.maximum(points))
    points = rounded_within(points, *box, graph.dtype)
    margins = [least_margin(run(points).flatten(1), labels) for run in (graph, graph.original)]
    return (margins[0] < 0) & (margins[1] < 0), points
