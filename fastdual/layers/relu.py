"""The ReLU: a chord above, and a line of slope α through the origin below.

Wong & Kolter 2018 take α as the chord's slope. CROWN (Zhang et al. 2018) takes 0 or 1, by the area.
"""

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.elementwise import Elementwise, Lines


class Relu(Elementwise):
    """α·z ≤ max(z, 0) ≤ s·(z − l), with s = u/(u − l) on unstable neurons."""

    roundings = 8

    @property
    def bends_only_at_zero(self) -> bool:
        return type(self).is_relaxed is Relu.is_relaxed

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def lines(self, lower: Tensor, upper: Tensor, alpha: Tensor) -> Lines:
        s = chord_slope(lower, upper)
        return Lines(
            lower_slope=torch.where(self.is_relaxed(lower, upper), alpha, s),
            lower_offset=s.new_zeros(()),
            upper_slope=s,
            upper_offset=s * (-lower).relu(),
        )

    def alpha(self, policy: str, lower: Tensor, upper: Tensor) -> Tensor:
        if policy == "crown":
            return (upper > -lower).to(upper.dtype)
        return chord_slope(lower, upper)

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


def chord_slope(lower: Tensor, upper: Tensor) -> Tensor:
    """s: 0 where the neuron is off, 1 where it is on, and u/(u − l) between."""
    above = upper.relu()
    width = above + (-lower).relu()
    # Guard the denominator, not the quotient: 0/0 under a mask still poisons the gradient.
    return above / (width + (width == 0))
