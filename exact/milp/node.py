"""The LP of one node of the branch and bound: the reduced LP, with some columns fixed at 0.

Each input of the region gives the columns real values, at which every row holds but for the
rounding of its substitution. The solver only supplies multipliers y. The bound is re-derived from
them and the model's own rows (Neumaier & Shcherbina 2004):

    min c·x  ≥  Σ min(y·row_lower, y·row_upper) + Σ min(r·x_lower, r·x_upper),   r = c − Aᵀy

Each row then costs |y| times its own error and a bound on the rounding of this sum.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from exact.lp.model import ReducedModel
from exact.lp.proved import Prover
from exact.lp.substitution import unit_rows
from exact.lp.warm import Status, WarmModel
from exact.problem.arrays import Array, Mask
from exact.problem.errors import SolverError
from exact.problem.rounding import error_bound, sum_down

_OPTIONS = {
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    # A node takes a few pivots, and undoing a perturbation would cost as much again.
    "dual_simplex_cost_perturbation_multiplier": 0.0,
}
_ANSWERS = (Status.kOptimal, Status.kObjectiveBound, Status.kInfeasible, Status.kTimeLimit)


@dataclass(frozen=True, eq=False)
class Answer:
    """`bound` is infinite for a node that is proved empty. `columns` is the LP's minimiser."""

    bound: float
    columns: Array | None = None
    multipliers: Array | None = None


def value_range(matrix: sp.csr_array, constant: Array, error: Array) -> tuple[Array, Array]:
    """Bounds over the reals on matrix @ columns + constant ± error, for columns in [−1, 1]."""
    radius = abs(matrix).sum(1) + error
    radius += error_bound(radius + np.abs(constant), matrix.shape[1] + 2)
    return constant - radius, constant + radius


class NodeLP:
    """Minimises the spare column 0, which is at least every row of rows @ output + offsets.

    `binaries` is (3, unstable neurons): the columns a and b of each, and its row a + b ≤ 1.
    """

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, model: ReducedModel, prover: Prover, rows: Array, offsets: Array) -> None:
        columns, blocks = model.columns, model.blocks
        by_relu = [[*columns.corners[name], block.rows] for name, block in model.triangles.items()]
        self.binaries = np.hstack([np.zeros((3, 0)), *by_relu]).astype(np.int32)
        matrix, constant, error = self._scaled_objective(model, prover, rows, offsets)
        least, most = value_range(matrix, constant, error)
        self._lower, self._upper = columns.lower.copy(), np.ones(columns.width)
        self._lower[0], self._upper[0] = least.max(), most.max()
        self._cost = np.eye(1, columns.width)[0]
        matrix = matrix - unit_rows(np.zeros(len(rows), dtype=int), columns.width)
        matrix = sp.vstack([*(block.matrix for block in blocks), matrix], format="csr")
        self._transpose = matrix.T
        self._row_lower = np.concatenate([*(b.lower for b in blocks), np.full(len(rows), -np.inf)])
        self._row_upper = np.concatenate([*(b.upper for b in blocks), -constant])

        errors = np.append(np.zeros(model.height), error)
        for name, neurons, block in model.ties:
            source = model.relaxation.triangles[name].source
            errors[block.rows] = prover.substitution_error(source)[neurons] * block.factor
        extent = np.maximum(np.abs(self._lower), np.abs(self._upper))
        sizes = abs(matrix) @ extent + np.abs(self._row_upper) + errors
        # These count the sums in `_bound`, and the scaling of the rows.
        roundings = sum(matrix.shape) + 6
        self._row_error = errors + error_bound(sizes, roundings)
        self._cost_error = error_bound(extent[0], roundings)
        if not np.isfinite([*self._row_error, self._cost_error]).all():
            raise SolverError("the MILP's rows overflow float64: rescale the weights")

        self._solver = WarmModel(self._lower, self._upper, _OPTIONS)
        self._solver.set_objective(self._cost)
        self._solver.add_rows(matrix, self._row_lower, self._row_upper)

    def _scaled_objective(
        self, model: ReducedModel, prover: Prover, rows: Array, offsets: Array
    ) -> tuple[sp.csr_array, Array, Array]:
        """Sets `unit` and `_shift`. Returns objective/unit − shift as (matrix, constant, error)."""
        output = model.relaxation.network.output
        matrix, constant = model.columns.express(output, rows)
        constant = constant + offsets
        error = prover.substitution_error(output, rows) + error_bound(np.abs(constant), 1)
        largest = max(np.abs(matrix.data).max(initial=0), error.max())
        # A power of two, so that dividing by it is exact.
        self.unit = math.ldexp(0.5, math.frexp(largest)[1])
        self._shift = float(constant.max() / self.unit)
        constant, error = constant / self.unit - self._shift, error / self.unit
        return matrix / self.unit, constant, error + error_bound(np.abs(constant) + error, 1)

    def solve(self, allowed: Mask, cutoff: float, seconds: float) -> Answer:
        """`allowed` is (2, binaries): whether a and b may be positive. May stop past `cutoff`."""
        highs = self._solver.highs
        switched, upper = self.binaries[:2].ravel(), allowed.ravel().astype(float)
        self._upper[switched] = upper
        highs.changeColsBounds(upper.size, switched, np.zeros(upper.size), upper)
        self._solver.allow(seconds)
        answer = Answer(-math.inf)
        # The second attempt starts from scratch, and runs to its end.
        for limit in (cutoff / self.unit - self._shift + 1e-6, math.inf):
            highs.setOptionValue("objective_bound", limit)
            status = self._solver.run()
            if status in _ANSWERS:
                answer = self._answer(status)
            if answer.bound > cutoff or status in (Status.kOptimal, Status.kTimeLimit):
                break
            highs.clearSolver()
        return answer

    def _answer(self, status: Status) -> Answer:
        if status == Status.kInfeasible:
            # By Farkas' lemma, a positive bound on the objective 0 proves that the node is empty.
            _, has_ray, ray = self._solver.highs.getDualRay()
            empty = has_ray and self._bound(0 * self._cost, np.array(ray)) > 0
            return Answer(math.inf if empty else -math.inf)
        solution = self._solver.highs.getSolution()
        y = np.array(solution.row_dual)
        scaled = float(sum_down(self._bound(self._cost, y), self._shift))
        # The product can still underflow or overflow.
        bound = math.nextafter(scaled * self.unit, -math.inf)
        if status != Status.kOptimal:
            return Answer(bound)
        return Answer(bound, np.array(solution.col_value), y * self.unit)

    def _bound(self, cost: Array, y: Array) -> float:
        """Every row is an equality or has no lower end, so y meets only the upper ends."""
        y = np.where(np.isfinite(self._row_lower), y, np.minimum(y, 0))
        r = cost - self._transpose @ y
        value = y @ self._row_upper + np.minimum(r * self._lower, r * self._upper).sum()
        value -= np.abs(y) @ self._row_error + self._cost_error
        return float(value) if math.isfinite(value) else -math.inf
