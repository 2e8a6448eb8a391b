"""Functions that jump, and are affine in between.

The corners of such a graph are its values at each jump and at the floats on both sides of it. The
lines are laid around those. A jump has no useful derivative, so the gradient passes straight
through (Bengio et al. 2013). That guides attacks and training, and changes no value.
"""

from __future__ import annotations

import math
from abc import abstractmethod

import torch
from torch import Tensor

from fastdual.graph.interval import Interval, rounded_towards
from fastdual.layers.sampled import GRID_STEPS, Sampled, level_where


class Jumps(Sampled):
    """An op states its `value` and its `jumps`. Between jumps its slope is 0 or 1."""

    @abstractmethod
    def value(self, z: Tensor) -> Tensor:
        """f, with every float on the right side of every jump."""

    @abstractmethod
    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        """The jumps that can be corners of the hull, each as a float at it or next to it."""

    def forward(self, *inputs: Tensor) -> Tensor:
        finite = inputs[0].masked_fill(inputs[0].isinf(), 0.0)
        return self.value(inputs[0].detach()) + (finite - finite.detach())

    def samples(self, lower: Tensor, upper: Tensor) -> Tensor:
        at = torch.stack([j.expand_as(lower) for j in self.jumps(lower.detach(), upper.detach())])
        before, after = (at.nextafter(at.new_tensor(far)) for far in (-math.inf, math.inf))
        corners = torch.cat([before, at, after]).clamp(lower, upper)
        return torch.cat([lower[None], corners, upper[None]])

    def middle_slope(self, z: Tensor, y: Tensor) -> Tensor:
        return torch.ones_like(z[0])

    def slopes(self, z: Tensor, y: Tensor) -> list[Tensor]:
        """The hull is upright where a box ends at a jump. Such a line is all rounding."""
        with torch.no_grad():
            number, box = torch.finfo(z.dtype), Interval(z[0], z[-1])
            run = (2 * box.radius / GRID_STEPS).maximum(number.eps**0.5 * box.size)
            steepest = 1 + (y.amax(0) - y.amin(0)) / run.clamp(min=number.eps)
        return [slope.clamp(-steepest, steepest) for slope in super().slopes(z, y)]


class Steps(Jumps):
    """A function that never falls, and takes only whole numbers."""

    height = 1  # of a jump

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(lower), self.forward(upper)

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        return self.value(lower) != self.value(upper)

    def crown_position(self, least_area: Tensor, box: Interval) -> Tensor:
        """Around one jump, a slanted line overshoots at its far end by more than it gains."""
        return level_where(self.value(box.upper) - self.value(box.lower) <= self.height, least_area)

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return self.value(boxes[0].lower) >= 0

    def outward_image(
        self, share: float, underflow: Tensor, *boxes: Interval
    ) -> tuple[Interval, Tensor]:
        """Nothing is rounded, so the image is exact."""
        wider, error = super().outward_image(share, underflow, *boxes)
        return self.image(*boxes) if self.is_built_in else wider, error


class Step(Steps):
    """The convex hull. It is 1 where z > 0, and 0 elsewhere. Comparisons become this."""

    def value(self, z: Tensor) -> Tensor:
        return (z > 0).to(z.dtype)

    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        return [lower.new_zeros(())]


class Sign(Step):
    """The convex hull."""

    height = 2

    def value(self, z: Tensor) -> Tensor:
        return z.sign()


class Stairs(Steps):
    """The stairs are all alike, so only the first and the last have corners on the hull."""

    jumps_at = 0.0  # and at every whole distance from there

    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        # Two at each end: a box may end at a jump, and then it holds only one of its corners.
        first, last = lower.floor() + self.jumps_at, upper.floor() + self.jumps_at
        return [first, first + 1, last - 1, last]


class Floor(Stairs):
    """The convex hull."""

    def value(self, z: Tensor) -> Tensor:
        return z.floor()


class Ceil(Stairs):
    """The convex hull."""

    def value(self, z: Tensor) -> Tensor:
        return z.ceil()


class Round(Stairs):
    """The convex hull. A half goes to the even neighbour."""

    jumps_at = 0.5

    def value(self, z: Tensor) -> Tensor:
        return z.round()


class Trunc(Stairs):
    """Five lines on each side, each of which touches a corner."""

    def value(self, z: Tensor) -> Tensor:
        return z.trunc()

    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        """The stair around 0 is twice as wide as the others."""
        return [*super().jumps(lower, upper), *lower.new_tensor([-1.0, 1.0])]


class Threshold(Jumps):
    """Five lines on each side, each of which touches a corner.

    It is z where z is above the option `threshold`, and the option `value` elsewhere.
    """

    def value(self, z: Tensor) -> Tensor:
        return z.masked_fill(z <= _threshold(self, z), self.node.options["value"])

    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        return [_threshold(self, lower)]

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return bool(min(self.node.options["threshold"], self.node.options["value"]) >= 0)


class Shrink(Jumps):
    """Five lines on each side, each of which touches a corner.

    It is 0 up to the option `threshold` in size. Beyond, z moves towards 0 by the option `bias`.
    """

    def value(self, z: Tensor) -> Tensor:
        moved = z - self.node.options["bias"] * z.sign()
        return moved.masked_fill(z.abs() <= _threshold(self, z), 0.0)

    def jumps(self, lower: Tensor, upper: Tensor) -> list[Tensor]:
        return [-_threshold(self, lower), _threshold(self, lower)]

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        return float(abs(self.node.options["bias"])) + super().hidden_size(image, *boxes)


def _threshold(layer: Jumps, like: Tensor) -> Tensor:
    """A float is above this one exactly if it is above the real threshold."""
    return rounded_towards(-math.inf, layer.node.options["threshold"], like)
