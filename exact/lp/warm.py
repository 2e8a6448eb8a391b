"""A HiGHS model (Huangfu & Hall 2018) that grows by rows and keeps its basis between runs."""

from collections.abc import Mapping

import highspy
import numpy as np
import scipy.sparse as sp

from exact.problem.arrays import Array
from exact.problem.errors import SolverError, empty_lp

Status = highspy.HighsModelStatus

HIGHS_OPTIONS = {
    # The tightest values that HiGHS accepts. Every model is scaled, so they are relative.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
}
# Presolve would discard the basis, and the model is scaled already.
_WARM_OPTIONS = {"output_flag": False, "presolve": "off", "simplex_scale_strategy": 0}
# Every column is bounded, which lets dual simplex flip many at once: several times faster here.
_DUAL_SIMPLEX, _PRIMAL_SIMPLEX = 1, 4


class WarmModel:
    """An LP over columns in [lower, upper], at first without rows."""

    def __init__(
        self, lower: Array, upper: Array, options: Mapping[str, float] | None = None
    ) -> None:
        self.highs = highspy.Highs()
        for option, value in {**_WARM_OPTIONS, **HIGHS_OPTIONS, **(options or {})}.items():
            self.highs.setOptionValue(option, value)
        _require_accepted(self.highs.addVars(lower.size, lower, upper))

    def add_rows(self, rows: sp.csr_array, lower: Array, upper: Array) -> None:
        """lower ≤ rows @ columns ≤ upper."""
        entries = rows.nnz, rows.indptr[:-1], rows.indices, rows.data
        _require_accepted(self.highs.addRows(rows.shape[0], lower, upper, *entries))

    def set_objective(self, cost: Array) -> None:
        self.highs.changeColsCost(cost.size, np.arange(cost.size, dtype=np.int32), cost)

    def allow(self, seconds: float) -> None:
        """Set a time limit from now. HiGHS's own limit counts a model's earlier runs too."""
        self.highs.setOptionValue("time_limit", self.highs.getRunTime() + seconds)

    def run(self, strategy: int = _DUAL_SIMPLEX) -> Status:
        self.highs.setOptionValue("simplex_strategy", strategy)
        try:
            self.highs.run()
        except Exception as error:
            raise SolverError(f"HiGHS failed: {error}") from error
        return self.highs.getModelStatus()

    def solve(self) -> Array:
        """The columns at the optimum. Anything short of one raises SolverError."""
        # The first attempt starts from the last basis, and the others from scratch.
        for strategy in (_DUAL_SIMPLEX, _DUAL_SIMPLEX, _PRIMAL_SIMPLEX):
            status = self.run(strategy)
            if status == Status.kOptimal:
                return np.array(self.highs.getSolution().col_value)
            self.highs.clearSolver()
        if status == Status.kInfeasible:
            raise empty_lp()
        raise SolverError(f"HiGHS stopped with status {self.highs.modelStatusToString(status)}")

    def duals(self) -> Array:
        """One for each row: positive where its lower end binds, and negative for its upper."""
        return np.array(self.highs.getSolution().row_dual)


def _require_accepted(status: highspy.HighsStatus) -> None:
    if status == highspy.HighsStatus.kError:
        raise SolverError("HiGHS refused the LP: a box or a weight is too large")
