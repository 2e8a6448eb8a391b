"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.arcs import Arcs, without_gradient
from fastdual.layers.sampled import Sampled, level_where

TURN_ROUNDINGS = 4  # of the box's size: how far from a turn of a wave its float can be


class Wave(Arcs):
    """A box may hold any number of arcs, so the turns come from a formula and not from a search.

    f − slope·z changes by the same amount in each period, so the first and the last decide.
    """

    steepest_at: ClassVar[float]  # f′(z) = cos(z − steepest_at)

    def derivative(self, z: Tensor) -> Tensor:
        return (z - self.steepest_at).cos()

    def crown_position(self, least_area: Tensor, box: Interval) -> Tensor:
        """Over most of a period, a slanted line leaves [−1, 1] by more than it gains."""
        return level_where(box.upper - box.lower > 0.75 * math.tau, least_area)

    def extremes(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            angle = slope.clamp(-1, 1).acos()
            turns = self.steepest_at + torch.stack([angle, -angle])
            first = turns + math.tau * ((lower - turns) / math.tau).ceil()
            last = turns + math.tau * ((upper - turns) / math.tau).floor()
            size = Interval(lower, upper).size
            # With |f″| ≤ 1, a point that misses a turn by δ misses its value by at most δ²/2.
            missed = (TURN_ROUNDINGS * torch.finfo(size.dtype).eps * size).square()
            missed = missed.minimum(upper - lower)
        ends = torch.stack([end.expand_as(first[0]) for end in (lower, upper)])
        z = torch.cat([ends, first.clamp(lower, upper), last.clamp(lower, upper)])
        least, most = Sampled.offsets(self, slope, z, self.forward(z))
        # Where floats are too far apart to follow the wave, |f| ≤ 1 still holds.
        rises = slope * ends
        return (
            (least - missed).maximum(-1 - rises.amax(0)),
            (most + missed).minimum(1 - rises.amin(0)),
        )


class Sin(Wave):
    """Tangents, on a box of any width."""

    steepest_at = 0.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sin()


class Cos(Wave):
    """Tangents, on a box of any width."""

    steepest_at = -math.pi / 2

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].cos()


class Tan(Arcs):
    """Tangents. A box that holds a pole bounds nothing."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].tan()

    def derivative(self, z: Tensor) -> Tensor:
        return 1 + z.tan().square()

    def breaks_near(self, lower: Tensor, upper: Tensor) -> Sequence[Tensor | float]:
        return (math.pi * ((lower + upper).detach() / math.tau).round(),)

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        """cos changes sign at each pole, and two poles are π apart.

        Far from 0 a float is too coarse to place the inflection point.
        """
        eps = torch.finfo(lower.dtype).eps
        has_no_pole = (lower.cos() * upper.cos() > 0) & (upper - lower < math.pi * (1 - 4 * eps))
        return has_no_pole & (Interval(lower, upper).size < eps**-0.5)


class Asin(Arcs):
    """Tangents. A box that goes beyond ±1 bounds nothing. acos is π/2 minus this."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return without_gradient(inputs[0], inputs[0].abs() == 1).asin()

    def derivative(self, z: Tensor) -> Tensor:
        return ((1 - z) * (1 + z)).rsqrt()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower >= -1) & (upper <= 1)


class Atan(Arcs):
    """Tangents."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].atan()

    def derivative(self, z: Tensor) -> Tensor:
        return (1 + z.square()).reciprocal()
