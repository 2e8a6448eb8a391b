"""Running a cvxpy problem, so that anything short of an accurate optimum raises."""

import math
import warnings
from typing import Any

import cvxpy as cp
import numpy as np

from exact.lp.warm import HIGHS_OPTIONS
from exact.problem.arrays import Array
from exact.problem.errors import SolverError, check_size, empty_lp
from exact.problem.relaxation import Relaxation

_NO_OPTIMUM = ("infeasible", "unbounded", "infeasible_or_unbounded")


def check_full_size(relaxation: Relaxation) -> None:
    """Refuse a relaxation whose LP, with one variable per neuron, would be too large."""
    network = relaxation.network
    variables = sum(network.sizes.values())
    weights = sum(w.nnz for layer in network.affines.values() for w in layer.terms.values())
    planes = sum(hull.slopes.size + hull.offsets.size for hull in relaxation.hulls.values())
    check_size(variables, weights + planes + 3 * variables)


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
