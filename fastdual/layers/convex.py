"""Convex and concave functions: tangents on one side, and the chord on the other."""

import math
from abc import abstractmethod
from functools import reduce

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.planar import Curve, Plane, Sides

# Below this width, three terms of a series are exact to the last bit of a float64.
SERIES_BELOW = 1e-5


class Convex(Curve):
    """The lower lines touch at l, where f′ is the chord's slope, at a middle point, and at u."""

    parallel = (1, 0)
    never_negative = True

    @abstractmethod
    def derivative(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Its slope, computed without cancellation, and the point at which f has that slope."""

    @abstractmethod
    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        """The point with f′(z) = slope, on the branch that holds `lower`. It may be NaN or ±∞."""

    @property
    def has_free_tangents(self) -> bool:
        return self.is_built_in

    def offsets_of(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """f − slope·z is extreme at an end, or where f′ is the slope."""
        if not self.has_free_tangents:
            return super().offsets_of(slope, lower, upper)
        # At an extreme, moving the point changes nothing to first order.
        turn = self.where_slope_is(slope.detach(), lower.detach()).nan_to_num().clamp(lower, upper)
        rests = [self.forward(z) - slope * z for z in (lower, upper, turn)]
        return reduce(torch.minimum, rests), reduce(torch.maximum, rests)

    def middle(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower + (upper - lower) / 2

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        def through(z: Tensor, slope: Tensor | None = None) -> Plane:
            slope = self.derivative(z) if slope is None else slope
            return slope, self.forward(z) - slope * z

        slope, touch = self.chord(lower, upper)
        middle = self.middle(lower, upper)
        tangents = [through(lower), through(touch, slope), through(middle), through(upper)]
        return tangents, [through(lower, slope)]


class Exp(Convex):
    """Four tangents below, and the chord above."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].exp()

    def derivative(self, z: Tensor) -> Tensor:
        return z.exp()

    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        return slope.log()

    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        share = exp_chord_share(upper - lower)
        return upper.exp() * share, upper + share.log()

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.exp(), upper.exp()


def exp_chord_share(width: Tensor) -> Tensor:
    """(1 − e⁻ʷ)/w: the slope of exp's chord, as a share of its slope at the upper end."""
    narrow = width < SERIES_BELOW
    small, large = width.where(narrow, 0.0), width.where(~narrow, 1.0)
    return torch.where(narrow, 1 - small / 2 + small**2 / 6, -torch.expm1(-large) / large)


class Square(Convex):
    """Four tangents below, of which one keeps y ≥ 0, and the chord above."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].square()

    def derivative(self, z: Tensor) -> Tensor:
        return 2 * z

    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        return slope / 2

    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower + upper, (lower + upper) / 2

    def middle(self, lower: Tensor, upper: Tensor) -> Tensor:
        """The chord's parallel already touches at the midpoint, so this one keeps y ≥ 0."""
        return lower.relu() - (-upper).relu()

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.middle(lower, upper).square(), torch.maximum(-lower, upper).square()


class Restricted(Convex):
    """A function that is undefined somewhere. A box that reaches there bounds nothing."""

    @abstractmethod
    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor: ...

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        defined = self.is_defined(lower, upper)
        sides = self.planes_inside(lower.where(defined, 1.0), upper.where(defined, 1.0))
        below, above = (
            [(slope, offset.where(defined, far)) for slope, offset in side]
            for side, far in zip(sides, (-math.inf, math.inf), strict=True)
        )
        return below, above

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return self.is_defined(*boxes[0]) & (boxes[0].lower >= 0)

    def planes_inside(self, lower: Tensor, upper: Tensor) -> Sides:
        return super().planes(lower, upper)

    def offsets_of(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        defined = self.is_defined(lower, upper)
        least, most = super().offsets_of(slope, *(e.where(defined, 1.0) for e in (lower, upper)))
        return least.where(defined, -math.inf), most.where(defined, math.inf)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        defined = self.is_defined(lower, upper)
        left, right = (self.forward(end.where(defined, 1.0)) for end in (lower, upper))
        return (
            left.minimum(right).where(defined, -math.inf),
            left.maximum(right).where(defined, math.inf),
        )


class Reciprocal(Restricted):
    """Four tangents below and the chord above, or the reverse where z < 0. A box that reaches 0
    bounds nothing.
    """

    parallel = (1, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reciprocal()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower > 0) | (upper < 0)

    def derivative(self, z: Tensor) -> Tensor:
        return -z.reciprocal().square()

    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        return lower.sign() * (-slope).rsqrt()

    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return -1 / lower / upper, lower.sign() * lower.abs().sqrt() * upper.abs().sqrt()

    def planes_inside(self, lower: Tensor, upper: Tensor) -> Sides:
        tangents, ((slope, offset),) = super().planes_inside(lower, upper)
        below, above = (
            [(a.where(touches, slope), b.where(touches, offset)) for a, b in tangents]
            for touches in (lower > 0, lower < 0)
        )
        return below, above


class Rsqrt(Restricted):
    """1/√z: four tangents below, and the chord above. A box that reaches 0 bounds nothing."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].rsqrt()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower > 0

    def derivative(self, z: Tensor) -> Tensor:
        return -0.5 * z.rsqrt() / z

    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        return (-2 * slope) ** (-2 / 3)

    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        left, right = lower.sqrt(), upper.sqrt()
        run = left * right * (left + right)
        return -1 / run, (run / 2) ** (2 / 3)


class Sqrt(Restricted):
    """The chord below, and four tangents above. A box that goes below 0 bounds nothing."""

    parallel = (0, 1)
    # The tangent at 0 would be upright, so the first touches no nearer than this share of u.
    NEAREST = 1e-4

    def forward(self, *inputs: Tensor) -> Tensor:
        # Written so that a box that ends at 0 has a finite gradient.
        z = inputs[0]
        return z.where(z != 0, 1.0).sqrt() * (z != 0)

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower >= 0

    def derivative(self, z: Tensor) -> Tensor:
        return 0.5 * z.where(z != 0, 1.0).rsqrt() * (z != 0)

    def where_slope_is(self, slope: Tensor, lower: Tensor) -> Tensor:
        return (2 * slope).reciprocal().square()

    def chord(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        touch = ((self.forward(lower) + self.forward(upper)) / 2).square()
        return self.derivative(touch), touch

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """Room for a tangent whose point underflows to 0: its line is then level, and too low."""
        number = torch.finfo(image.lower.dtype)
        room = math.sqrt(number.tiny / self.NEAREST) / number.eps
        return room + super().hidden_size(image, *boxes)

    def planes_inside(self, lower: Tensor, upper: Tensor) -> Sides:
        (_, *others), chord = super().planes_inside(lower, upper)
        first = lower.maximum(self.NEAREST * upper)
        return chord, [(self.derivative(first), self.forward(first) / 2), *others]
