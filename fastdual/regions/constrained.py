"""The part of a box or a ball in which linear conditions hold."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from fastdual.graph.interval import Interval, enclosing
from fastdual.graph.tensors import per_example, row_dot
from fastdual.layers.nonlinear import PerGroup
from fastdual.regions.arguments import require, require_finite
from fastdual.regions.coordinates import Cube
from fastdual.regions.cuts import TOLERANCES, Cut
from fastdual.regions.shapes import Ball, Box, Region
from fastdual.regions.support import BoxSupport, Sizes, Support, box_support, examples_of

DOUBLE = torch.finfo(torch.float64)


@dataclass(frozen=True, eq=False, init=False)
class Constrained(Region):
    """The points z of a box or a ball with A·z ≤ b.

    A: (rows, *shape) for all examples, or (batch, rows, *shape). The shape may be flattened.
    b: (rows,) or (batch, rows).

    Bounding an example in which no point is left is an error. `is_empty` finds such examples.
    """

    region: Box | Ball
    A: Tensor  # (batch, rows, entries), in float64
    b: Tensor  # (batch, rows), in float64

    def __init__(self, region: Box | Ball | Constrained, A: Tensor, b: Tensor | float) -> None:
        if not isinstance(region, Box | Ball | Constrained):
            raise ValueError(f"the region is a {type(region).__name__}; give a Box or a Ball")
        if isinstance(region, Ball) and region.p == 0:
            raise ValueError(
                "an l-0 ball is not convex, so nothing could tell whether A·z ≤ b leaves a point "
                "of it; give a Box, or a Ball with p = math.inf, 2 or 1"
            )
        A, b = _checked(A, b, region.anchor)
        if isinstance(region, Constrained):
            A, b = torch.cat([region.A, A], 1), torch.cat([region.b, b], 1)
            region = region.region
        for name, value in ("region", region), ("A", A), ("b", b):
            object.__setattr__(self, name, value)

    def __getitem__(self, examples: slice | Tensor) -> Constrained:
        return Constrained(self.region[examples], self.A[examples], self.b[examples])

    def to(self, dtype: torch.dtype) -> Constrained:
        return Constrained(self.region.to(dtype), self.A, self.b)

    @property
    def anchor(self) -> Tensor:
        return self.region.anchor

    @property
    def centre(self) -> Tensor:
        """That of the box or ball where it keeps to the conditions, and else the deepest point."""
        centre = self.region.centre
        kept = (self._excess(centre) <= self._rounding(centre.abs())).all(1)
        if kept.all():
            return centre
        return centre.where(per_example(kept, centre.shape[1:]), self.deepest().to(centre.dtype))

    def hull(self) -> tuple[Tensor, Tensor]:
        return self.region.hull()

    def is_empty(self) -> Tensor:
        """(batch,): the examples that are proved, over the reals, to hold no point."""
        if not self.b.shape[1]:
            return self.b.new_zeros(len(self.b), dtype=torch.bool)
        return self._cut()[1]

    def support(self, outward: bool = False) -> Support:
        """It always holds over the reals, since in float64 that costs next to nothing."""
        if not self.b.shape[1]:
            return self.region.support(outward)
        (cut, empty, size), like = self._cut(), self.anchor
        require(~empty, "no point of the region has A·z ≤ b", "leave out where is_empty() is true")
        kept = per_example((cut.h >= 0).all(1), like.shape[1:])
        centre = cut.origin.where(kept, cut.point(cut.deepest)[:, 0].detach()).to(like.dtype)
        box = box_support(*enclosing(*self._narrowed_hull(), like))
        return ConstrainedSupport(centre, cut, box, self._share * size)

    def contains(self, points: Tensor) -> Tensor:
        inside = self.region.contains(points)
        excess, rounding = self._excess(points), self._rounding(points.abs())
        holds = excess < -rounding
        # Rounding cannot tell on which side a point of the boundary lies, but fractions can.
        for example, row in ((excess.abs() <= rounding) & inside[:, None]).nonzero().tolist():
            pairs = zip(
                self.A[example, row].tolist(), points[example].ravel().tolist(), strict=True
            )
            total = sum(Fraction(a) * Fraction(z) for a, z in pairs if a)
            holds[example, row] = total <= Fraction(self.b[example, row].item())
        return inside & holds.all(1)

    def deepest(self) -> Tensor:
        if not self.b.shape[1]:
            return self.region.deepest()
        cut = self._cut()[0]
        return cut.point(cut.deepest)[:, 0].detach()

    def rounding_box(self, points: Tensor) -> Interval:
        return self.region.rounding_box(points)

    @property
    def _share(self) -> float:
        """Of the magnitudes of its terms, the most that rounding costs any sum here."""
        return (4 * self.A.shape[2] + self.A.shape[1] + 32) * DOUBLE.eps

    def _excess(self, points: Tensor) -> Tensor:
        return (self.A * points.flatten(1)[:, None]).sum(2) - self.b

    def _rounding(self, size: Tensor) -> Tensor:
        """(batch, rows): what rounding can cost each condition, at points of at most this size."""
        terms = (self.A.abs() * size.flatten(1)[:, None]).sum(2) + self.b.abs()
        return (self._share * terms + DOUBLE.tiny).detach()

    def _cut(self) -> tuple[Cut, Tensor, Tensor]:
        """The coordinates, the empty examples, and the size of the numbers at each entry.

        Each b is raised by all the rounding that a multiplier of 1 can cause.
        """
        support = self.region.to(torch.float64).support(outward=True)
        size = (support.centre.abs() + support.sizes().extent).detach()
        simple = support.coordinates()
        assert isinstance(simple, Cube)
        G = simple.cost(self.A.unflatten(2, size.shape[1:]))
        return *Cut.of(simple, G, self._rounding(size) - self._excess(simple.origin)), size

    def _narrowed_hull(self) -> Interval:
        """Each condition by itself limits how far an entry can go from its best end."""
        hull = Interval(*self.region.to(torch.float64).outward_hull())
        lower, upper = (end.flatten(1) for end in hull)
        least = (self.A * lower[:, None].where(self.A > 0, upper[:, None])).sum(2)
        rest = (self.b - least).relu() + self._rounding(hull.size) + DOUBLE.tiny

        def reach(slopes: Tensor) -> Tensor:
            limits = rest[..., None] / slopes.where(slopes > 0, 1.0) + DOUBLE.tiny
            return limits.where(slopes > 0, torch.inf).amin(1)

        narrowed = Interval(lower.fmax(upper - reach(-self.A)), upper.fmin(lower + reach(self.A)))
        return Interval(*(end.view_as(hull.lower) for end in narrowed.sorted()))


@dataclass(frozen=True, eq=False)
class ConstrainedSupport(Support):
    """The centre is a point of the region, so that σ ≥ 0 cannot cancel the rows' other terms."""

    centre: Tensor
    cut: Cut
    box: BoxSupport
    rounding: Tensor  # what it can cost σ for each entry of |v|, in float64

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        own, double = self[examples_of(per_group, self.centre)], v.double()
        value = -own.cut.least(own.cut.cost(-double), TOLERANCES[v.dtype])
        value = value + row_dot(double, (own.cut.origin - own.centre)[:, None])
        value = value + row_dot(double.detach().abs(), own.rounding[:, None])
        return (value + value.detach().neg().relu()).to(v.dtype)

    def __getitem__(self, examples: slice | Tensor) -> ConstrainedSupport:
        return ConstrainedSupport(
            self.centre[examples], self.cut[examples], self.box[examples], self.rounding[examples]
        )

    def enclosure(self) -> BoxSupport:
        return self.box

    def sizes(self) -> Sizes:
        deviation = (self.box.centre - self.centre).abs() + self.box.radius
        return Sizes(deviation, deviation, terms=1)

    def coordinates(self) -> Cut:
        return self.cut


def _checked(given_A: Tensor, given_b: Tensor | float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Both with a batch axis, in float64, which holds the caller's numbers exactly."""
    A, b = (torch.as_tensor(x, dtype=torch.float64, device=like.device) for x in (given_A, given_b))
    batch, shape, entries = len(like), tuple(like.shape[1:]), like.shape[1:].numel()
    b = torch.atleast_1d(b)
    if b.shape[:-1] not in ((), (1,), (batch,)):
        raise ValueError(f"b has shape {tuple(b.shape)}; give (rows,) or ({batch}, rows)")
    rows = b.shape[-1]
    shared = [(*lead, rows, *own) for lead in ((), (1,)) for own in (shape, (entries,))]
    if A.shape in shared:
        A = A.reshape(1, rows, entries)
    elif A.shape in [(batch, rows, *shape), (batch, rows, entries)]:
        A = A.reshape(batch, rows, entries)
    else:
        raise ValueError(
            f"A has shape {tuple(A.shape)}, and b has {rows} row(s); give A the shape "
            f"{(rows, *shape)}, or {(batch, rows, *shape)} for each example's own"
        )
    require_finite(A, "A")
    require_finite(b, "b")
    return A.expand(batch, -1, -1), b.expand(batch, -1)
