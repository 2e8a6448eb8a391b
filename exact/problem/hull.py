"""The rows of a Function or a Product over its sources' boxes: planes below and above each output.

Plane k of output i is the row  sign_k·(z_i − slopes[k, i]·x_i − offsets[k, i]) ≤ 0,  where x_i
holds the entries that the output reads, and the sign is −1 for a lower plane and 1 for an upper.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from exact.problem.arrays import Array
from exact.problem.errors import PlaneError
from exact.problem.network import Affine, Network
from exact.problem.nonlinear import Function, Plane, Product, Sides
from exact.problem.regions import Box
from exact.problem.rounding import UNDERFLOW, error_bound


@dataclass(frozen=True, eq=False)
class Hull:
    """Weights and multipliers of the planes have the shape (planes, size), lower planes first."""

    picks: Affine  # its 0/1 matrices select the entries read
    lower: Array  # the box of the entries read: (size, width)
    upper: Array
    slopes: Array  # (planes, size, width)
    offsets: Array  # (planes, size)
    below: int  # how many of the planes are lower ones
    simplex: int | None
    roundings: int
    absolute_error: Array  # (size,)

    @cached_property
    def signs(self) -> Array:
        return np.where(np.arange(len(self.offsets)) < self.below, -1.0, 1.0)[:, None]

    @property
    def sides(self) -> tuple[slice, slice]:
        return slice(0, self.below), slice(self.below, None)

    @cached_property
    def range(self) -> Box:
        """A box that the planes keep the outputs in."""
        least, most = self._ends(0.0)
        return Box(np.minimum(least, most), np.maximum(least, most))

    @cached_property
    def enclosure(self) -> tuple[Array, Array]:
        """The ends of `range`, moved outward so that they hold over the reals."""
        return self._ends(self.padding + error_bound(self.extents, self.slopes.shape[-1] + 2))

    def _ends(self, room: Array | float) -> tuple[Array, Array]:
        corners = np.where(self.signs[..., None] * self.slopes > 0, self.upper, self.lower)
        ends = self.heights(corners) + self.signs * room
        return ends[: self.below].max(0), ends[self.below :].min(0)

    @cached_property
    def extents(self) -> Array:
        """|slope|·size + |offset| of each plane, on the box."""
        size = np.maximum(-self.lower, self.upper)
        return np.asarray((np.abs(self.slopes) * size).sum(-1) + np.abs(self.offsets))

    @cached_property
    def padding(self) -> Array:
        """How far rounding may have put each plane on the wrong side of the function."""
        size = self.extents + np.abs(self._ends(0.0)).max(0)
        # A slope that underflows is lost whole.
        lost = (UNDERFLOW * np.maximum(-self.lower, self.upper)).sum(-1)
        rounded = error_bound(size, self.roundings)
        return np.asarray(rounded + lost + self.absolute_error)

    @cached_property
    def sums(self) -> sp.csr_array:
        """The matrix of the rows Σz = 1. It has no rows unless the layer is a simplex."""
        size = self.offsets.shape[1]
        if self.simplex is None:
            return sp.csr_array((0, size))
        entries = np.arange(size)
        return sp.csr_array((np.ones(size), (entries // self.simplex, entries)))

    @cached_property
    def matrices(self) -> dict[str, sp.csr_array]:
        """The slopes by source, with one row for each plane of each output."""
        planes, size, width = self.slopes.shape
        columns = np.tile(np.arange(size * width), planes)
        flat = sp.csr_array((self.slopes.ravel(), columns, width * np.arange(planes * size + 1)))
        return {source: sp.csr_array(flat @ pick) for source, pick in self.picks.terms.items()}

    def read(self, values: Mapping[str, Array]) -> Array:
        """The entries that each output reads: (size, width)."""
        return self.picks.apply(values).reshape(self.lower.shape)

    def heights(self, entries: Array) -> Array:
        return np.asarray((self.slopes * entries).sum(-1) + self.offsets)

    def magnitudes(self, units: Mapping[str, Array]) -> Array:
        """The size of the numbers that make up each height, from those of the sources."""
        return np.asarray((np.abs(self.slopes) * self.read(units)).sum(-1) + np.abs(self.offsets))

    def hand_back(self, duals: Array) -> dict[str, Array]:
        """The transpose of `read`, for duals of shape (size, width) or (rows, size, width)."""
        return self.picks.hand_back(duals.reshape(*duals.shape[:-2], -1))

    def shares(self, weights: Array) -> Array:
        """The weights, divided by their side's sum. All zeros stand for equal weights."""
        sides = [weights[side] + (weights[side].sum(0) == 0) for side in self.sides]
        return np.concatenate([side / side.sum(0) for side in sides])

    def mixed(self, weights: Array) -> list[tuple[Array, Array]]:
        """(aᴸ, bᴸ) and (aᵁ, bᵁ): each side's planes, mixed by their `shares`."""
        shares = self.shares(weights)
        slopes, offsets = shares[..., None] * self.slopes, shares * self.offsets
        return [(slopes[side].sum(0), offsets[side].sum(0)) for side in self.sides]

    def multipliers(self, weights: Array, dual: Array) -> Array:
        """[v̂]₋ shared among the lower planes, and [v̂]₊ among the upper ones."""
        return np.asarray(self.shares(weights) * np.maximum(self.signs * dual, 0))

    def pull(self, multipliers: Array) -> Array:
        """What rows with these multipliers hand to the entries read: (size, width)."""
        return np.einsum("ki,kij->ij", self.signs * multipliers, self.slopes)

    def filled(self, weights: Array) -> Array:
        """The weights, with the flattest plane on each side that has none.

        A dual that should be 0 is so only up to rounding, which a steep plane would magnify.
        """
        rise, filled = np.abs(self.slopes * (self.upper - self.lower)).sum(-1), weights.copy()
        for side in self.sides:
            unused = np.flatnonzero(weights[side].sum(0) == 0)
            filled[side][rise[side].argmin(0)[unused], unused] = 1
        return filled

    def nearest(self) -> Array:
        """Weights on the planes that are nearest to the function at the middle of the box."""
        distance = self.signs * self.heights((self.lower + self.upper) / 2)
        ties = 1e-12 * np.abs(distance).max(0)
        best = [distance[side] <= distance[side].min(0) + ties for side in self.sides]
        return np.concatenate(best).astype(np.float64)


def hull_of(network: Network, name: str, boxes: Mapping[str, Box]) -> Hull:
    layer = network.planars[name]
    shape = layer.size, layer.width
    picks = Affine(layer.picks(network.sizes), np.zeros(layer.size * layer.width))
    lower = picks.apply({source: boxes[source].lower for source in layer.sources}).reshape(shape)
    upper = picks.apply({source: boxes[source].upper for source in layer.sources}).reshape(shape)
    with np.errstate(all="ignore"):
        if isinstance(layer, Product):
            below, above = _mccormick(lower, upper, layer.limit)
            error = np.zeros(layer.size)
        else:
            below, above = layer.planes(lower.flatten(), upper.flatten())
            error = layer.error_on(lower.flatten(), upper.flatten())
    if not below or not above:
        raise ValueError(f"layer {name!r} needs a plane on each side")
    slopes, offsets = np.empty((len(below) + len(above), *shape)), []
    for index, (slope, offset) in enumerate([*below, *above]):
        slopes[index] = np.reshape(slope, (-1, 1)) if layer.width == 1 else slope
        offsets.append(np.broadcast_to(np.asarray(offset, dtype=np.float64), layer.size))
    _require_finite(name, slopes, np.array(offsets))
    planes = slopes, np.array(offsets), len(below)
    return Hull(picks, lower, upper, *planes, layer.simplex, layer.roundings, error)


@np.errstate(over="ignore", invalid="ignore")
def image_of(network: Network, name: str, hull: Hull, outward: bool = False) -> Box:
    """A box around a layer's outputs: that of its planes, cut by what else is known."""
    layer = network.planars[name]
    least, most = hull.enclosure if outward else (hull.range.lower, hull.range.upper)
    known = None
    if isinstance(layer, Product):
        ends = hull.lower, hull.upper
        known = np.array([x[:, 0] * y[:, 1] for x in ends for y in ends])
    elif layer.interval is not None:
        known = np.array(claimed_interval(layer, hull))
        _require_finite(name, known)
    if known is not None:
        if outward:
            room = error_bound(np.abs(known), layer.roundings)
            # Rounding never changes a sign, so an end ≥ 0 stays so: a variance keeps its root.
            lows = np.where(np.signbit(known), known - room, np.maximum(known - room, 0))
            known = np.concatenate([lows - hull.absolute_error, known + room + hull.absolute_error])
        least, most = np.fmax(least, known.min(0)), np.fmin(most, known.max(0))
    _require_finite(name, least, most)
    return Box(np.minimum(least, most), np.maximum(least, most))


def claimed_interval(layer: Function, hull: Hull) -> tuple[Array, Array]:
    if layer.interval is None:
        return hull.range.lower, hull.range.upper
    ends = layer.interval(hull.lower.flatten(), hull.upper.flatten())
    least, most = (np.broadcast_to(np.asarray(end, dtype=np.float64), layer.size) for end in ends)
    return least, most


def _mccormick(lower: Array, upper: Array, limit: float | None) -> Sides:
    """The planes of McCormick (1976) for xy, and the level ones of a limit.

    (x − a)(y − b) has a known sign for each corner (a, b), which bounds xy by bx + ay − ab.
    """
    (lx, ly), (ux, uy) = lower.T, upper.T
    below: list[Plane] = [(np.stack([b, a], -1), -a * b) for a, b in [(lx, ly), (ux, uy)]]
    above: list[Plane] = [(np.stack([b, a], -1), -a * b) for a, b in [(lx, uy), (ux, ly)]]
    if limit is not None:
        below.append((0.0, -limit))
        above.append((0.0, limit))
    return below, above


def _require_finite(name: str, *numbers: Array) -> None:
    if not all(np.isfinite(part).all() for part in numbers):
        raise PlaneError(name)
