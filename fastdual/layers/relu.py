"""The ReLU: a chord above, and a line of slope α through the origin below.

Wong & Kolter 2018 take α as the chord's slope. CROWN (Zhang et al. 2018) takes 0 or 1, by the area.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import row_dot
from fastdual.layers.elementwise import Elementwise, Lines, LinesByAlpha
from fastdual.layers.nonlinear import Family, by_parts


class Relu(Elementwise):
    """α·z ≤ max(z, 0) ≤ s·(z − l), with s = u/(u − l) on unstable neurons."""

    roundings = 8

    @property
    def bends_only_at_zero(self) -> bool:
        return type(self).is_relaxed is Relu.is_relaxed

    @property
    def is_plain_rectifier(self) -> bool:
        return type(self) is Relu

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def lines(self, lower: Tensor, upper: Tensor, alpha: Tensor) -> Lines:
        # The general kind of lines, since a subclass may go on to change any of their parts.
        return Lines(**vars(_Triangles(self, Interval(lower, upper)).relax(alpha)))

    def alpha(self, policy: str, lower: Tensor, upper: Tensor) -> Tensor:
        if policy == "crown":
            return (upper.detach() + lower.detach()).gt_(0)
        return chord_slope(lower, upper)

    def over(self, *boxes: Interval) -> Family:
        return _Triangles(self, boxes[0]) if self.is_plain_rectifier else super().over(*boxes)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.relu(), upper.relu()

    def outward_image(
        self, share: float, underflow: Tensor, *boxes: Interval
    ) -> tuple[Interval, Tensor]:
        """The image is exact, and a neuron that is off has no rounding, so rows can skip it."""
        if not self.is_built_in:
            return super().outward_image(share, underflow, *boxes)
        image = self.image(*boxes)
        upper = image.upper.detach()
        return image, (upper.sign() * underflow).add_(upper, alpha=share)

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower < 0) & (upper > 0)


class _RisingLines(Lines):
    """Neither slope is negative, and the lower line passes through the origin."""

    def range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.lower_slope * lower, torch.addcmul(self.upper_offset, self.upper_slope, upper)

    def backward(self, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        positive = v.relu()
        handed = by_parts(v - positive, positive, self.lower_slope, self.upper_slope)
        return (handed,), row_dot(positive, self.upper_offset)


@dataclass(frozen=True)
class _Triangles(LinesByAlpha):
    """The chord is the same for every α, and a policy's lines serve both the boxes and J."""

    _chosen: dict[str | float, Tensor] = field(default_factory=dict)
    _relaxed: dict[int, Lines] = field(default_factory=dict)  # by the id of a chosen α

    @cached_property
    def _chord(self) -> tuple[Tensor, Tensor]:
        """Its slope and its offset."""
        below = self.box.lower.neg().relu_()
        slope = _share_of(self.box.upper.relu(), below)
        return slope, slope * below

    def choose(self, policy: str | float) -> Tensor:
        if policy not in self._chosen:
            parallel = policy == "wong-kolter"
            self._chosen[policy] = alpha = self._chord[0] if parallel else super().choose(policy)
            self._relaxed[id(alpha)] = self.relax(alpha)
        return self._chosen[policy]

    def relax(self, alpha: Tensor) -> Lines:
        if id(alpha) in self._relaxed:
            return self._relaxed[id(alpha)]
        slope, offset = self._chord
        if alpha is not slope:
            alpha = torch.where(self.layer.is_relaxed(*self.box), alpha, slope)
        return _RisingLines(alpha, slope.new_zeros(()), slope, offset)


def chord_slope(lower: Tensor, upper: Tensor) -> Tensor:
    """s: 0 where the neuron is off, 1 where it is on, and u/(u − l) between."""
    return _share_of(upper.relu(), lower.neg().relu_())


def _share_of(above: Tensor, below: Tensor) -> Tensor:
    width = above + below
    # Guard the denominator, not the quotient: 0/0 under a mask still poisons the gradient.
    return above / width.add_(width.logical_not())
