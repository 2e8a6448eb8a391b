"""A highspy model that grows by rows and keeps its basis from one objective to the next."""

import highspy
import numpy as np
import scipy.sparse as sp

from exact.lp.highs import DUAL_SIMPLEX, PRIMAL_SIMPLEX, allow, run_highs, warm_highs
from exact.problem.arrays import Array, Indices
from exact.problem.errors import SolverError, check_size, empty_lp


class WarmModel:
    """It will have `width` columns. Anything short of an optimum raises SolverError."""

    def __init__(self, width: int) -> None:
        check_size(width, 0)
        self.width, self._highs = width, warm_highs()

    def add_columns(self, count: int, lower: float) -> Indices:
        """Columns in [lower, 1]. Returns their indices."""
        first, ones = self._highs.getNumCol(), np.ones(count)
        self._highs.addVars(count, lower * ones, ones)
        return np.arange(first, first + count)

    def add_rows(self, rows: sp.csr_array, lower: Array | float, upper: Array | float) -> slice:
        """lower ≤ rows @ columns ≤ upper. Returns where their duals are."""
        check_size(self.width, self._highs.getNumNz() + rows.nnz)
        first, count = self._highs.getNumRow(), rows.shape[0]
        lower, upper = np.full(count, lower, dtype=float), np.full(count, upper, dtype=float)
        status = self._highs.addRows(
            count, lower, upper, rows.nnz, rows.indptr[:-1], rows.indices, rows.data
        )
        if status == highspy.HighsStatus.kError:
            raise SolverError("HiGHS refused the LP's rows: a box or a weight is too large")
        return slice(first, first + count)

    def set_objective(self, cost: Array, seconds: float) -> None:
        self._highs.changeColsCost(self.width, np.arange(self.width, dtype=np.int32), cost)
        allow(self._highs, seconds)

    def solve(self) -> Array:
        """The columns at the optimum."""
        statuses = highspy.HighsModelStatus
        # The first attempt starts from the last basis, and the others from scratch.
        for strategy in (DUAL_SIMPLEX, DUAL_SIMPLEX, PRIMAL_SIMPLEX):
            self._highs.setOptionValue("simplex_strategy", strategy)
            status = run_highs(self._highs)
            if status == statuses.kOptimal:
                return np.array(self._highs.getSolution().col_value)
            self._highs.clearSolver()
        if status == statuses.kInfeasible:
            raise empty_lp()
        raise SolverError(f"HiGHS stopped with status {self._highs.modelStatusToString(status)}")

    def duals(self) -> Array:
        """One for each row: positive where its lower end binds, and negative for its upper."""
        return np.array(self._highs.getSolution().row_dual)
