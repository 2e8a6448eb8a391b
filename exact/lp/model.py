"""The columns and rows of the reduced LP, which `ReducedLP` solves and the MILP branches on.

It is the LP of `FullLP` with affine layers and stable neurons substituted away. The columns left
all lie in [0, 1] or [−1, 1], whatever the size of the weights:

    input in a box       z = centre + (upper − centre)·t
    input in an ℓ1 ball  z = centre + (upper − centre)·a + (lower − centre)·b, within the budget ε
    substituted input    z = centre + moves @ shares, within the limits on the shares
    unstable neuron      (ẑ, z) = a·(u, u) + b·(l, 0), a + b ≤ 1: a mixture of its three corners
    output with planes   z = centre + scale·t, where the planes keep t within half of its range

One row per unstable neuron ties its ẑ to the earlier columns, and each plane is a row.
So is each linear condition on an input.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from exact.lp.substitution import chunks, constant_term, scale_columns, unit_rows
from exact.problem.arrays import Array, Indices, Mask
from exact.problem.backward import walk_back
from exact.problem.errors import check_size
from exact.problem.network import Matrix, walk_forward
from exact.problem.regions import Ball, Base, Constrained, Region, Substitutions, base_of
from exact.problem.relaxation import Relaxation
from exact.problem.rounding import error_bound, sum_down, sum_up

# Rows are divided by their largest entry, but at least by this share of their neuron's unit:
# magnified further, rounding would look like infeasibility.
_LEAST_ROW_SCALE = 1e-3

Expression = tuple[sp.csr_array, Array]  # matrix @ columns + constant


class Columns:
    """The LP's variables, each in [`lower`, 1], and every neuron as an affine function of them.

    Column 0 is spare: no neuron depends on it. It keeps the LP of a single point from having no
    columns at all, and the MILP uses it for its objective.
    """

    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation = relaxation
        self.lower: Array = np.zeros(1)
        # The columns a and b of each Relu's unstable neurons, as (2, unstable).
        self.corners: dict[str, Indices] = {}
        self.shares: dict[str, Indices] = {}  # the columns of each substituted input
        # The value of each input and each hull where all columns are 0.
        self.centres: dict[str, Array] = {}
        # What the columns add to each input and each hull, and to each Relu's unstable neurons.
        self.basis: dict[str, sp.csr_array] = {}
        for name, region in relaxation.regions.items():
            self._add_input(name, base_of(region))
        for name in relaxation.network.layers:
            relu = relaxation.triangles.get(name)
            if relu and relu.unstable.any():
                self.basis[name] = self._add(relu.unstable, relu.u)
                b = self._add(relu.unstable, relu.l)
                self.corners[name] = np.stack([self.basis[name].indices, b.indices])
            elif hull := relaxation.hulls.get(name):
                least = _LEAST_ROW_SCALE * relaxation.row_unit(name)
                scale = np.maximum(hull.range.upper - hull.range.lower, least)
                self.basis[name] = self._add(scale > 0, scale, lower=-1)
                self.centres[name] = hull.range.centre
        self.width = self.lower.size
        for basis in self.basis.values():
            basis.resize(basis.shape[0], self.width)

    def _add_input(self, name: str, region: Base) -> None:
        # Rounded outward, so that the columns reach every point of the region.
        up, down = sum_up(region.upper, -region.centre), sum_down(region.lower, -region.centre)
        self.centres[name] = region.centre
        if isinstance(region, Ball):
            a, b = self._add(up > 0, up), self._add(down < 0, down)
            a.resize(b.shape)
            self.basis[name] = a + b
        elif isinstance(region, Substitutions):
            ones = np.ones(region.moves.shape[1])
            shares = self._add(ones > 0, ones)
            self.basis[name], self.shares[name] = region.moves @ shares, shares.indices
        else:
            radius = np.maximum(up, -down)
            self.basis[name] = self._add(radius > 0, radius, lower=-1)

    def _add(self, chosen: Mask, factor: Array, lower: float = 0) -> sp.csr_array:
        """A new column for each chosen neuron. Returns the map from columns to factor·column."""
        first, count = self.lower.size, int(chosen.sum())
        self.lower = np.append(self.lower, np.full(count, lower))
        entries = factor[chosen], first + np.arange(count), np.append(0, chosen.cumsum())
        return sp.csr_array(entries, shape=(chosen.size, first + count))

    def substitute(self, layer: str, rows: Matrix) -> dict[str, Matrix]:
        """Pass rows back through affine layers and neurons that are on."""
        triangles = self.relaxation.triangles
        return walk_back(
            self.relaxation.network,
            {layer: rows},
            lambda name, dual: scale_columns(dual, triangles[name].on),
            lambda name, dual: {},
        )

    def express(self, layer: str, rows: Matrix) -> Expression:
        """rows @ layer in terms of the columns."""
        duals, count = self.substitute(layer, rows), rows.shape[0]
        matrix = sp.csr_array((count, self.width))
        constant = constant_term(self.relaxation.network, duals, count)
        for name in duals:
            if name in self.basis:
                matrix = matrix + sp.csr_array(duals[name] @ self.basis[name])
            if name in self.centres:
                constant += duals[name] @ self.centres[name]
        return matrix, constant

    def inputs(self, point: Array) -> dict[str, Array]:
        return {n: self.centres[n] + self.basis[n] @ point for n in self.relaxation.regions}

    def activations(self, point: Array) -> dict[str, Array]:
        """Every layer's value in the relaxation, where the columns have these values."""
        free = {name: basis @ point for name, basis in self.basis.items()}
        return walk_forward(
            self.relaxation.network,
            {name: centre + free[name] for name, centre in self.centres.items()},
            lambda name, z_hat: self.relaxation.triangles[name].on * z_hat + free.get(name, 0),
        )


@dataclass(frozen=True, eq=False)
class Block:
    """The rows lower ≤ matrix @ columns ≤ upper. They have been multiplied by `factor`."""

    matrix: sp.csr_array
    lower: Array
    upper: Array
    factor: Array
    rows: Indices  # their positions among all rows


class ReducedModel:
    """The rows over the `columns`, in `blocks`. The other attributes find a block by its meaning.

    It starts with the boxes that planes rest on. Any other box is left to `add_box`.
    """

    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation, self.columns = relaxation, Columns(relaxation)
        check_size(self.columns.width, 0)
        self.blocks: list[Block] = []
        self.height, self._nonzeros = 0, 0
        self.triangles: dict[str, Block] = {}  # a + b ≤ 1
        self.planes: dict[str, Block] = {}
        self.sums: dict[str, Block] = {}
        # These two come in parts, as (layer, neurons, block).
        self.ties: list[tuple[str, Indices, Block]] = []
        self.boxes: list[tuple[str, Indices, Block]] = []
        sources: dict[str, Expression] = {}
        for name, size in relaxation.network.sizes.items():
            if name in relaxation.regions:
                self._add_region(name, relaxation.regions[name])
            elif name in self.columns.corners:
                self._add_relu(name)
            elif name in relaxation.hulls:
                self._add_hull(name, sources)
            if name in relaxation.network.planar_sources:
                parts = [self.add_box(name, neurons) for neurons in chunks(np.arange(size))]
                matrices, constants = zip(*parts, strict=True)
                sources[name] = sp.vstack(matrices, format="csr"), np.concatenate(constants)

    def add_box(self, name: str, neurons: Indices) -> Expression:
        """Keep some neurons of a layer inside their box. Returns their expression."""
        box, unit = self.relaxation.boxes[name], self.relaxation.row_unit(name)
        matrix, constant = self.columns.express(name, unit_rows(neurons, unit.size))
        lower, upper = box.lower[neurons] - constant, box.upper[neurons] - constant
        self.boxes.append((name, neurons, self._add(matrix, lower, upper, unit[neurons])))
        return matrix, constant

    def _add_region(self, name: str, region: Region) -> None:
        base, basis = base_of(region), self.columns.basis[name]
        if isinstance(base, Ball):
            self._add(sp.csr_array([abs(basis).sum(0) / base.eps]), -np.inf, 1)
        elif isinstance(base, Substitutions):
            shares = unit_rows(self.columns.shares[name], self.columns.width)
            self._add(base.limits @ shares, -np.inf, 1)
        if isinstance(region, Constrained):
            # Raised by its own rounding, so that the rows hold at every point of the region.
            room = (
                region.b - region.A @ region.centre + error_bound(region.units, basis.shape[0] + 4)
            )
            self._add(sp.csr_array(region.A) @ basis, -np.inf, room, region.units)

    def _add_relu(self, name: str) -> None:
        relu = self.relaxation.triangles[name]
        unstable, unit = np.flatnonzero(relu.unstable), self.relaxation.row_unit(relu.source)
        a, b = (unit_rows(own, self.columns.width) for own in self.columns.corners[name])
        self.triangles[name] = self._add(a + b, -np.inf, 1)
        z_hat = _scale_rows(a, relu.u[unstable]) + _scale_rows(b, relu.l[unstable])
        for part in chunks(np.arange(unstable.size)):
            neurons = unstable[part]
            matrix, constant = self.columns.express(relu.source, unit_rows(neurons, unit.size))
            block = self._add(matrix - z_hat[part], -constant, -constant, unit[neurons])
            self.ties.append((name, neurons, block))

    def _add_hull(self, name: str, sources: Mapping[str, Expression]) -> None:
        hull = self.relaxation.hulls[name]
        z, centre = self.columns.basis[name], self.columns.centres[name]
        rise = sum(slopes @ sources[source][0] for source, slopes in hull.matrices.items())
        matrix = sp.vstack([z] * len(hull.offsets), format="csr") - rise
        room = hull.heights(hull.read({s: sources[s][1] for s in hull.picks.sources})) - centre
        lower = np.where(hull.signs < 0, room, -np.inf).ravel()
        upper = np.where(hull.signs > 0, room, np.inf).ravel()
        units = self.relaxation.plane_units(name).ravel()
        self.planes[name] = self._add(matrix, lower, upper, units)
        if hull.simplex:
            rest = 1 - hull.sums @ centre
            self.sums[name] = self._add(hull.sums @ z, rest, rest)

    def _add(
        self,
        matrix: sp.csr_array,
        lower: Array | float,
        upper: Array | float,
        unit: Array | None = None,
    ) -> Block:
        """Rows that come with the `unit` of their numbers are scaled for the solver."""
        self._nonzeros += matrix.nnz
        check_size(self.columns.width, self._nonzeros)
        factor = np.ones(matrix.shape[0])
        if unit is not None:
            largest = abs(matrix).max(axis=1).toarray().ravel()
            factor = 1 / np.maximum(largest, _LEAST_ROW_SCALE * unit)
        rows = self.height + np.arange(factor.size)
        block = Block(_scale_rows(matrix, factor), lower * factor, upper * factor, factor, rows)
        self.height += factor.size
        self.blocks.append(block)
        return block


def _scale_rows(matrix: sp.csr_array, factor: Array) -> sp.csr_array:
    data = matrix.data * np.repeat(factor, np.diff(matrix.indptr))
    return sp.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)
