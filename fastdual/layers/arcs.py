"""The lines around any curve, from f, f′ and the points at which it changes its way of bending.

Those points cut a box into arcs, on each of which f′ is monotone. There f − slope·z turns at most
once, and bisection finds where. What the search leaves open is taken off the offset.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.layers.elementwise import Sides
from fastdual.layers.sampled import Sampled, Smooth


class Arcs(Smooth):
    """An op states `forward`, `derivative`, its `breaks` and, if it has one, its domain."""

    # Every inflection point and kink, ascending.
    breaks: ClassVar[tuple[float, ...]] = (0.0,)
    # A point of the domain, which stands in for a box that leaves it, so that nothing is NaN.
    inside: ClassVar[float] = 0.5

    @abstractmethod
    def derivative(self, z: Tensor) -> Tensor:
        """f′, which is asked for only strictly between the breaks and the ends of a box."""

    def breaks_near(self, lower: Tensor, upper: Tensor) -> Sequence[Tensor | float]:
        """`breaks`, for an op whose own depend on the box or on its options."""
        return self.breaks

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        """False where the box leaves the domain or touches a pole. It then bounds nothing."""
        return torch.ones_like(lower, dtype=torch.bool)

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        defined = self.is_defined(lower, upper)
        z = self.samples(*(end.where(defined, self.inside) for end in (lower, upper)))
        # The grid only suggests the slopes. One search then serves all of them.
        slopes = self.slopes(z, self.forward(z))
        offsets = self.offsets_of(torch.stack(slopes), lower, upper)
        return self.arranged(slopes, list(zip(*offsets, strict=True)))

    def middle_slope(self, z: Tensor, y: Tensor) -> Tensor:
        """f′ itself, since so short a secant loses digits. The secant's gradient stays finite."""
        secant = super().middle_slope(z, y)
        with torch.no_grad():
            correction = self.derivative(z[1] / 2 + z[-2] / 2) - secant
        return secant + correction.where(z[1] < z[-2], 0.0).nan_to_num(0.0, 0.0, 0.0)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.offsets_of(torch.zeros_like(lower), lower, upper)

    @property
    def _goes_by_samples(self) -> bool:
        return type(self).planes is Arcs.planes

    def offsets_of(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        defined = self.is_defined(lower, upper)
        # Points take a new first axis, before all that the slope has.
        axes = (None,) * (slope.dim() - lower.dim())
        lower, upper = (end.where(defined, self.inside)[axes] for end in (lower, upper))
        least, most = self.extremes(slope, lower, upper)
        return least.where(defined, -math.inf), most.where(defined, math.inf)

    def extremes(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """`offsets_of`, on a box inside the domain."""
        breaks = (upper.minimum(lower.clamp(min=at)) for at in self.breaks_near(lower, upper))
        knots = torch.stack([lower, *breaks, upper])
        least, most = Sampled.offsets(self, slope, knots, self.forward(knots))
        # At an extreme, moving the point changes nothing to first order.
        with torch.no_grad():
            turns, found, overshoot = self._turns(slope, knots[:-1], knots[1:])
        rests = (self.forward(turns) + overshoot).addcmul(turns, slope, value=-1)
        return (
            least.minimum(rests.where(found, math.inf).amin(0)),
            most.maximum(rests.where(found, -math.inf).amax(0)),
        )

    def _turns(self, slope: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each arc: a point near the turn, whether there is one, and how far beyond the
        point's value of f − slope·z the turn's can lie.
        """
        # At a kink f′ has two values, and at the end of a domain perhaps none.
        left, right = starts.nextafter(ends), ends.nextafter(starts)
        falls_first = self.derivative(left) < slope
        found = (falls_first != (self.derivative(right) < slope)) & (left < right)
        # Arcs on which no box has a turn need no search. One is kept, so that nothing is empty.
        kept = found.flatten(1).any(1)
        kept[0] |= ~kept.any()
        left, right, falls_first, found = left[kept], right[kept], falls_first[kept], found[kept]
        # The overshoot shrinks as the square of the bracket, so half the digits are enough.
        steps = round(-math.log2(torch.finfo(slope.dtype).eps) / 2) if found.any() else 0
        for _ in range(steps):
            middle = torch.add(left / 2, right, alpha=0.5)
            before = (self.derivative(middle) < slope) == falls_first
            left, right = middle.where(before, left), right.where(before, middle)
        # An arc stays on one side of each of its tangents, so the flatter one bounds the turn.
        tilts = [(self.derivative(end) - slope).abs() for end in (left, right)]
        turns = left.where(tilts[0] < tilts[1], right).where(found, self.inside)
        overshoot = (tilts[0].minimum(tilts[1]) * (right - left).abs()).where(found, 0.0)
        return turns, found, overshoot.where(~falls_first, -overshoot)


def without_gradient(z: Tensor, where: Tensor) -> Tensor:
    """z, for a function that is upright there: a box that ends there keeps finite gradients."""
    return z.detach().where(where, z)
