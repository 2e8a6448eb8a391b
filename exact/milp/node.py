"""The LP of one node of the branch and bound, on a warm HiGHS model.

The solver only supplies multipliers y. The bound is re-derived from them and the model's own rows:

    min c·x  ≥  Σ min(y·row_lower, y·row_upper) + Σ min(r·x_lower, r·x_upper),   r = c − Aᵀy

Each row then costs |y| times its own error and a bound on the rounding of this sum.
"""

import math
from dataclasses import dataclass

import highspy
import numpy as np
import scipy.sparse as sp

from exact.lp.highs import DUAL_SIMPLEX, allow, run_highs, warm_highs
from exact.milp.model import Expression, Model
from exact.problem.arrays import Array
from exact.problem.errors import SolverError
from exact.problem.rounding import error_bound, sum_down

_OPTIONS = {
    "simplex_strategy": DUAL_SIMPLEX,
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    # A node takes a few pivots, and undoing a perturbation would cost as much again.
    "dual_simplex_cost_perturbation_multiplier": 0.0,
}
_STATUS = highspy.HighsModelStatus
_ANSWERS = (_STATUS.kOptimal, _STATUS.kObjectiveBound, _STATUS.kInfeasible, _STATUS.kTimeLimit)


@dataclass(frozen=True, eq=False)
class Answer:
    """`bound` is infinite for a node that is proved empty. `columns` is the LP's minimiser."""

    bound: float
    columns: Array | None = None
    multipliers: Array | None = None


class NodeLP:
    """Minimises a last column, which is at least every row of the objective."""

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, model: Model, objective: Expression) -> None:
        width, count = model.width + 1, objective.constant.size
        largest = max(np.abs(objective.matrix.data).max(initial=0), objective.error.max())
        # A power of two, so that 1/unit is exact.
        self.unit = math.ldexp(0.5, math.frexp(largest)[1])
        objective = objective.times(1 / self.unit)
        self._shift = float(objective.constant.max())
        objective = objective.plus(-self._shift)
        least, most = objective.ends()
        self._lower = np.append(model.column_lower, least.max())
        self._upper = np.append(np.ones(model.width), most.max())
        last = Expression.of(sp.csr_array(np.eye(1, width, width - 1)))
        blocks = [*model.rows, (objective - last[np.zeros(count, dtype=int)], -np.inf)]
        self._rows = rows = sp.vstack([row.widened(width) for row, _ in blocks], format="csr")
        self._row_lower = np.concatenate([lower - row.constant for row, lower in blocks])
        self._row_upper = np.concatenate([-row.constant for row, _ in blocks])
        self._cost = last.matrix.toarray()[0]
        extent = np.maximum(np.abs(self._lower), np.abs(self._upper))
        errors = np.concatenate([row.error for row, _ in blocks])
        sizes, roundings = (
            abs(rows) @ extent + np.abs(self._row_upper) + errors,
            sum(rows.shape) + 4,
        )
        self._row_error = errors + error_bound(sizes, roundings)
        self._cost_error = error_bound(extent[-1], roundings)
        if not np.isfinite([*self._row_error, self._cost_error]).all():
            raise SolverError("the MILP's rows overflow float64: rescale the weights")
        self._switched = model.switches[:2].ravel()
        self._highs = highs = warm_highs(_OPTIONS)
        entries = rows.nnz, rows.indptr[:-1], rows.indices, rows.data
        statuses = [
            highs.addVars(width, self._lower, self._upper),
            highs.changeColCost(width - 1, 1.0),
            highs.addRows(rows.shape[0], self._row_lower, self._row_upper, *entries),
        ]
        if highspy.HighsStatus.kError in statuses:
            raise SolverError("HiGHS refused the MILP's rows: a box or a weight is too large")

    def solve(self, allowed: np.ndarray, cutoff: float, seconds: float) -> Answer:
        """`allowed` is (2, binaries): whether a and b may be positive. May stop past `cutoff`."""
        highs, upper = self._highs, allowed.ravel().astype(float)
        self._upper[self._switched] = upper
        highs.changeColsBounds(upper.size, self._switched, np.zeros(upper.size), upper)
        allow(highs, seconds)
        answer = Answer(-math.inf)
        # The second attempt starts from scratch, and runs to its end.
        for limit in (cutoff / self.unit - self._shift + 1e-6, math.inf):
            highs.setOptionValue("objective_bound", limit)
            status = run_highs(highs)
            if status in _ANSWERS:
                answer = self._answer(status)
            if answer.bound > cutoff or status in (_STATUS.kOptimal, _STATUS.kTimeLimit):
                break
            highs.clearSolver()
        return answer

    def _answer(self, status: highspy.HighsModelStatus) -> Answer:
        if status == _STATUS.kInfeasible:
            _, has_ray, ray = self._highs.getDualRay()
            empty = has_ray and self._bound(0 * self._cost, np.array(ray)) > 0
            return Answer(math.inf if empty else -math.inf)
        solution = self._highs.getSolution()
        y = np.array(solution.row_dual)
        scaled = float(sum_down(self._bound(self._cost, y), self._shift))
        # The product can still underflow or overflow.
        bound = math.nextafter(scaled * self.unit, -math.inf)
        if status != _STATUS.kOptimal:
            return Answer(bound)
        return Answer(bound, np.array(solution.col_value), y * self.unit)

    def _bound(self, cost: Array, y: Array) -> float:
        y = np.where(np.isfinite(self._row_lower), y, np.minimum(y, 0))
        r = cost - y @ self._rows
        value = y @ self._row_upper + np.minimum(r * self._lower, r * self._upper).sum()
        value -= np.abs(y) @ self._row_error + self._cost_error
        return float(value) if math.isfinite(value) else -math.inf
