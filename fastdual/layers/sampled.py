"""Functions that bend both ways. Any slope serves once its offset is right.

The slopes are read off sample points: those of the hull at both ends of the box, the chord's, the
one at the middle, and 0. Each offset is the extreme of f(z) − slope·z over the box.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval, is_short
from fastdual.layers.planar import Curve, Sides

GRID_STEPS = 33  # odd: many lines would tie for the least area at a grid point in the middle

GRID_ROUNDINGS = 8
SAMPLES_AT_ONCE = 1 << 22
GRID_COPIES = 8  # tensors of the grid's size that are alive at once


class Sampled(Curve):
    """Five slopes on each side: the hull's at l, the chord's, the middle's, 0, the hull's at u."""

    parallel = (1, 1)

    @abstractmethod
    def samples(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Points from l to u, along a new first axis. `middle_slope` takes them as ascending."""

    def offsets(self, slope: Tensor, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest f − slope·z on the box, given the samples y = f(z)."""
        # With a slope for each row, all the samples at once would not fit the memory budget.
        count = max(1, SAMPLES_AT_ONCE // slope.numel())
        blocks = zip(y.split(count), z.split(count), strict=True)
        rests = (torch.addcmul(values, points, slope, value=-1) for values, points in blocks)
        ends = ((rest.amin(0), rest.amax(0)) for rest in rests)
        return reduce(lambda a, b: (a[0].minimum(b[0]), a[1].maximum(b[1])), ends)

    @property
    def _goes_by_samples(self) -> bool:
        """A subclass that lists its own lines may have no other promise to go by."""
        return type(self).planes is Sampled.planes

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        return (5, 5) if self._goes_by_samples else super().plane_counts(like)

    def offsets_of(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        if not self._goes_by_samples:
            return super().offsets_of(slope, lower, upper)
        # The samples take a new first axis, before all that the slope has.
        lower, upper = (end[(None,) * (slope.dim() - end.dim())] for end in (lower, upper))
        z = self.samples(lower, upper)
        return self.offsets(slope, z, self.forward(z))

    def middle_slope(self, z: Tensor, y: Tensor) -> Tensor:
        left, right = len(z) // 2 - 1, (len(z) + 1) // 2
        return secant(y[right] - y[left], z[right] - z[left])

    def slopes(self, z: Tensor, y: Tensor) -> list[Tensor]:
        """The lower hull's at l and at u, the upper hull's, and the three that both sides have."""
        chord = secant(y[-1] - y[0], z[-1] - z[0])
        from_left = secant(y[1:] - y[0], z[1:] - z[0], chord)
        to_right = secant(y[-1] - y[:-1], z[-1] - z[:-1], chord)
        ends = from_left.amin(0), to_right.amax(0), from_left.amax(0), to_right.amin(0)
        return [*ends, chord, self.middle_slope(z, y), torch.zeros_like(chord)]

    @staticmethod
    def arranged(slopes: Sequence[Tensor], offsets: Sequence[tuple[Tensor, ...]]) -> Sides:
        """Each side's lines in their order, from `slopes` and the two offsets of each."""
        below = [(slopes[i], offsets[i][0]) for i in (0, 4, 5, 6, 1)]
        above = [(slopes[i], offsets[i][1]) for i in (2, 4, 5, 6, 3)]
        return below, above

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        z = self.samples(lower, upper)
        y = self.forward(z)
        slopes = self.slopes(z, y)
        return self.arranged(slopes, [self.offsets(slope, z, y) for slope in slopes])

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        z = self.samples(lower, upper)
        return self.offsets(torch.zeros_like(lower), z, self.forward(z))


def level_where(wanted: Tensor, position: Tensor) -> Tensor:
    """`position` among the lines of a side, but that of the level line where it is wanted."""
    return position.masked_fill(wanted.reshape(position.shape), 3)


def secant(rise: Tensor, run: Tensor, at_a_point: Tensor | float = 0.0) -> Tensor:
    # Guard the denominator, not the quotient: 0/0 under a mask still poisons the gradient.
    apart = run > torch.finfo(run.dtype).tiny ** 0.5
    return torch.where(apart, rise / run.where(apart, 1.0), at_a_point)


class PiecewiseLinear(Sampled):
    """An author writes `forward` and `kinks`. With one or two kinks the lines are the hull."""

    @abstractmethod
    def kinks(self) -> list[Tensor | float]:
        """Every point at which the slope changes, ascending."""

    def samples(self, lower: Tensor, upper: Tensor) -> Tensor:
        inside = [upper.clamp(max=lower.clamp(min=kink)) for kink in self.kinks()]
        return torch.stack([lower, *inside, upper])

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        return torch.stack([(lower < kink) & (upper > kink) for kink in self.kinks()]).any(0)


class LeakyRelu(PiecewiseLinear):
    """The convex hull.

    The weight `slope` is that below 0. It may be any number, and differ between neurons.
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.where(inputs[0] > 0, inputs[0], self.weights["slope"] * inputs[0])

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return boxes[0].lower >= 0

    def kinks(self) -> list[Tensor | float]:
        return [0.0]


class Abs(PiecewiseLinear):
    """The convex hull."""

    never_negative = True

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].abs()

    def kinks(self) -> list[Tensor | float]:
        return [0.0]


class Softshrink(PiecewiseLinear):
    """The convex hull.

    z moves towards 0 by the option `threshold`, and no further than to 0.
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        threshold = self.node.options["threshold"]
        return inputs[0] - inputs[0].clamp(-threshold, threshold)

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        return boxes[0].size + super().hidden_size(image, *boxes)

    def kinks(self) -> list[Tensor | float]:
        return [-self.node.options["threshold"], self.node.options["threshold"]]


class Clamp(PiecewiseLinear):
    """The convex hull.

    The limits are the weights `low` and `high`. One of them may be absent.
    """

    takes_infinite_weights = True

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clamp(self.weights.get("low"), self.weights.get("high"))

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return self.forward(boxes[0].lower) >= 0

    def outward_image(
        self, share: float, underflow: Tensor, *boxes: Interval
    ) -> tuple[Interval, Tensor]:
        """Only a limit can have been rounded, so with short ones the image is exact."""
        wider, error = super().outward_image(share, underflow, *boxes)
        if not (self.is_built_in and all(is_short(limit).all() for limit in self.weights.values())):
            return wider, error
        return self.image(*boxes), error

    def kinks(self) -> list[Tensor | float]:
        return [self.weights[limit] for limit in ("low", "high") if limit in self.weights]


class Smooth(Sampled):
    """An author writes `forward` and states `curvature`, which is at least |f″| everywhere.

    Between two points of a grid with step Δ, f then leaves its chord by at most curvature·Δ²/8.
    """

    curvature: ClassVar[float]
    # Outside ±bends_within, f is a straight line to the last bit, and needs no grid.
    bends_within: ClassVar[float] = math.inf

    @property
    def has_free_tangents(self) -> bool:
        return self._goes_by_samples

    @property
    def workspace(self) -> int:
        return GRID_COPIES * GRID_STEPS * self.node.size

    def samples(self, lower: Tensor, upper: Tensor) -> Tensor:
        first = upper.minimum(lower.clamp(min=-self.bends_within))
        last = lower.maximum(upper.clamp(max=self.bends_within))
        steps = torch.linspace(0, 1, GRID_STEPS + 1, dtype=lower.dtype, device=lower.device)
        grid = torch.lerp(first, last, steps.reshape(-1, *[1] * lower.dim()))
        return torch.cat([lower[None], grid, upper[None]])

    def offsets(self, slope: Tensor, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not hasattr(self, "curvature"):
            raise ValueError(f"{type(self).__name__} lacks curvature; set it to a bound on |f″|")
        least, most = super().offsets(slope, z, y)
        # Rounding moves a grid point by a share of its own size, which may be most of a step.
        moved = GRID_ROUNDINGS * torch.finfo(z.dtype).eps * Interval(z[1], z[-2]).size
        width = z[-2] - z[1]
        between = self.curvature * (width / GRID_STEPS + moved.minimum(width)).square() / 8
        return least - between, most + between


class Gelu(Smooth):
    """Five lines on each side, with offsets from a grid and a bound on the curvature.

    The option `approximate` is "none" or "tanh". The two forms differ by up to 4.7e-4.
    """

    curvature = 0.798
    bends_within = 9.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return F.gelu(inputs[0], approximate=self.node.options["approximate"])

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """z·(1 + erf) cancels where z is negative."""
        return boxes[0].size + super().hidden_size(image, *boxes)


class Sigmoidal(Smooth):
    """An increasing f with an even f′: f − slope·z is extreme at an end, or where f′ = slope."""

    @abstractmethod
    def where_slope_is(self, slope: Tensor) -> Tensor:
        """The point z ≥ 0 with f′(z) = slope, or the nearest to that."""

    def offsets(self, slope: Tensor, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        # At an extreme, moving the point changes nothing to first order.
        turn = self.where_slope_is(slope.detach())
        turns = (t.clamp(z[0], z[-1]) for t in (turn, -turn))
        points = torch.stack(torch.broadcast_tensors(z[0], z[-1], *turns))
        return Sampled.offsets(self, slope, points, self.forward(points))

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(lower), self.forward(upper)


class Tanh(Sigmoidal):
    """Five lines on each side, each of which touches the curve."""

    bends_within = 4.0  # only the slopes come from the grid

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].tanh()

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return boxes[0].lower >= 0

    def where_slope_is(self, slope: Tensor) -> Tensor:
        return slope.clamp(0, 1).abs().rsqrt().acosh()


class Sigmoid(Sigmoidal):
    """Five lines on each side, each of which touches the curve."""

    bends_within = 8.0
    never_negative = True

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sigmoid()

    def where_slope_is(self, slope: Tensor) -> Tensor:
        return 2 * (4 * slope).clamp(0, 1).abs().rsqrt().acosh()
