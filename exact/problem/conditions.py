"""Maximising over a region with linear conditions, which takes a solver.

The answers are hints. Any multipliers λ ≥ 0 give a valid bound, and points are pulled inside.
"""

import warnings
from functools import lru_cache
from typing import Any

import cvxpy as cp
import numpy as np

from exact.problem.arrays import Array, positive
from exact.problem.errors import SolverError
from exact.problem.regions import Ball, Constrained

_HIGHS: dict[str, Any] = {
    "solver": cp.HIGHS,
    "highs_options": {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
}
_CLARABEL = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}
_EMPTY_BELOW = -1e-9  # the depth, as a share of the numbers in the conditions


def optimum(region: Constrained, directions: Array) -> tuple[Array, Array]:
    """For each row of directions, the maximiser and the multipliers of the conditions."""
    deepest(region)
    radius, t = _radius(region), cp.Variable(directions.shape)
    unit = positive(np.abs(directions * radius).max(1, keepdims=True))
    excess, scale = _excess(region, t)
    conditions = excess <= 0
    _solve(region, cp.sum(cp.multiply(directions * radius / unit, t)), t, conditions)
    return region.centre + radius * t.value, np.maximum(conditions.dual_value, 0) * unit / scale


@lru_cache(maxsize=8)
def deepest(region: Constrained) -> Array:
    """The point with the most slack. Raises ValueError if the region is empty."""
    t, depth = cp.Variable((1, region.lower.size)), cp.Variable()
    _solve(region, depth, t, _excess(region, t)[0] + depth <= 0)
    point = np.clip(region.centre + _radius(region) * t.value[0], region.lower, region.upper)
    if ((region.b - region.A @ point) / region.units).min() < _EMPTY_BELOW:
        raise ValueError("no point of the region has A @ z ≤ b")
    return point


def _radius(region: Constrained) -> Array:
    return np.maximum(region.upper - region.centre, region.centre - region.lower)


def _excess(region: Constrained, t: cp.Variable) -> tuple[cp.Expression, Array]:
    """(A @ z − b)/scale at z = centre + radius·t, and that scale."""
    matrix, room = region.A * _radius(region), region.b - region.A @ region.centre
    scale = np.maximum(np.abs(matrix).max(1), 1e-3 * region.units)
    return t @ (matrix.T / scale) - np.tile(room / scale, (t.shape[0], 1)), scale


def _solve(
    region: Constrained, objective: cp.Expression, t: cp.Variable, conditions: cp.Constraint
) -> None:
    base, radius = region.region, np.tile(_radius(region), (t.shape[0], 1))
    ends = ((end - base.centre) / positive(radius) for end in (base.lower, base.upper))
    constraints = [conditions, t >= next(ends), t <= next(ends)]
    options = _HIGHS
    if isinstance(base, Ball):
        constraints.append(cp.norm(cp.multiply(radius / base.eps, t), base.p, axis=1) <= 1)
        options = _CLARABEL if base.p == 2 else _HIGHS
    problem = cp.Problem(cp.Maximize(objective), constraints)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # an inaccurate hint is still valid
            problem.solve(**options)
    except cp.SolverError as error:
        raise SolverError(f"{options['solver']} failed on the region: {error}") from error
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise SolverError(f"{options['solver']} stopped on the region: {problem.status}")
