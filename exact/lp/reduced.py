"""The same LP as `FullLP` with affine layers and stable neurons substituted away, in highspy.

The columns left all lie in [0, 1] or [−1, 1], whatever the size of the weights:

    input in a box       z = centre + (upper − centre)·t
    input in an ℓ1 ball  z = centre + (upper − centre)·a + (lower − centre)·b, within the budget ε
    unstable neuron      (ẑ, z) = a·(u, u) + b·(l, 0), a + b ≤ 1: a mixture of its three corners
    output with planes   z = centre + scale·t, where the planes keep t within half of its range

One row per unstable neuron ties its ẑ to the earlier columns, and each plane is a row. The boxes
that planes rest on are rows too. The others are added only once a solution breaks them, and
implied boxes never are.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from exact.lp.solution import Hints, Solution, sound_solution
from exact.lp.substitution import chunks, constant_term, scale_columns, unit_rows
from exact.lp.warm import WarmModel
from exact.problem.arrays import Array, Indices, as_vector
from exact.problem.backward import walk_back
from exact.problem.errors import checked_seconds
from exact.problem.network import Matrix, walk_forward
from exact.problem.regions import Ball
from exact.problem.relaxation import Relaxation

# Rows are divided by their largest entry, but at least by this share of their neuron's unit:
# magnified further, rounding would look like infeasibility.
_LEAST_ROW_SCALE = 1e-3


class ReducedLP:
    """One warm HiGHS model for many objectives. Takes boxes and ℓ∞ and ℓ1 balls.

    `time_limit` is in seconds per objective.
    """

    def __init__(self, relaxation: Relaxation, time_limit: float = math.inf) -> None:
        if relaxation.is_conic:
            raise ValueError("the region is an ℓ2 ball, which is not an LP: use solve_lp")
        self.relaxation = relaxation
        self._time_limit = checked_seconds(time_limit)
        # Each input, and each Relu's unstable part, as a matrix that acts on the columns.
        self._basis: dict[str, sp.csr_array] = {}
        # The value of each input and each hull where all columns are 0.
        self._centres = {name: region.centre for name, region in relaxation.regions.items()}
        # Blocks of rows, as (layer, neurons, rows, scale).
        self._ties: list[tuple[str, Indices, slice, Array]] = []
        self._box_rows: list[tuple[str, Indices, slice, Array]] = []
        self._plane_rows: dict[str, tuple[slice, Array]] = {}
        self._sum_rows: dict[str, slice] = {}
        self._pending = {
            name: relaxation.box_rows & ~relaxation.enforced(name) for name in relaxation.boxes
        }
        self._width = sum(
            one.lower.size * (2 if isinstance(one, Ball) else 1)
            for one in relaxation.regions.values()
        ) + sum(2 * int(relu.unstable.sum()) for relu in relaxation.triangles.values())
        self._width += sum(layer.size for layer in relaxation.network.planars.values())
        self._model = WarmModel(self._width)
        for name in relaxation.regions:
            self._add_input(name)
        expressed: dict[str, tuple[sp.csr_array, Array]] = {}
        for name in relaxation.network.layers:
            if name in relaxation.triangles:
                self._add_relu(name)
            elif name in relaxation.hulls:
                self._add_hull(name, expressed)
            if name in relaxation.network.planar_sources:
                parts = chunks(np.arange(relaxation.network.sizes[name]))
                rows, constants = zip(*(self._add_box(name, part) for part in parts), strict=True)
                expressed[name] = sp.vstack(rows, format="csr"), np.concatenate(constants)

    def minimise(self, c: ArrayLike, layer: str | None = None) -> Solution:
        """min c·layer over the whole relaxation. The layer is the output unless named."""
        network = self.relaxation.network
        layer = network.output if layer is None else layer
        if layer not in network.layers:
            raise ValueError(f"{layer!r} is not a layer")
        objective = as_vector(c, "the objective c", network.sizes[layer])
        cost = np.zeros(self._width)
        for name, dual in self._substitute(layer, objective).items():
            if name in self._basis:
                cost += dual @ self._basis[name]
        unit = float(np.abs(cost).max(initial=0)) or 1.0
        self._model.set_objective(cost / unit, self._time_limit)
        activations = self._activations(self._model.solve())
        while self._add_broken_boxes(activations):
            activations = self._activations(self._model.solve())
        return sound_solution(self.relaxation, objective, layer, activations, self._hints(unit))

    def _add_input(self, name: str) -> None:
        region = self.relaxation.regions[name]
        every = np.arange(region.lower.size)
        up, down = region.upper - region.centre, region.lower - region.centre
        if isinstance(region, Ball):
            a, b = self._add_columns(name, every, 0), self._add_columns(name, every, 0)
            self._basis[name] = sp.diags_array(up) @ a + sp.diags_array(down) @ b
            self._model.add_rows(sp.csr_array([(up @ a - down @ b) / region.eps]), -np.inf, 1)
        else:
            self._basis[name] = sp.diags_array(up) @ self._add_columns(name, every, -1)

    def _add_relu(self, name: str) -> None:
        relu = self.relaxation.triangles[name]
        unstable = np.flatnonzero(relu.unstable)
        if unstable.size == 0:
            return
        a, b = self._add_columns(name, unstable, 0), self._add_columns(name, unstable, 0)
        self._basis[name] = sp.csr_array(sp.diags_array(relu.u) @ a)
        self._model.add_rows((a + b)[unstable], -np.inf, 1)
        z_hat = sp.csr_array(self._basis[name] + sp.diags_array(relu.l) @ b)
        for neurons in chunks(unstable):
            rows, constant = self._express(relu.source, neurons)
            unit = self.relaxation.row_unit(relu.source)[neurons]
            block = self._add_scaled(unit, rows - z_hat[neurons], -constant, -constant)
            self._ties.append((name, neurons, *block))

    def _add_hull(self, name: str, expressed: Mapping[str, tuple[sp.csr_array, Array]]) -> None:
        hull, unit = self.relaxation.hulls[name], self.relaxation.row_unit(name)
        scale = np.maximum(hull.range.upper - hull.range.lower, _LEAST_ROW_SCALE * unit)
        columns = self._add_columns(name, np.arange(unit.size), -1)
        z = self._basis[name] = sp.csr_array(sp.diags_array(scale) @ columns)
        centre = self._centres[name] = hull.range.centre
        rise = sum(matrix @ expressed[source][0] for source, matrix in hull.matrices.items())
        rows = sp.vstack([z] * len(hull.offsets), format="csr") - rise
        room = hull.heights(hull.read({s: expressed[s][1] for s in hull.picks})) - centre
        lower, upper = (np.where(hull.signs == s, room, s * np.inf).ravel() for s in (-1, 1))
        units = self.relaxation.plane_units(name).ravel()
        self._plane_rows[name] = self._add_scaled(units, rows, lower, upper)
        if hull.simplex:
            rest = 1 - hull.sums @ centre
            self._sum_rows[name] = self._model.add_rows(hull.sums @ z, rest, rest)

    def _add_box(self, name: str, neurons: Indices) -> tuple[sp.csr_array, Array]:
        """Add the box rows of some neurons. Returns what `_express` gave for them."""
        box, unit = self.relaxation.boxes[name], self.relaxation.row_unit(name)[neurons]
        rows, constant = self._express(name, neurons)
        lower, upper = box.lower[neurons] - constant, box.upper[neurons] - constant
        self._box_rows.append((name, neurons, *self._add_scaled(unit, rows, lower, upper)))
        self._pending[name][neurons] = False
        return rows, constant

    def _add_broken_boxes(self, activations: dict[str, Array]) -> bool:
        blocks = len(self._box_rows)
        for name, pending in self._pending.items():
            if not pending.any():
                continue
            broken = pending & self.relaxation.broken(name, activations[name])
            for neurons in chunks(np.flatnonzero(broken)):
                self._add_box(name, neurons)
        return len(self._box_rows) > blocks

    def _substitute(self, layer: str, rows: Matrix) -> dict[str, Matrix]:
        """Pass rows back through affine layers and neurons that are on."""
        triangles = self.relaxation.triangles
        return walk_back(
            self.relaxation.network,
            {layer: rows},
            lambda name, dual: scale_columns(dual, triangles[name].on),
            lambda name, dual: {},
        )

    def _express(self, layer: str, neurons: Indices) -> tuple[sp.csr_array, Array]:
        """Some neurons of a layer as matrix @ columns + constant."""
        network = self.relaxation.network
        duals = self._substitute(layer, unit_rows(neurons, network.sizes[layer]))
        rows = sp.csr_array((neurons.size, self._width))
        constant = constant_term(network, duals, neurons.size)
        for name in duals:
            if name in self._basis:
                rows = rows + sp.csr_array(duals[name] @ self._basis[name])
            if name in self._centres:
                constant += duals[name] @ self._centres[name]
        return rows, constant

    def _add_columns(self, layer: str, neurons: Indices, lower: float) -> sp.csr_array:
        """One column in [lower, 1] per neuron. Returns the map from all columns to the layer."""
        columns, ones = self._model.add_columns(neurons.size, lower), np.ones(neurons.size)
        shape = self.relaxation.network.sizes[layer], self._width
        return sp.csr_array((ones, (neurons, columns)), shape=shape)

    def _add_scaled(
        self, unit: Array, rows: sp.csr_array, lower: Array, upper: Array
    ) -> tuple[slice, Array]:
        """Add rows of these units. Returns where their duals are, and their scales."""
        scale = np.maximum(abs(rows).max(axis=1).toarray().ravel(), _LEAST_ROW_SCALE * unit)
        scaled = sp.csr_array(sp.diags_array(1 / scale) @ rows)
        return self._model.add_rows(scaled, lower / scale, upper / scale), scale

    def _activations(self, columns: Array) -> dict[str, Array]:
        relaxation = self.relaxation
        free = {name: basis @ columns for name, basis in self._basis.items()}
        return walk_forward(
            relaxation.network,
            {name: centre + free[name] for name, centre in self._centres.items()},
            lambda name, z_hat: relaxation.triangles[name].on * z_hat + free.get(name, 0),
        )

    def _hints(self, objective_unit: float) -> Hints:
        duals = objective_unit * self._model.duals()
        hints = Hints.zero(self.relaxation)
        for target, blocks in (hints.handed_back, self._ties), (hints.beta, self._box_rows):
            for name, neurons, rows, scale in blocks:
                target[name][neurons] = duals[rows] / scale
        for name, (rows, scale) in self._plane_rows.items():
            hull = self.relaxation.hulls[name]
            signed = (duals[rows] / scale).reshape(hull.offsets.shape)
            hints.add_planes(self.relaxation, name, -hull.signs * signed)
        hints.gamma.update({name: -duals[rows] for name, rows in self._sum_rows.items()})
        return hints


def minimiser(relaxation: Relaxation) -> Callable[[Array], Solution]:
    """The fastest way to minimise many objectives on a relaxation's output."""
    if not relaxation.is_conic:
        return ReducedLP(relaxation).minimise
    # Imported here because cvxpy takes a second to load, and only ℓ2 balls need it.
    from exact.lp.full import FullLP

    return FullLP(relaxation).minimise
