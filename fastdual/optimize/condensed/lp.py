"""The LP with every affine layer and stable neuron substituted away.

    minimise   c_t·t + c_y·y + c_0
    such that  z = A t + B y + b,   (z_j, y_j) in the triangle over [l_j, u_j],   t in the region

z and y are the inputs and outputs of the unstable ReLUs, one block for each layer, and the triangle
is that of Ehlers (2017). With multipliers ν on the equations and a = c_y + Bᵀν, the dual function
is concave and unconstrained:

    G(ν) = c_0 + ν·b + min_t (c_t + Aᵀν)·t + Σ_j min(0, −ν_j l_j, (a_j − ν_j) u_j)

Any ν gives a lower bound, and the best gives the LP. In the dual network's terms ν = −v, a = −v̂.
Tensors are (examples, rows, ...). An example with fewer neurons has rows of zeros over [−1, 1].
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.relu import chord_slope
from fastdual.optimize.inputs import Inputs


class Rows(NamedTuple):
    """Affine functions of the inputs t and the unstable neurons' outputs y."""

    t: Tensor  # (examples, rows, inputs)
    y: Tensor  # (examples, rows, neurons)
    constant: Tensor  # (examples, rows)

    def pick(self, examples: Tensor, rows: Tensor) -> Rows:
        return Rows(*(part[examples[:, None], rows] for part in self))

    def both_signs(self) -> Rows:
        return Rows(*(torch.cat([part, -part], 1) for part in self))

    def at(self, t: Tensor, y: Tensor) -> Tensor:
        """Each row at its own point."""
        return self.constant + torch.linalg.vecdot(self.t, t) + torch.linalg.vecdot(self.y, y)


@dataclass(frozen=True)
class CondensedLP:
    """`inner`, if known, holds values of z that points of the LP with LP-tight boxes attain."""

    region: Inputs
    z: Rows
    box: Interval  # (examples, 1, neurons), like `inner`
    inner: Interval | None
    blocks: tuple[slice, ...] = ()

    @staticmethod
    def empty(region: Inputs, like: Tensor, with_inner: bool) -> CondensedLP:
        count = len(like)
        z = Rows(*map(like.new_zeros, [(count, 0, region.size), (count, 0, 0), (count, 0)]))
        box = Interval(*like.new_zeros(2, count, 1, 0))
        return CondensedLP(region, z, box, box if with_inner else None)

    @property
    def neurons(self) -> int:
        return self.z.constant.shape[1]

    @cached_property
    def slope(self) -> Tensor:
        return chord_slope(*self.box)

    def __getitem__(self, examples: Tensor) -> CondensedLP:
        box, z = (
            Interval(*(end[examples] for end in self.box)),
            Rows(*(p[examples] for p in self.z)),
        )
        inner = self.inner and Interval(*(end[examples] for end in self.inner))
        return CondensedLP(self.region[examples], z, box, inner, self.blocks)

    def float(self) -> CondensedLP:
        box = Interval(self.box.lower.float(), self.box.upper.float())
        return replace(self, z=Rows(*(part.float() for part in self.z)), box=box, inner=None)

    def with_block(self, rows: Rows, box: Interval, inner: Interval | None) -> CondensedLP:
        """One more layer, whose boxes have the shape (examples, its neurons)."""

        def joined(old: Interval, new: Interval) -> Interval:
            return Interval(*(torch.cat([a, b[:, None]], 2) for a, b in zip(old, new, strict=True)))

        t, y, constant = (torch.cat(pair, 1) for pair in zip(self.z, rows, strict=True))
        z = Rows(t, F.pad(y, (0, rows.t.shape[1])), constant)
        blocks = (*self.blocks, slice(self.neurons, constant.shape[1]))
        inner = self.inner and inner and joined(self.inner, inner)
        return CondensedLP(self.region, z, joined(self.box, box), inner, blocks)

    def costs(self, c: Rows, nu: Tensor) -> tuple[Tensor, Tensor]:
        """The Lagrangian's coefficients of t and of y."""
        return torch.baddbmm(c.t, nu, self.z.t), self.arriving(c, nu)

    def arriving(self, c: Rows, nu: Tensor) -> Tensor:
        return torch.baddbmm(c.y, nu, self.z.y)

    def dual_value(self, c: Rows, nu: Tensor) -> Tensor:
        """G(ν)."""
        of_t, a = self.costs(c, nu)
        corners = torch.minimum(-nu * self.box.lower, (a - nu) * self.box.upper).clamp(max=0)
        offsets = nu * self.z.constant[:, None]
        return c.constant + self.region.least(of_t) + (corners + offsets).sum(2)

    def backward_pass(
        self, c: Rows, alpha: Tensor, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ν and a of the dual network with these parameters."""
        nu, a = torch.zeros_like(c.y), c.y.clone()
        for block in reversed(self.blocks):
            nu[..., block] = _handed(a[..., block], self.slope[..., block], alpha[..., block])
            if beta is not None:
                nu[..., block] -= beta[..., block]
            if block.start > 0:
                a[..., : block.start] += nu[..., block] @ self.z.y[:, block, : block.start]
        return nu, a

    def parameters(self, c: Rows, nu: Tensor) -> tuple[Tensor, Tensor]:
        """The α and β with which the dual network gives G(ν): Rule A."""
        a = self.arriving(c, nu)
        alpha = torch.where(a > 0, (nu / a).clamp(0, 1), self.slope)
        return alpha, _handed(a, self.slope, alpha) - nu

    def feasible(self, t: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z and y for the inputs t, with each y as near to `wanted` as its triangle allows.

        The third result says where z stayed in its box, as it must if the boxes are implied.
        """
        z, y = self._forward(t, wanted, self.box)
        lower, upper = self.box
        rounding = (
            1000 * torch.finfo(z.dtype).eps * (upper - lower + self.z.constant[:, None].abs())
        )
        return z, y, ((z >= lower - rounding) & (z <= upper + rounding)).all(2)

    def inner_point(self, t: Tensor, wanted: Tensor) -> Tensor:
        """Likewise a y that is feasible for the LP with LP-tight boxes.

        By induction each z is attained in that LP, so its box reaches at least from `inner` to z,
        and a triangle over a smaller box lies inside the true one.
        """
        assert self.inner is not None
        return self._forward(t, wanted, self.inner)[1]

    def _forward(self, t: Tensor, wanted: Tensor, box: Interval) -> tuple[Tensor, Tensor]:
        z = torch.baddbmm(self.z.constant[:, None], t, self.z.t.mT)
        y = torch.empty_like(z)
        for block in self.blocks:
            own, later = z[..., block], slice(block.stop, None)
            lower, upper = box.lower[..., block].minimum(own), box.upper[..., block].maximum(own)
            chord = chord_slope(lower, upper) * (own - lower.clamp(max=0))
            y[..., block] = wanted[..., block].minimum(chord).maximum(own.relu())
            z[..., later] += y[..., block] @ self.z.y[:, later, block].mT
        return z, y


def _handed(a: Tensor, slope: Tensor, alpha: Tensor) -> Tensor:
    return (slope * a).addcmul_(alpha - slope, a.relu())
