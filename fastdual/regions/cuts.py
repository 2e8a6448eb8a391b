"""A simple set cut by linear conditions G·t ≤ h. Everything is computed in float64.

    min cost·t  ≥  min over the simple set of (cost + Gᵀλ)·t  −  λ·h,    for any λ ≥ 0

The best λ gives equality, and is found for each row.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.regions.coordinates import Coordinates, Cube
from fastdual.regions.interior_point import solve

# How near to the optimum λ must come, as a share of ‖cost‖₁.
TOLERANCES = {torch.float32: 1e-7, torch.float64: 1e-11}
BLOCK_ENTRIES = 1 << 17  # of the rows' matrices that are solved together
# Where the conditions leave no interior, as an equality does, a point may break them by this much.
THINNEST = 1e-7


@dataclass(frozen=True, eq=False)
class Cut(Coordinates):
    simple: Cube
    G: Tensor  # (examples, cuts, size); neither a row's ℓ1 norm nor its h exceeds 1
    h: Tensor  # (examples, cuts)
    deepest: Tensor  # (examples, 1, size), the point that is farthest from all cuts

    @staticmethod
    def of(simple: Cube, G: Tensor, h: Tensor) -> tuple[Cut, Tensor]:
        """Also the examples that are proved to be empty, given room in h for rounding."""
        unit = G.abs().sum(2).maximum(h.abs()).detach().clamp(min=torch.finfo(h.dtype).tiny)
        G, h = G / unit[..., None], h / unit
        with torch.no_grad():
            deepest, lam = farthest_inside(simple, G, h)
            empty = simple.least(lam @ G) > (lam * h[:, None]).sum(2)
            # A set that is empty by less than can be proved would let λ grow without end.
            missing = ((deepest @ G.mT)[:, 0] - h).relu()
        return Cut(simple.origin, simple, G, h + missing, deepest), empty[:, 0]

    def cost(self, v: Tensor) -> Tensor:
        return self.simple.cost(v)

    def point(self, t: Tensor) -> Tensor:
        return self.simple.point(t)

    def least(self, cost: Tensor, tolerance: float | None = None) -> Tensor:
        t, lam = self._optimum(cost, tolerance)
        priced = cost.double() + lam @ self.G
        # The simple set's own minimiser need not keep to the cuts, so t gives the gradient.
        least = self.simple.least(priced.detach()) + ((priced - priced.detach()) * t).sum(2)
        return (least - (lam * self.h[:, None]).sum(2)).to(cost.dtype)

    def minimiser(self, cost: Tensor) -> Tensor:
        return self._optimum(cost)[0].to(cost.dtype)

    def project_(self, t: Tensor) -> Tensor:
        return self.simple.project_(t)

    def cuts(self) -> tuple[Tensor, Tensor]:
        return self.G, self.h

    def prices(self, cost: Tensor) -> Tensor:
        return self._optimum(cost)[1].to(cost.dtype)

    def feasible(self, t: Tensor) -> Tensor:
        """The projection on the simple set, drawn towards the deepest point as far as need be."""
        away = self.simple.feasible(t).double() - self.deepest
        room = (self.h[:, None] - self.deepest @ self.G.mT).clamp(min=THINNEST)
        share = (room / (away @ self.G.mT).maximum(room)).amin(2, keepdim=True)
        return self.deepest.addcmul(share, away).to(t.dtype)

    def step(self, t: Tensor, gradient: Tensor, length: Tensor) -> Tensor:
        """A step of Frank and Wolfe (1956), which needs no projection."""
        return t.lerp(self.minimiser(gradient), (length / 2).clamp(max=1))

    @torch.no_grad()
    def _optimum(self, cost: Tensor, tolerance: float | None = None) -> tuple[Tensor, Tensor]:
        """t and λ. Should the method fail, λ = 0 still gives the simple set's bound."""
        tolerance, cost = tolerance or TOLERANCES[cost.dtype], cost.double()
        # Often the simple set's own minimiser breaks no cut, least of all if the entries that cost
        # nothing are the deepest point's.
        plain = self.simple.minimiser_near(cost, self.deepest)
        breaks = (plain @ self.G.mT > self.h[:, None]).any(2)
        t, lam = _solve(self.simple, self.G, self.h, cost, breaks, tolerance)
        value = self.simple.least(cost + lam @ self.G) - (lam * self.h[:, None]).sum(2)
        helps = (value >= self.simple.least(cost)) & value.isfinite()
        return t.where(breaks[..., None], plain), lam.where(helps[..., None], 0)


def farthest_inside(simple: Cube, G: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The t that maximises the least of h − G·t, and λ. G and h are scaled as a `Cut`'s are."""
    every = torch.ones_like(h[:, :1], dtype=torch.bool)
    return _solve(simple, G, h, None, every, TOLERANCES[torch.float64])


def _solve(
    simple: Cube, G: Tensor, h: Tensor, cost: Tensor | None, wanted: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """t and λ for the `wanted` rows. Without costs, the one row maximises the least slack."""
    start, moves, weights, p = simple.standard_form()
    cuts = h.shape[1]

    def in_x(rows: Tensor) -> Tensor:
        return (rows[:, :, None] * moves[:, None]).flatten(2)

    G, h, w = in_x(G), h - start * G.sum(2), None
    if weights is not None and p == 2:
        w = weights.flatten(1)
    elif weights is not None:
        G, h = torch.cat([G, weights.flatten(1)[:, None]], 1), F.pad(h, (0, 1), value=1.0)
    if cost is None:
        # The slack is one more entry of x, scaled from [−2, 2].
        is_cut = (torch.arange(h.shape[1], device=h.device) < cuts).to(h).expand_as(h)
        q = F.pad(torch.zeros_like(G[:, :1]), (0, 1), value=-1.0)
        G, h = torch.cat([G, 4 * is_cut[..., None]], 2), h + 2 * is_cut
        w = None if w is None else F.pad(w, (0, 1))
    else:
        q = in_x(cost)
    x, lam = _in_blocks(q, G, h, w, wanted, tolerance)
    x = x[..., : moves[0].numel()].unflatten(2, moves.shape[1:])
    t = start + (x * moves[:, None]).sum(2)
    return t.nan_to_num(0, 0, 0), lam[..., :cuts].nan_to_num(0, 0, 0).relu()


def _in_blocks(
    q: Tensor, G: Tensor, h: Tensor, w: Tensor | None, wanted: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """An entry that has no part in any condition just takes its better end."""
    x, lam = (q < 0).to(q.dtype), q.new_zeros(*q.shape[:2], h.shape[1])
    linked = G.ne(0).any(1).any(0)
    if w is not None:
        linked |= w.ne(0).any(0)
    (entries,) = linked.nonzero(as_tuple=True)
    if not (wanted.any() and len(entries)):
        return x, lam
    G, w = G[..., entries], None if w is None else w[:, entries]
    for block in wanted.nonzero().split(max(1, BLOCK_ENTRIES // G[0].numel())):
        examples, rows = block.T
        places = examples[:, None], rows[:, None], entries
        own = None if w is None else w[examples]
        x[places], lam[examples, rows] = solve(q[places], G[examples], h[examples], own, tolerance)
    return x, lam
