"""The dual layer of an input: the support function σ(v) = max v·(z − centre) over its region."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import row_dot
from fastdual.layers.nonlinear import PerGroup
from fastdual.regions.coordinates import Coordinates, Cube, Mixture, UnitBall
from fastdual.regions.norms import clipped_ball, dual_norm


class Sizes(NamedTuple):
    """What `outward` must know of a support function. docs/rounding.md has the argument."""

    deviation: Tensor  # at least |z − centre|
    extent: Tensor  # the most that an entry of v is multiplied by, which scales its underflow
    terms: int  # for each entry, the roundings that are relative to σ itself
    cancelling: int = 0  # the roundings that are only relative to |v|·deviation


class Support(ABC):
    """All that the engine, the optimiser and the attack know of a region."""

    centre: Tensor
    symmetric = False  # whether σ(−v) = σ(v)
    # Whether σ can be taken over a convolution's window. It then passes only tensors of the input's
    # shape through `per_group`, and entries at which they are 0 add nothing.
    takes_windows = False
    takes_shared_rows = False  # whether it has `of_shared_rows`

    @abstractmethod
    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        """σ ≥ 0 for v of shape (groups, rows, *shape). `per_group` picks each group's example."""

    @abstractmethod
    def __getitem__(self, examples: slice | Tensor) -> Support: ...

    @abstractmethod
    def enclosure(self) -> BoxSupport:
        """A box around the region."""

    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def coordinates(self) -> Coordinates: ...

    @property
    def box_radius(self) -> Tensor | None:
        """r, if σ(v) = |v|·r. The entries then vary independently, and faster paths apply."""
        return None

    def of_shared_rows(self, v: Tensor) -> Tensor:
        """σ as (batch, rows), for rows (rows, *shape) that all examples share."""
        raise NotImplementedError

    def maximiser(self, v: Tensor) -> Tensor:
        """For each row of v, a point of the region at which v·z is greatest."""
        coordinates = self.coordinates()
        return coordinates.point(coordinates.minimiser(coordinates.cost(-v)))


@dataclass(frozen=True, eq=False)
class BoxSupport(Support):
    centre: Tensor
    radius: Tensor
    ends: Interval | None = None  # as they were given: centre − radius can lose a small one

    symmetric = takes_windows = takes_shared_rows = True

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        return row_dot(v.abs_() if overwrite else v.abs(), per_group(self.radius))

    def __getitem__(self, examples: slice | Tensor) -> BoxSupport:
        ends = self.ends and self.ends.pick(examples)
        return BoxSupport(self.centre[examples], self.radius[examples], ends)

    def enclosure(self) -> BoxSupport:
        return self

    def sizes(self) -> Sizes:
        return Sizes(self.radius, self.radius, terms=1)

    def coordinates(self) -> Coordinates:
        return Cube(self.centre, self.radius)

    @property
    def box_radius(self) -> Tensor:
        return self.radius

    def of_shared_rows(self, v: Tensor) -> Tensor:
        return self.radius.flatten(1) @ v.flatten(1).abs().T

    def maximiser(self, v: Tensor) -> Tensor:
        return torch.addcmul(self.centre.unsqueeze(1), v.sign(), self.radius.unsqueeze(1))


def box_support(lower: Tensor, upper: Tensor) -> BoxSupport:
    radius = (upper - lower).mul_(0.5)
    return BoxSupport(lower + radius, radius, Interval(lower, upper))


@dataclass(frozen=True, eq=False)
class BallSupport(Support):
    """An ℓ0, ℓ1 or ℓ2 ball. `below` and `above` are how far each entry can move."""

    centre: Tensor
    below: Tensor
    above: Tensor
    eps: Tensor  # eps at every entry, so that a window of it is zero over a convolution's padding
    p: float
    ends: Interval | None  # of a box around the ball, if it is clipped

    takes_windows = True

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return self.ends is None

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        v = v.flatten(2)
        eps = per_group(self.eps).flatten(2)
        if self.symmetric:
            return eps.amax(-1) * dual_norm(v * eps.sign(), self.p)
        room = torch.where(
            v > 0, per_group(self.above).flatten(2), per_group(self.below).flatten(2)
        )
        return clipped_ball(v.abs(), room, eps.amax(-1, keepdim=True), self.p)

    def __getitem__(self, examples: slice | Tensor) -> BallSupport:
        tensors = (self.centre, self.below, self.above, self.eps)
        centre, below, above, eps = (tensor[examples] for tensor in tensors)
        return BallSupport(
            centre, below, above, eps, self.p, self.ends and self.ends.pick(examples)
        )

    def enclosure(self) -> BoxSupport:
        centre = self.centre + (self.above - self.below) / 2
        return BoxSupport(centre, (self.above + self.below) / 2, self.ends)

    def sizes(self) -> Sizes:
        deviation = self.below.maximum(self.above)
        return Sizes(deviation, deviation if self.p == 0 else self.eps, terms=3)

    def coordinates(self) -> Coordinates:
        below, above, eps = (part.flatten(1) for part in (self.below, self.above, self.eps))
        if self.p == 0:
            moves = torch.stack([above, -below], 2).unsqueeze(3)
            return Mixture(self.centre, moves, eps[:, :1, None])
        unit = eps.where(eps > 0, 1.0)
        return UnitBall(self.centre, self.eps, below / unit, above / unit, self.p)

    def maximiser(self, v: Tensor) -> Tensor:
        slope = torch.func.grad(lambda w: self(w, lambda tensor: tensor.unsqueeze(1)).sum())
        return self.centre.unsqueeze(1) + slope(v)


def examples_of(per_group: PerGroup, like: Tensor) -> Tensor:
    """The example that each group belongs to."""
    return per_group(torch.arange(len(like), device=like.device))[:, 0]
