"""The full LP in cvxpy: one variable per neuron, one line of code per kind of row.

Each unstable ReLU is relaxed to its triangle (Ehlers 2017). `Multipliers` lists the rows.
"""

import math
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from exact.lp.multipliers import backward_multipliers
from exact.lp.solution import Hints, Solution, sound_solution
from exact.lp.solvers import check_full_size, run, scaled_variable, value_of
from exact.problem.arrays import Array, Mask, positive
from exact.problem.errors import checked_seconds
from exact.problem.network import Affine, Relu
from exact.problem.regions import Ball
from exact.problem.relaxation import Relaxation

_EQUALITIES = ("v", "p", "q", "gamma")


@dataclass(frozen=True, eq=False)
class _Rows:
    kind: str  # the field of `Multipliers`
    layer: str
    constraint: cp.Constraint
    neurons: Mask
    unit: Array


class Primal:
    """The variables `z[layer]` and the constraints of a relaxation, box rows left to `add_box`.

    Variables and rows radius the solver divided by their units. Otherwise it would drop a weight
    of 1e-10, and take a box of width 1e-9 for a point.
    """

    def __init__(self, relaxation: Relaxation) -> None:
        check_full_size(relaxation)
        self.relaxation = relaxation
        self.z: dict[str, cp.Expression] = {}
        self.constraints: list[cp.Constraint] = []
        self._rows: list[_Rows] = []
        for name, layer in relaxation.network.layers.items():
            if isinstance(layer, Affine):
                self._add_affine(name, layer)
            elif isinstance(layer, Relu):
                self._add_relu(name)
            elif name in relaxation.hulls:
                self._add_hull(name)
            else:
                self._add_input(name)

    def _add_input(self, name: str) -> None:
        region = self.relaxation.regions[name]
        radius = np.maximum(region.upper - region.centre, region.centre - region.lower)
        step = scaled_variable(radius)
        self.z[name] = region.centre + step
        self._add("xi_plus", name, step - (region.upper - region.centre), radius)
        self._add("xi_minus", name, (region.lower - region.centre) - step, radius)
        if isinstance(region, Ball):
            self.constraints.append(cp.norm(step / region.eps, region.p) <= 1)

    def _add_affine(self, name: str, layer: Affine) -> None:
        unit = self.relaxation.units[name]
        z = self.z[name] = scaled_variable(unit)
        image = sum(matrix @ self.z[source] for source, matrix in layer.terms.items())
        self._add("v", name, z - image - layer.bias, unit)

    def _add_relu(self, name: str) -> None:
        relu, unit = self.relaxation.triangles[name], self.relaxation.row_unit(name)
        l, u, z_hat = relu.l, relu.u, self.z[relu.source]
        z = self.z[name] = scaled_variable(self.relaxation.units[name])
        chord = cp.multiply(u - l, z) - cp.multiply(u, z_hat) + u * l
        self._add("p", name, z, unit, relu.off)
        self._add("q", name, z - z_hat, unit, relu.on)
        self._add("mu", name, -z, unit, relu.unstable)
        self._add("tau", name, z_hat - z, unit, relu.unstable)
        self._add("lam", name, chord, (u - l) * unit, relu.unstable)

    def _add_hull(self, name: str) -> None:
        hull, units = self.relaxation.hulls[name], self.relaxation.plane_units(name)
        z = self.z[name] = scaled_variable(self.relaxation.row_unit(name))
        rise = sum(matrix @ self.z[source] for source, matrix in hull.matrices.items())
        above = cp.hstack([z] * len(units)) - rise - hull.offsets.ravel()
        self._add("planes", name, cp.multiply(np.repeat(hull.signs, z.size), above), units.ravel())
        if hull.simplex:
            self._add("gamma", name, hull.sums @ z - 1, np.ones(hull.sums.shape[0]))

    def add_box(self, name: str, neurons: Mask) -> None:
        box, z = self.relaxation.boxes[name], self.z[name]
        unit = self.relaxation.row_unit(name)
        self._add("box_lower", name, box.lower - z, unit, neurons)
        self._add("box_upper", name, z - box.upper, unit, neurons)

    def _add(
        self, kind: str, name: str, left: cp.Expression, unit: Array, neurons: Mask | None = None
    ) -> None:
        """Add the rows `left` = 0 or `left` ≤ 0, whose multiplier is called `kind`."""
        if neurons is None:
            neurons = np.ones(unit.size, dtype=bool)
        if neurons.any():
            unit = positive(unit[neurons])
            scaled = cp.multiply(1 / unit, left if neurons.all() else left[np.flatnonzero(neurons)])
            # One side is always 0. Python may swap two expressions, which flips the multiplier.
            constraint = scaled == 0 if kind in _EQUALITIES else scaled <= 0
            self.constraints.append(constraint)
            self._rows.append(_Rows(kind, name, constraint, neurons, unit))

    def activations(self) -> dict[str, Array]:
        return {name: value_of(z) for name, z in self.z.items()}

    def hints(self, objective_unit: float) -> Hints:
        """The solver's multipliers, after it has minimised c·output / objective_unit."""
        relaxation = self.relaxation
        m = backward_multipliers(relaxation, {}, {}, {})  # all 0, in the right shapes
        for rows in self._rows:
            multiplier = getattr(m, rows.kind)[rows.layer]
            values = objective_unit * rows.constraint.dual_value / rows.unit
            np.put(multiplier, np.flatnonzero(rows.neurons), values)
        return Hints.of(relaxation, m)


class FullLP:
    """The LP of one relaxation, built once for any number of objectives. See `solve_lp`.

    A box row joins the problem once an optimum breaks it, which implied boxes never do. With all
    of them in place, presolve cannot remove the stable neurons and a CNN takes minutes. The boxes
    that planes rest on are there from the start.
    """

    def __init__(
        self, relaxation: Relaxation, interior_point: bool = False, time_limit: float = math.inf
    ) -> None:
        network = relaxation.network
        self.relaxation = relaxation
        self._interior_point, self._time_limit = interior_point, checked_seconds(time_limit)
        self._primal = Primal(relaxation)
        self._c = cp.Parameter(network.sizes[network.output])
        objective = cp.Minimize(self._c @ self._primal.z[network.output])
        self._pending = {name: relaxation.boxed(name) for name in relaxation.boxes}
        for name in relaxation.boxes:
            if name in network.planar_sources:
                self._primal.add_box(name, self._pending.pop(name))
        self._problem = cp.Problem(objective, self._primal.constraints)

    def minimise(self, c: ArrayLike) -> Solution:
        """min c·output, for c of shape (outputs,)."""
        relaxation = self.relaxation
        objective = relaxation.objective(c)
        unit = relaxation.objective_unit(objective)
        self._c.value = objective / unit
        activations = self._run()
        while self._add_broken_boxes(activations):
            activations = self._run()
        output = relaxation.network.output
        return sound_solution(relaxation, objective, output, activations, self._primal.hints(unit))

    def _run(self) -> dict[str, Array]:
        run(self._problem, self.relaxation.is_conic, self._interior_point, self._time_limit)
        return self._primal.activations()

    def _add_broken_boxes(self, activations: dict[str, Array]) -> bool:
        before = len(self._primal.constraints)
        for name, pending in self._pending.items():
            broken = pending & self.relaxation.broken(name, activations[name])
            self._primal.add_box(name, broken)
            pending[broken] = False
        if len(self._primal.constraints) == before:
            return False
        self._problem = cp.Problem(self._problem.objective, self._primal.constraints)
        return True


def solve_lp(
    relaxation: Relaxation, c: ArrayLike, interior_point: bool = False, time_limit: float = math.inf
) -> Solution:
    """min c·output over the relaxation. For several objectives, `ReducedLP` is far quicker.

    HiGHS solves it by simplex, or by its `interior_point` method, whose multipliers need not be
    a vertex. With an ℓ2 ball Clarabel does. `time_limit` is in seconds per solver run.
    """
    return FullLP(relaxation, interior_point, time_limit).minimise(c)
