"""The dual layer of an input: the support function σ(v) = max v·(z − centre) over its region."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import row_dot
from fastdual.layers.nonlinear import PerGroup
from fastdual.regions.shapes import Ball, Region


@dataclass(frozen=True, eq=False)
class BoxSupport:
    centre: Tensor
    radius: Tensor
    ends: Interval | None = None  # as they were given: centre − radius can lose a small one

    symmetric = True

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        return row_dot(v.abs_() if overwrite else v.abs(), per_group(self.radius))

    def __getitem__(self, examples: slice | Tensor) -> BoxSupport:
        ends = self.ends and self.ends.pick(examples)
        return BoxSupport(self.centre[examples], self.radius[examples], ends)

    def maximiser(self, v: Tensor) -> Tensor:
        """For each row of v, a point of the region at which v·z is greatest."""
        return torch.addcmul(self.centre.unsqueeze(1), v.sign(), self.radius.unsqueeze(1))

    def enclosure(self) -> tuple[Tensor, Tensor]:
        """The centre and radius of the smallest box around the region."""
        return self.centre, self.radius


@dataclass(frozen=True, eq=False)
class BallSupport:
    """An ℓ1 or ℓ2 ball. `below` and `above` are how far each entry can move, at most eps."""

    centre: Tensor
    below: Tensor
    above: Tensor
    eps: Tensor  # eps at every entry, so that a window of it is zero over a convolution's padding
    p: float
    symmetric: bool
    ends: Interval | None = None  # of a box around a clipped ball

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        v = v.flatten(2)
        eps = per_group(self.eps).flatten(2)
        if self.symmetric:
            return eps.amax(-1) * _dual_norm(v * eps.sign(), self.p)
        room = torch.where(
            v > 0, per_group(self.above).flatten(2), per_group(self.below).flatten(2)
        )
        clipped = _clipped_l2 if self.p == 2 else _clipped_l1
        return clipped(v.abs(), room, eps.amax(-1, keepdim=True))

    def __getitem__(self, examples: slice | Tensor) -> BallSupport:
        tensors = (self.centre, self.below, self.above, self.eps)
        centre, below, above, eps = (tensor[examples] for tensor in tensors)
        ends = self.ends and self.ends.pick(examples)
        return BallSupport(centre, below, above, eps, self.p, self.symmetric, ends)

    def maximiser(self, v: Tensor) -> Tensor:
        slope = torch.func.grad(lambda w: self(w, lambda tensor: tensor.unsqueeze(1)).sum())
        return self.centre.unsqueeze(1) + slope(v)

    def enclosure(self) -> tuple[Tensor, Tensor]:
        return self.centre + (self.above - self.below) / 2, (self.above + self.below) / 2


Support = BoxSupport | BallSupport


def support_of(region: Region, outward: bool = False) -> Support:
    """If `outward`, it holds the region over the reals."""
    if outward and isinstance(region, Ball):
        region = region.rounded_outward()
    if not isinstance(region, Ball):
        return box_support(*region)
    x, eps = region.x, region.radius().expand_as(region.x)
    ends = None
    if region.clip is not None:
        ends = Interval(*(region.outward_hull() if outward else region.hull()))
    if region.p == math.inf:
        return BoxSupport(x, eps) if ends is None else box_support(*ends)
    low, high = region.limits()
    below, above = torch.minimum(x - low, eps), torch.minimum(high - x, eps)
    return BallSupport(x, below, above, eps, region.p, symmetric=ends is None, ends=ends)


def box_support(lower: Tensor, upper: Tensor) -> BoxSupport:
    radius = (upper - lower) / 2
    return BoxSupport(lower + radius, radius, Interval(lower, upper))


def _dual_norm(v: Tensor, p: float) -> Tensor:
    largest = v.abs().amax(-1, keepdim=True)
    if p == 1:
        return largest.squeeze(-1)
    scale = largest.detach().clamp(min=torch.finfo(v.dtype).tiny)  # keeps the squares in range
    return scale.squeeze(-1) * torch.linalg.vector_norm(v / scale, dim=-1)


def _clipped_l1(gain: Tensor, room: Tensor, eps: Tensor) -> Tensor:
    """max gain·δ over 0 ≤ δ ≤ room, Σδ ≤ ε, as min over t ≥ 0 of tε + room·[gain − t]₊.

    Every t gives a valid bound. The best is the gain at which the greedy filling runs out of ε.
    """
    gain, order = gain.sort(descending=True)
    room = room.gather(-1, order)
    filled = (room.cumsum(-1) < eps).sum(-1, keepdim=True)
    t = torch.nn.functional.pad(gain, (0, 1)).gather(-1, filled)
    return (t * eps).squeeze(-1) + (room * (gain - t).relu()).sum(-1)


def _clipped_l2(gain: Tensor, room: Tensor, eps: Tensor) -> Tensor:
    """max gain·δ over 0 ≤ δ ≤ room, ‖δ‖ ≤ ε, as min over t ≥ 0 of gain·δ + t(ε² − ‖δ‖²)/2.

    There δ = min(room, gain/t), and every t gives a valid bound. Supposing that the first k entries
    by gain/room are at their limit gives a t that is never too small, so the best is the least.
    """
    tiny = torch.finfo(gain.dtype).tiny
    unit = eps.detach().clamp(min=tiny)  # this and `scale` keep the squares in range
    room, eps = room / unit, eps / unit
    with torch.no_grad():
        scale = gain.amax(-1, keepdim=True).clamp(min=tiny)
        order = (room / gain.clamp(min=tiny)).argsort()
        rooms, gains = room.gather(-1, order) ** 2, (gain / scale).gather(-1, order) ** 2
        left = eps**2 - torch.nn.functional.pad(rooms.cumsum(-1), (1, 0))
        free = torch.nn.functional.pad(gains.flip(-1).cumsum(-1).flip(-1), (0, 1))
        squares = torch.where(left > 0, free / left, math.inf).amin(-1, keepdim=True)
        t = (scale * squares.sqrt()).nan_to_num(nan=0.0, posinf=0.0)
        unclipped = gain / t.clamp(min=tiny)
    step = torch.where(unclipped < room, unclipped, room)
    slack = eps**2 - (step**2).sum(-1, keepdim=True)
    return (unit * ((gain * step).sum(-1, keepdim=True) + t * slack / 2)).squeeze(-1)
