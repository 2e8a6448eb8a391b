"""The box of one layer."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Interval(NamedTuple):
    """Two tensors of shape (batch, *shape)."""

    lower: Tensor
    upper: Tensor

    @property
    def centre(self) -> Tensor:
        return self.lower + self.radius

    @property
    def radius(self) -> Tensor:
        return (self.upper - self.lower) / 2

    def intersect(self, other: Interval) -> Interval:
        return Interval(self.lower.maximum(other.lower), self.upper.minimum(other.upper))

    def per_row(self) -> Interval:
        """With an axis of length 1 for the rows of a dual."""
        return Interval(self.lower.unsqueeze(1), self.upper.unsqueeze(1))
