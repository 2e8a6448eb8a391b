"""Functions of one number, each between two lines (Zhang et al. 2018)."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import Shape, row_dot
from fastdual.layers.nonlinear import Errors, Family, Nonlinear, PerGroup, Planes, by_parts, by_sign

Plane = tuple[Tensor, Tensor]  # slope, offset
Sides = tuple[Sequence[Plane], Sequence[Plane]]  # the lower planes, the upper planes


@dataclass(frozen=True)
class Lines(Planes):
    """lower_slope·z + lower_offset ≤ f(z) ≤ upper_slope·z + upper_offset on the box of z.

    Each field is a tensor that broadcasts against the box.
    """

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor

    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return (
            torch.addcmul(self.lower_offset, self.lower_slope, inputs[0]),
            torch.addcmul(self.upper_offset, self.upper_slope, inputs[0]),
        )

    def range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The least height of the lower line and the greatest of the upper one, on a box."""
        left, right = self.at(lower), self.at(upper)
        return torch.minimum(left[0], right[0]), torch.maximum(left[1], right[1])

    def are_parallel(self) -> bool:
        lower, upper = self.lower_slope, self.upper_slope
        return lower is upper or torch.equal(lower, upper)

    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        return (by_sign(v, per_group(self.lower_slope), per_group(self.upper_slope)),)

    def backward(self, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """As for any planes, but v̂ is split by its sign only once."""
        positive = v.relu()
        negative = v - positive
        h = row_dot(negative, self.lower_offset) + row_dot(positive, self.upper_offset)
        return (by_parts(negative, positive, self.lower_slope, self.upper_slope),), h


class Entrywise(Nonlinear):
    """y = f(z) entry by entry, relaxed by `Lines`. An author takes `Elementwise` or `Curve`."""

    fan = 1, 1

    @property
    def bends_only_at_zero(self) -> bool:
        """Whether `is_relaxed` is l < 0 < u, so that one end can show a neuron to be stable."""
        return False

    @property
    def is_plain_rectifier(self) -> bool:
        """Whether it is the built-in max(z, 0), whose lines the kernel can work out by itself."""
        return False

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        """False where f is affine on the box: there α is unused and a tighter box gains nothing."""
        return lower != upper

    @abstractmethod
    def listed(self, box: Interval) -> Sides:
        """The (slope, offset) of the lines below f and of those above it. The LP has them all."""

    @property
    def has_free_tangents(self) -> bool:
        """Whether f is curved, and `offsets_of` gives tangents that `listed` lacks."""
        return False

    def offsets_of(self, slope: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """A lower and an upper bound on f(z) − slope·z over the box, for any slope.

        The arguments broadcast. These are the best that mixtures of the listed lines give.
        """
        below, above = self.listed(Interval(lower, upper))
        negated = [(-a, -b) for a, b in above]
        return _least_over(below, slope, lower, upper), -_least_over(negated, -slope, lower, upper)

    @abstractmethod
    def alpha_near(self, slopes: Tensor, box: Interval) -> Tensor:
        """The α whose lines come nearest to these slopes, which are (batch, rows, 2, *shape)."""


def _least_over(lines: Sequence[Plane], slope: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The least of max(lines) − slope·z on the box. Each mixture of two lines bounds it."""
    bounds = []
    for (a, b), (other_a, other_b) in [*combinations(lines, 2)] or [(lines[0], lines[0])]:
        apart = other_a - a
        # Guard the denominator, not the quotient: 0/0 under a mask still poisons the gradient.
        weight = ((slope - a) / apart.where(apart != 0, 1.0)).clamp(0, 1)
        weight = weight.where(apart != 0, (other_b > b).to(weight.dtype))
        rest = torch.lerp(a, other_a, weight) - slope
        bounds.append(torch.lerp(b, other_b, weight) + torch.minimum(rest * lower, rest * upper))
    return reduce(torch.maximum, bounds)


class Elementwise(Entrywise):
    """y = f(z) entry by entry. An author gives the two bounding lines and what α means.

    The LP has the lines at α = 0 and at α = 1, so those between must be mixtures of them.
    """

    @property
    def needs_intervals(self) -> bool:
        """A ReLU network keeps the dual's own boxes, as published, whichever class serves it."""
        return self.node.op != "relu"

    @abstractmethod
    def lines(self, lower: Tensor, upper: Tensor, alpha: Tensor) -> Lines:
        """Lines that enclose f on [lower, upper], for any α in [0, 1]. The arguments broadcast."""

    @abstractmethod
    def alpha(self, policy: str, lower: Tensor, upper: Tensor) -> Tensor:
        """α under the policy "wong-kolter" (parallel lines) or "crown" (least area)."""

    @abstractmethod
    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The range of f on [lower, upper]."""

    def image(self, *boxes: Interval) -> Interval:
        return Interval(*self.interval(*boxes[0]))

    def over(self, *boxes: Interval) -> Family:
        return LinesByAlpha(self, boxes[0])

    def alpha_shape(self, like: Tensor) -> Shape:
        return self.node.shape

    def listed(self, box: Interval) -> Sides:
        ends = [self.lines(*box, torch.full_like(box.lower, alpha)) for alpha in (0.0, 1.0)]
        below = [(lines.lower_slope, lines.lower_offset) for lines in ends]
        return below, [(lines.upper_slope, lines.upper_offset) for lines in ends]

    def alpha_near(self, slopes: Tensor, box: Interval) -> Tensor:
        (first, _), (last, _) = self.listed(box)[0]
        return ((slopes[:, :, 0] - first) / (last - first)).nan_to_num(0.0).clamp(0, 1)


@dataclass(frozen=True)
class LinesByAlpha(Family):
    layer: Elementwise
    box: Interval

    def choose(self, policy: str | float) -> Tensor:
        if isinstance(policy, str):
            return self.layer.alpha(policy, *self.box)
        return torch.full_like(self.box.lower, policy)

    def relax(self, alpha: Tensor) -> Lines:
        return self.layer.lines(*self.box, alpha)

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Lines, Tensor]:
        lines = self.relax(alpha)
        return lines, padding_of(lines, errors)


@torch.no_grad()
def padding_of(lines: Lines, errors: Errors) -> Tensor:
    slope = lines.lower_slope.abs().maximum(lines.upper_slope.abs())
    offset = lines.lower_offset.abs().maximum(lines.upper_offset.abs())
    return errors.output.addcmul(slope, errors.inputs[0]).add(offset, alpha=errors.share)
