"""A region in coordinates t of size about 1, in which the optimiser and the attack step.

The map from t to the input is affine. Points and costs have the shape (examples, rows, size), and
results have their dtype.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.regions.norms import clipped_ball, largest_entries, sum_of_largest

BISECTIONS = 24


class StandardForm(NamedTuple):
    """t = start + Σ_sides moves∘x, for x in [0, 1] with ‖weights∘x‖_p ≤ 1 if there are weights."""

    start: float
    moves: Tensor  # (examples, sides, size)
    weights: Tensor | None = None  # (examples, sides, size)
    p: float = 1


@dataclass(frozen=True, eq=False)
class Coordinates(ABC):
    """The region's convex hull is a simple set, which has a projection, less what `cuts` take."""

    origin: Tensor  # the input at t = 0

    def __getitem__(self, examples: slice | Tensor) -> Self:
        changes: dict[str, Any] = {
            name: part[examples]
            for name, part in vars(self).items()
            if isinstance(part, Tensor | Coordinates)
        }
        return replace(self, **changes)

    @property
    def size(self) -> int:
        return self.origin.shape[1:].numel()

    @abstractmethod
    def cost(self, v: Tensor) -> Tensor:
        """The cost with cost·t = v·(z − origin), for v of shape (examples, rows, *shape)."""

    @abstractmethod
    def point(self, t: Tensor) -> Tensor:
        """The input z, as (examples, rows, *shape)."""

    @abstractmethod
    def least(self, cost: Tensor) -> Tensor:
        """min cost·t over the region."""

    @abstractmethod
    def minimiser(self, cost: Tensor) -> Tensor:
        """A t that attains `least`."""

    @abstractmethod
    def project_(self, t: Tensor) -> Tensor:
        """Move t, in place, to the nearest point of the simple set."""

    def cuts(self) -> tuple[Tensor, Tensor]:
        """G (examples, cuts, size) and h (examples, cuts) of the conditions G·t ≤ h."""
        count = len(self.origin)
        return self.origin.new_zeros(count, 0, self.size), self.origin.new_zeros(count, 0)

    def prices(self, cost: Tensor) -> Tensor:
        """The multipliers of the cuts at the minimiser."""
        return cost[..., :0]

    def feasible(self, t: Tensor) -> Tensor:
        """A point of the region's convex hull near t."""
        return self.project_(t.clone())

    def member(self, t: Tensor) -> Tensor:
        """A point of the region itself near this point of its convex hull."""
        return t

    def step(self, t: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
        """A step of steepest descent within the convex hull. A length of 2 crosses that."""
        return self.project_(t.addcmul(length, self.minimiser(gradient)))


@dataclass(frozen=True, eq=False)
class Cube(Coordinates):
    """z = origin + scale∘t, for t in [−1, 1]ⁿ."""

    scale: Tensor

    def cost(self, v: Tensor) -> Tensor:
        return (v * _per_row(self.scale, v)).flatten(2)

    def point(self, t: Tensor) -> Tensor:
        t = t.unflatten(2, self.origin.shape[1:])
        return torch.addcmul(_per_row(self.origin, t), _per_row(self.scale, t), t)

    def least(self, cost: Tensor) -> Tensor:
        return -cost.abs().sum(2)

    def minimiser(self, cost: Tensor) -> Tensor:
        return cost.sign().neg_()

    def project_(self, t: Tensor) -> Tensor:
        return t.clamp_(-1, 1)

    def minimiser_near(self, cost: Tensor, t: Tensor) -> Tensor:
        """Where it is free to, the minimiser takes the entries of t."""
        return self.minimiser(cost).where(cost != 0, t)

    def standard_form(self) -> StandardForm:
        """The set as an interior-point method takes it."""
        return StandardForm(-1.0, self.origin.new_full((len(self.origin), 1, self.size), 2.0))


@dataclass(frozen=True, eq=False)
class UnitBall(Cube):
    """The part of the cube with ‖t‖_p ≤ 1 and −below ≤ t ≤ above, for p = 1 or 2."""

    below: Tensor  # (examples, size)
    above: Tensor
    p: float

    def least(self, cost: Tensor) -> Tensor:
        return -clipped_ball(cost.abs(), self._room(-cost), cost.new_ones(1), self.p)

    def minimiser(self, cost: Tensor) -> Tensor:
        return self.project_(self.minimiser_near(cost, cost))

    def minimiser_near(self, cost: Tensor, t: Tensor) -> Tensor:
        """No entry is free, since each uses up some of the ball."""
        if self.p == 2:
            return torch.func.grad(lambda c: self.least(c).sum())(cost)
        # Where gains tie, the slope of `least` would put all that is left on one entry.
        order = cost.abs().argsort(descending=True)
        room = self._room(-cost).gather(2, order)
        steps = (1 - room.cumsum(2) + room).relu().minimum(room)
        return torch.zeros_like(cost).scatter(2, order, steps) * cost.sign().neg()

    def project_(self, t: Tensor) -> Tensor:
        """Bisect on the ball's multiplier, and end on the side that is inside."""
        room, size = self._room(t), t.abs()
        largest = size.amax(2, keepdim=True)

        def shrunk(amount: Tensor) -> Tensor:
            moved = size * (1 - amount) if self.p == 2 else (size - amount * largest).relu()
            return moved.minimum(room)

        outside, inside = torch.zeros_like(largest), torch.ones_like(largest)
        for _ in range(BISECTIONS):
            middle = (outside + inside) / 2
            fits = (shrunk(middle) ** self.p).sum(2, keepdim=True) <= 1
            outside, inside = outside.where(fits, middle), middle.where(fits, inside)
        return t.copy_(shrunk(inside).copysign(t))

    def standard_form(self) -> StandardForm:
        moves = torch.stack([self.above, -self.below], 1)
        return StandardForm(0.0, moves, moves.abs(), self.p)

    def _room(self, direction: Tensor) -> Tensor:
        above, below = _per_row(self.above, direction), _per_row(self.below, direction)
        return above.where(direction > 0, below)


@dataclass(frozen=True, eq=False)
class Mixture(Coordinates):
    """Each position makes one of its moves or none, and at most `budget` positions move.

    t ≥ 0 is the share of each move. A position's shares sum to at most 1, and all of them to at
    most the budget. The vertices of that set are whole numbers, so it is the convex hull.
    """

    moves: Tensor  # (examples, positions, moves, width)
    budget: Tensor  # (examples, 1, 1), whole numbers

    @property
    def size(self) -> int:
        return self.moves.shape[1:3].numel()

    def cost(self, v: Tensor) -> Tensor:
        v = v.reshape(*v.shape[:2], self.moves.shape[1], -1)
        return torch.einsum("erpw,epmw->erpm", v, self.moves.to(v.dtype)).flatten(2)

    def point(self, t: Tensor) -> Tensor:
        moved = torch.einsum("erpm,epmw->erpw", self._by_position(t), self.moves.to(t.dtype))
        return _per_row(self.origin, t) + moved.reshape(*t.shape[:2], *self.origin.shape[1:])

    def least(self, cost: Tensor) -> Tensor:
        gains = self._by_position(cost).min(3).values.neg().relu()
        return -sum_of_largest(gains, self.budget)

    def minimiser(self, cost: Tensor) -> Tensor:
        costs, moves = self._by_position(cost).min(3)
        gains, positions, counted = largest_entries(-costs, self.budget)
        moved = torch.zeros_like(costs).scatter(2, positions, (counted & (gains > 0)).to(costs))
        return (F.one_hot(moves, self.moves.shape[2]) * moved[..., None]).flatten(2)

    def project_(self, t: Tensor) -> Tensor:
        """Every share falls by its position's multiplier or by the budget's, whichever is more."""
        shares = self._by_position(t)
        sums = shares.sort(descending=True).values.cumsum(3)
        counts = torch.arange(1, shares.shape[3] + 1, device=t.device)
        own = ((sums - 1) / counts).amax(3, keepdim=True)

        def lowered(amount: Tensor) -> Tensor:
            return (shares - own.maximum(amount[..., None])).relu().flatten(2)

        inside = t.amax(2, keepdim=True).relu()
        outside = torch.zeros_like(inside)
        for _ in range(BISECTIONS):
            middle = (outside + inside) / 2
            fits = lowered(middle).sum(2, keepdim=True) <= self.budget
            outside, inside = outside.where(fits, middle), middle.where(fits, inside)
        return t.copy_(lowered(inside))

    def member(self, t: Tensor) -> Tensor:
        return self.minimiser(-t)

    def _by_position(self, t: Tensor) -> Tensor:
        return t.unflatten(2, self.moves.shape[1:3])


def _per_row(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.unsqueeze(1).to(like.dtype)
