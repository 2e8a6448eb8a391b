"""The input regions of a condensed LP, as one vector t with z = centre + scale∘t."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.regions.support import BallSupport, BoxSupport, Support

BISECTIONS = 24


def scale_of(support: Support) -> Tensor:
    return support.radius if isinstance(support, BoxSupport) else support.eps


@dataclass(frozen=True)
class UnitRegion:
    """Each input's part of t lies in [−1, 1]ⁿ, and a ball's also in a clipped ball of radius 1."""

    size: int
    balls: tuple[tuple[slice, BallSupport], ...]

    @staticmethod
    def of(supports: Iterable[Support]) -> UnitRegion:
        size, balls = 0, []
        for support in supports:
            part = slice(size, size := size + support.centre[0].numel())
            if isinstance(support, BallSupport):
                eps = support.eps.flatten(1)
                unit = eps.where(eps > 0, 1.0)
                below, above = support.below.flatten(1) / unit, support.above.flatten(1) / unit
                one = torch.ones_like(eps)
                balls.append((part, BallSupport(0 * one, below, above, one, support.p, False)))
        return UnitRegion(size, tuple(balls))

    def __getitem__(self, examples: Tensor) -> UnitRegion:
        return UnitRegion(self.size, tuple((part, ball[examples]) for part, ball in self.balls))

    def least(self, cost: Tensor) -> Tensor:
        """min cost·t, for costs of shape (examples, rows, size)."""
        gains = cost.abs()
        if not self.balls:
            return -gains.sum(2)
        total = gains.new_zeros(gains.shape[:2])
        for part, ball in self.balls:
            gains[..., part] = 0
            total += ball(-cost[..., part], lambda tensor: tensor.unsqueeze(1))
        return -total - gains.sum(2)

    def minimiser(self, cost: Tensor) -> Tensor:
        """A t that attains `least`: the slope of that function."""
        if not self.balls:
            return cost.sign().neg_()
        return self.project_(torch.func.grad(lambda c: self.least(c).sum())(cost))

    def project_(self, t: Tensor) -> Tensor:
        """Move t, in place, to the nearest point of the region."""
        for part, ball in self.balls:
            t[..., part] = _onto_ball(t[..., part], ball)
        return t.clamp_(-1, 1)


def _onto_ball(t: Tensor, ball: BallSupport) -> Tensor:
    """Bisect on the ball's multiplier, and end on the side that is inside."""
    room = torch.where(t > 0, ball.above.unsqueeze(1), ball.below.unsqueeze(1)).to(t.dtype)
    size = t.abs()
    largest = size.amax(2, keepdim=True)

    def shrunk(amount: Tensor) -> Tensor:
        moved = size * (1 - amount) if ball.p == 2 else (size - amount * largest).relu()
        return moved.minimum(room)

    outside, inside = torch.zeros_like(largest), torch.ones_like(largest)
    for _ in range(BISECTIONS):
        middle = (outside + inside) / 2
        fits = (shrunk(middle) ** ball.p).sum(2, keepdim=True) <= 1
        outside, inside = outside.where(fits, middle), middle.where(fits, inside)
    return shrunk(inside).copysign(t)
