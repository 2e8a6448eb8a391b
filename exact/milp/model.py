"""The rows and columns of a piecewise-linear network's MILP.

Affine layers and stable neurons are substituted away, and every column lies in [0, 1] or [−1, 1]:

    input in a box       z = centre + (upper − centre)·t
    input in an ℓ1 ball  z = centre + (upper − centre)·a + (lower − centre)·b, within the budget ε
    unstable neuron      ẑ = u·a + l·b,  z = u·a,  a + b ≤ 1,  and a = 0 or b = 0

The last condition is the neuron's binary variable: a ≤ δ and b ≤ 1 − δ. Every other
piecewise-linear layer is written as a sum of ReLUs.

Each input of the region gives the columns values by these formulas, over the reals. An expression
carries a bound on how far it then is from the real network's value, and a row holds within that.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from exact.problem.arrays import Array
from exact.problem.errors import SolverError, check_size
from exact.problem.network import Affine, Input, Matrix, Network
from exact.problem.nonlinear import Function
from exact.problem.regions import Ball, Box, Region
from exact.problem.rounding import UNDERFLOW, error_bound, sum_down, sum_up

# Rows are divided by their largest entry, but at least by this share of their constant: magnified
# further, rounding would look like infeasibility.
_LEAST_ROW_SCALE = 1e-6


@dataclass(frozen=True, eq=False)
class Expression:
    """matrix @ columns + constant ± error. The matrix may stop short of the later columns."""

    matrix: sp.csr_array
    constant: Array
    error: Array

    @staticmethod
    def of(matrix: sp.csr_array, constant: Array | None = None) -> "Expression":
        zeros = np.zeros(matrix.shape[0])
        return Expression(matrix, zeros if constant is None else constant, zeros)

    @cached_property
    def reach(self) -> Array:
        """How far the columns can move the value, but for the rounding of this sum."""
        return np.asarray(abs(self.matrix) @ np.ones(self.matrix.shape[1]))

    @cached_property
    def size(self) -> Array:
        """The sum of the magnitudes of all terms."""
        return self.reach + np.abs(self.constant) + self.error

    def ends(self) -> tuple[Array, Array]:
        """Bounds on the real value."""
        radius = self.reach + self.error + error_bound(self.size, self.matrix.shape[1] + 2)
        return self.constant - radius, self.constant + radius

    def widened(self, width: int) -> sp.csr_array:
        parts = self.matrix.data, self.matrix.indices, self.matrix.indptr
        return sp.csr_array(parts, shape=(self.constant.size, width))

    def __add__(self, other: "Expression") -> "Expression":
        width = max(self.matrix.shape[1], other.matrix.shape[1])
        matrix = self.widened(width) + other.widened(width)
        error = self.error + other.error + error_bound(self.size + other.size, 1)
        return Expression(matrix, self.constant + other.constant, error)

    def __sub__(self, other: "Expression") -> "Expression":
        return self + Expression(-other.matrix, -other.constant, other.error)

    def __getitem__(self, rows: Matrix) -> "Expression":
        return Expression(self.matrix[rows], self.constant[rows], self.error[rows])

    def within(self, error: Array) -> "Expression":
        """The same, for a real value that may be further off by `error`."""
        return replace(self, error=sum_up(self.error, error))

    def plus(self, constant: Array | float) -> "Expression":
        total = self.constant + constant
        return Expression(self.matrix, total, self.error).within(error_bound(np.abs(total), 1))

    def times(self, factor: Matrix) -> "Expression":
        return self.through(sp.diags_array(np.full(self.constant.size, factor, dtype=float)))

    def through(self, matrix: Matrix) -> "Expression":
        matrix = sp.csr_array(matrix)
        absolute = abs(matrix)
        error = absolute @ self.error + error_bound(absolute @ self.size, np.diff(matrix.indptr))
        return Expression(sp.csr_array(matrix @ self.matrix), matrix @ self.constant, error)

    def at(self, columns: Array) -> Array:
        return self.matrix @ columns[: self.matrix.shape[1]] + self.constant


def require_piecewise_linear(network: Network) -> None:
    for name, layer in network.planars.items():
        if not (isinstance(layer, Function) and (layer.is_max or layer.kinks is not None)):
            raise ValueError(
                f"the MILP takes only piecewise-linear layers, and {name!r} is not one"
            )


class Model:
    """`values` has each layer as an expression. `rows` are (expression ≤ 0, its lower end).

    `switches` has a column for each binary: the indices of a, of b, and of the row a + b ≤ 1.
    """

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(
        self, network: Network, regions: Mapping[str, Region], boxes: Mapping[str, Box]
    ) -> None:
        self.column_lower: Array = np.zeros(0)
        self.switches = np.zeros((3, 0), dtype=np.int32)
        self.rows: list[tuple[Expression, float]] = []
        self.values: dict[str, Expression] = {}
        for name, layer in network.layers.items():
            if isinstance(layer, Input):
                value = self._input(regions[name])
            elif isinstance(layer, Affine):
                value = self._affine(layer)
            else:
                (source,) = layer.sources
                if source not in boxes:
                    raise ValueError(f"there is no box for {source!r}, which {name!r} reads")
                z, l, u = self.values[source], boxes[source].lower, boxes[source].upper
                if isinstance(layer, Function):
                    value = (self._max if layer.is_max else self._kinked)(layer, z, l, u)
                else:
                    value = self._relu(z, l, u)
            if not np.isfinite(value.size).all():
                raise SolverError(f"layer {name!r} overflows float64: rescale the weights")
            self.values[name] = value
            check_size(self.width, sum(row.matrix.nnz for row, _ in self.rows))

    @property
    def width(self) -> int:
        return self.column_lower.size

    def _input(self, region: Region) -> Expression:
        up, down = sum_up(region.upper, -region.centre), sum_down(region.lower, -region.centre)
        if not isinstance(region, Ball):
            radius = np.maximum(up, -down)
            return self._columns(radius > 0, lower=-1).times(radius).plus(region.centre)
        if region.p != 1:
            raise ValueError("the MILP takes boxes and ℓ∞ and ℓ1 balls, but not an ℓ2 ball")
        a, b = self._columns(up > 0).times(up), self._columns(down < 0).times(down)
        self._require((a - b).through(np.ones((1, up.size))).plus(-float(region.eps)))
        return (a + b).plus(region.centre)

    def _affine(self, layer: Affine) -> Expression:
        value = Expression.of(sp.csr_array((layer.bias.size, 0)), layer.bias)
        for source, matrix in layer.terms.items():
            value += self.values[source].through(matrix)
        sizes = {source: self.values[source].size for source in layer.terms}
        return value.within(layer.inaccuracy(layer.absolute.apply(sizes), sizes))

    def _relu(self, z: Expression, l: Array, u: Array) -> Expression:
        unstable = (l < 0) & (u > 0)
        count, first_row = int(unstable.sum()), sum(row.constant.size for row, _ in self.rows)
        indices = np.add.outer([self.width, self.width + count, first_row], np.arange(count))
        self.switches = np.hstack([self.switches, indices.astype(np.int32)])
        a, b = self._columns(unstable), self._columns(unstable)
        self._require((a + b).plus(-1)[unstable])
        self._require((z - a.times(u) - b.times(l))[unstable], lower=0)
        return z.times((l >= 0) & (u > 0)) + a.times(u)

    def _kinked(self, layer: Function, z: Expression, l: Array, u: Array) -> Expression:
        """f(l) + Σ (change of slope)·relu(z − knot), over l and the kinks in the box."""
        assert layer.kinks is not None
        knots = np.vstack([l, np.clip(np.sort(layer.kinks, axis=0), l, u), u])
        heights, widths = layer.apply({layer.source: knots}), np.diff(knots, axis=0)
        slopes = np.diff(heights, axis=0) / np.where(widths > 0, widths, np.inf)
        changes = np.diff(slopes, axis=0, prepend=0)
        # This sum and f are both straight between the knots, so they differ most at one of them.
        extent = np.maximum(-l, u)
        size = np.abs(heights).max(0) + np.abs(changes).sum(0) * extent
        error = error_bound(size, 2 * layer.roundings + 4 * len(knots)) + UNDERFLOW * extent
        value = z.times(0).plus(heights[0]).within(error + 2 * layer.error_on(l, u))
        for knot, change in zip(knots, changes, strict=False):
            lower, upper = np.where(change != 0, [sum_down(l, -knot), sum_up(u, -knot)], 0)
            value += self._relu(z.plus(-knot), lower, upper).times(change)
        return value

    def _max(self, layer: Function, z: Expression, l: Array, u: Array) -> Expression:
        """max(y, z) = y + relu(z − y), from the entry with the highest lower bound down."""
        order = np.argsort(-l.reshape(layer.size, layer.width), axis=1, kind="stable")
        first, *others = order.T + layer.width * np.arange(layer.size)
        value, highest = z[first], u[first]
        for entry in others:
            excess = z[entry] - value
            least, most = excess.ends()
            lower = np.fmax(sum_down(l[entry], -highest), least)
            upper = np.fmin(sum_up(u[entry], -l[first]), most)
            value, highest = value + self._relu(excess, lower, upper), np.maximum(highest, u[entry])
        return value

    def _columns(self, chosen: Matrix, lower: float = 0) -> Expression:
        """A new column in [lower, 1] for each chosen neuron, and 0 for the others."""
        (neurons,) = np.nonzero(chosen)
        entries = np.ones(neurons.size), (neurons, self.width + np.arange(neurons.size))
        self.column_lower = np.append(self.column_lower, np.full(neurons.size, lower))
        return Expression.of(sp.csr_array(entries, shape=(chosen.size, self.width)))

    def _require(self, rows: Expression, lower: float = -np.inf) -> None:
        """rows ≤ 0, or rows = 0 if `lower` is 0."""
        if rows.matrix.nnz:
            largest = abs(rows.matrix).max(axis=1).toarray().ravel()
            scale = np.maximum(largest, _LEAST_ROW_SCALE * (np.abs(rows.constant) + rows.error))
            self.rows.append((rows.times(1 / scale), lower))
