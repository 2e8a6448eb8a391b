"""The full LP in cvxpy, with one variable per neuron, and how such a problem is run.

Each unstable ReLU is relaxed to its triangle (Ehlers 2017). `Multipliers` lists the rows.
"""

import math
import warnings
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from exact.lp.rows import Rows, rows_of
from exact.lp.solution import Hints, Solution, sound_solution
from exact.lp.warm import HIGHS_OPTIONS
from exact.problem.arrays import Array, Indices, Mask, positive
from exact.problem.errors import SolverError, check_size, checked_seconds, empty_lp
from exact.problem.regions import Ball, Substitutions, base_of
from exact.problem.relaxation import Relaxation

_NO_OPTIMUM = ("infeasible", "unbounded", "infeasible_or_unbounded")


def checked_rows(relaxation: Relaxation) -> Rows:
    """Refuse a relaxation whose LP, with one variable per neuron, would be too large."""
    network = relaxation.network
    variables = sum(network.sizes.values())
    weights = sum(w.nnz for layer in network.affines.values() for w in layer.terms.values())
    planes = sum(hull.slopes.size + hull.offsets.size for hull in relaxation.hulls.values())
    check_size(variables, weights + planes + 3 * variables)
    return rows_of(relaxation)


class Primal:
    """The neurons `z` as variables, and as `constraints` the rows that `add` has been given.

    Variables and rows reach the solver divided by their units. Otherwise it would drop a weight
    of 1e-10, and take a box of width 1e-9 for a point.
    """

    def __init__(self, relaxation: Relaxation, rows: Rows) -> None:
        self.rows, self._unit = rows, rows.unit.copy()
        centre = np.zeros(rows.matrix.shape[1])
        scales = relaxation.units | {name: relaxation.row_unit(name) for name in relaxation.hulls}
        for name, region in relaxation.regions.items():
            centre[rows.columns[name]] = region.centre
            scales[name] = np.maximum(region.upper - region.centre, region.centre - region.lower)
            for kind in ("xi_plus", "xi_minus"):
                self._unit[rows.places[kind, name]] = positive(scales[name])
        step = scaled_variable(np.concatenate(list(scales.values())))
        self.z = centre + step
        self.output = self.z[rows.columns[relaxation.network.output]]
        self.constraints: list[cp.Constraint] = []
        for name, region in relaxation.regions.items():
            base, own = base_of(region), step[rows.columns[name]]
            if isinstance(base, Ball):
                self.constraints.append(cp.norm(own / base.eps, base.p) <= 1)
            elif isinstance(base, Substitutions):
                shares = cp.Variable(base.moves.shape[1], nonneg=True)
                missed = cp.multiply(1 / positive(scales[name]), own - base.moves @ shares)
                self.constraints += [missed == 0, base.limits @ shares <= 1]
        self._added: list[tuple[Indices, cp.Constraint]] = []

    def add(self, chosen: Mask) -> None:
        rows = self.rows
        for kind in (rows.equality, rows.inequality):
            own = np.flatnonzero(chosen & kind)
            if own.size:
                left = rows.matrix[own] @ self.z + rows.constant[own]
                scaled = cp.multiply(1 / self._unit[own], left)
                # One side is always 0. Python may swap two expressions, which flips the multiplier.
                self.constraints.append(scaled == 0 if kind is rows.equality else scaled <= 0)
                self._added.append((own, self.constraints[-1]))

    def activations(self) -> dict[str, Array]:
        return self.rows.by_layer(value_of(self.z))

    def duals(self) -> Array:
        """The solver's multiplier of each row."""
        y = np.zeros(self._unit.size)
        for own, constraint in self._added:
            y[own] = constraint.dual_value / self._unit[own]
        return y


class FullLP:
    """The LP of one relaxation, built once for any number of objectives. See `solve_lp`.

    A box row joins the problem once an optimum breaks it, which implied boxes never do. With all
    of them in place, presolve cannot remove the stable neurons and a CNN takes minutes. The boxes
    that planes rest on are there from the start.
    """

    def __init__(
        self, relaxation: Relaxation, interior_point: bool = False, time_limit: float = math.inf
    ) -> None:
        network, rows = relaxation.network, checked_rows(relaxation)
        self.relaxation = relaxation
        self._interior_point, self._time_limit = interior_point, checked_seconds(time_limit)
        self._primal = Primal(relaxation, rows)
        self._c = cp.Parameter(network.sizes[network.output])
        self._chosen = np.zeros_like(rows.present)
        boxes = {name: relaxation.boxed(name) for name in network.planar_sources}
        self._choose(rows.present | rows.of_boxes(boxes))

    def minimise(self, c: ArrayLike) -> Solution:
        """min c·output, for c of shape (outputs,)."""
        relaxation, rows = self.relaxation, self._primal.rows
        objective = relaxation.objective(c)
        unit = relaxation.objective_unit(objective)
        self._c.value = objective / unit
        while True:
            run(self._problem, relaxation.is_conic, self._interior_point, self._time_limit)
            z = self._primal.activations()
            broken = rows.of_boxes({n: relaxation.broken(n, z[n]) for n in relaxation.boxes})
            if self._chosen[broken].all():
                break
            self._choose(broken & ~self._chosen)
        hints = Hints.of(relaxation, rows.multipliers(unit * self._primal.duals()))
        return sound_solution(relaxation, objective, relaxation.network.output, z, hints)

    def _choose(self, new: Mask) -> None:
        self._chosen |= new
        self._primal.add(new)
        objective = cp.Minimize(self._c @ self._primal.output)
        self._problem = cp.Problem(objective, self._primal.constraints)


def solve_lp(
    relaxation: Relaxation, c: ArrayLike, interior_point: bool = False, time_limit: float = math.inf
) -> Solution:
    """min c·output over the relaxation. For several objectives, `ReducedLP` is far quicker.

    HiGHS solves it by simplex, or by its `interior_point` method, whose multipliers need not be
    a vertex. With an ℓ2 ball Clarabel does. `time_limit` is in seconds per solver run.
    """
    return FullLP(relaxation, interior_point, time_limit).minimise(c)


def scaled_variable(unit: Array, nonneg: bool = False) -> cp.Expression:
    """A vector that the solver sees in multiples of `unit`."""
    return cp.multiply(unit, cp.Variable(unit.size, nonneg=nonneg))


def value_of(expression: cp.Expression) -> Array:
    return np.asarray(expression.value, dtype=np.float64).reshape(-1)


def run(
    problem: cp.Problem, conic: bool, interior_point: bool = False, time_limit: float = math.inf
) -> None:
    """Solve by HiGHS, or by Clarabel if `conic`. Raises SolverError unless that finds an optimum.

    A relaxation is bounded, so a primal or dual without an optimum means that it is empty.
    """
    limit = {"time_limit": time_limit} if time_limit < math.inf else {}
    failure = SolverError()
    for options in _clarabel_attempts(limit) if conic else _highs_attempts(limit, interior_point):
        try:
            with warnings.catch_warnings():
                # cvxpy warns of the statuses that raise below.
                warnings.simplefilter("ignore", UserWarning)
                problem.solve(warm_start=False, **options)
        except Exception as error:
            failure = SolverError(f"{options['solver']} failed: {error}")
            failure.__cause__ = error
            continue
        if problem.status == cp.OPTIMAL:
            return
        if problem.status in _NO_OPTIMUM:
            failure = empty_lp()
        else:
            failure = SolverError(f"{options['solver']} stopped with status {problem.status}")
        if problem.status == cp.USER_LIMIT and limit:
            break
    raise failure


def _highs_attempts(limit: dict[str, float], interior_point: bool) -> list[dict[str, Any]]:
    method: dict[str, Any] = {"solver": "simplex"}
    if interior_point:
        method = {"solver": "ipm", "run_crossover": "choose", "ipm_optimality_tolerance": 1e-12}
    # Presolve can call an LP empty that tight boxes have shrunk to a face or a point.
    return [
        {"solver": cp.HIGHS, "highs_options": {**HIGHS_OPTIONS, **method, **limit, "presolve": on}}
        for on in ("on", "off")
    ]


def _clarabel_attempts(limit: dict[str, float]) -> list[dict[str, Any]]:
    # Clarabel sometimes stalls just short of the tightest tolerance.
    return [
        {"solver": cp.CLARABEL, "tol_gap_abs": tol, "tol_gap_rel": tol, "tol_feas": tol, **limit}
        for tol in (1e-11, 1e-10, 1e-9, 1e-8)
    ]
