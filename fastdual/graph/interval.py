"""The box of one layer."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdual.graph.errors import CrossedBoundsError

# An end that is smaller than LOPSIDED·radius loses most of its digits in centre ± radius. It moves
# outward by RADIUS_ROUNDINGS roundings of the radius, so it is never on the wrong side of a kink.
LOPSIDED, RADIUS_ROUNDINGS = 1 / 256, 32
SHORT_BITS = 8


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

    @property
    def size(self) -> Tensor:
        """The greatest magnitude in the box."""
        return self.upper.maximum(-self.lower)

    def intersect(self, other: Interval) -> Interval:
        return Interval(self.lower.maximum(other.lower), self.upper.minimum(other.upper))

    def sorted(self) -> Interval:
        return Interval(self.lower.minimum(self.upper), self.lower.maximum(self.upper))

    def pick(self, examples: slice | Tensor) -> Interval:
        return Interval(self.lower[examples], self.upper[examples])

    def per_row(self) -> Interval:
        """With an axis of length 1 for the rows of a dual."""
        return Interval(self.lower.unsqueeze(1), self.upper.unsqueeze(1))


def widened(centre: Tensor, radius: Tensor) -> Tensor:
    """The radius, with room for rounding where one end of centre ± radius is near 0."""
    return with_room(radius, centre.detach().abs().sub_(radius.detach()), radius)


def with_room(value: Tensor, end: Tensor, radius: Tensor) -> Tensor:
    """`value` plus how far to move an end outward that came from numbers as large as `radius`.

    It overwrites `end`.
    """
    radius = radius.detach()
    lopsided = end.abs_().le_(radius * LOPSIDED)
    return value.addcmul(lopsided, radius, value=RADIUS_ROUNDINGS * torch.finfo(radius.dtype).eps)


def rounded_towards(direction: float, value: Tensor | float, like: Tensor) -> Tensor:
    """`value` in `like`'s dtype and on its device, rounded towards −∞ or +∞."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    cast = value.to(like.dtype)
    if cast is not value:
        fixed = cast.detach()
        back = fixed.to(value.dtype)
        inside = back > value if direction < 0 else back < value
        stepped = fixed.nextafter(torch.full_like(fixed, direction))
        cast = torch.where(inside, stepped, cast)
    return cast.to(like.device)


def enclosing(lower: Tensor | float, upper: Tensor | float, like: Tensor) -> Interval:
    """The smallest box in `like`'s dtype that holds this one."""
    return Interval(rounded_towards(-math.inf, lower, like), rounded_towards(math.inf, upper, like))


def is_short(number: Tensor) -> Tensor:
    """Where a weight has few digits, as 1 and 0.75 have, so `RoundedOnce` has not changed it."""
    digits = number.detach().frexp().mantissa * 2**SHORT_BITS
    return (digits == digits.round()) & (
        (number == 0) | (number.abs() >= torch.finfo(number.dtype).tiny)
    )


def mark_empty(empty: Tensor | None, layer: str, box: Interval, scale: Tensor) -> Tensor | None:
    """`empty` (batch,), and the examples whose box is crossed by more than rounding.

    Where `empty` is None no domain can be empty, so a crossed box is an error.
    """
    excess = (box.lower - box.upper).detach()
    crossed = excess > torch.finfo(excess.dtype).eps ** 0.5 * (1 + scale)
    if empty is not None:
        return empty | crossed.reshape(len(empty), -1).any(1)
    if crossed.any():
        raise CrossedBoundsError(layer, excess[crossed].max().item())
    return None
