"""The dual LP and the KKT system, each as a cvxpy problem of its own."""

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from exact.lp.full import Primal, checked_rows, run, scaled_variable, value_of
from exact.lp.solution import Hints, Solution, sound_solution
from exact.problem.arrays import Array
from exact.problem.errors import SolverError
from exact.problem.regions import Ball, Substitutions, base_of
from exact.problem.relaxation import Relaxation

# The duality gap that counts as zero, as a share of the objective's unit.
_ZERO_GAP = 1e-7


class Dual:
    """The multipliers y of the rows Az + b as variables. c is divided by `unit` throughout.

    The `objective` is b·y, less ε‖w‖_* for each ball, and `stationarity` says that c + Aᵀy = 0.
    """

    def __init__(self, relaxation: Relaxation, c: Array) -> None:
        relaxation.network.require_relu_only("the dual LP")
        self.relaxation, self.c, self.unit = relaxation, c, relaxation.objective_unit(c)
        rows = self.rows = checked_rows(relaxation)
        boxes = {name: relaxation.boxed(name) for name in relaxation.boxes}
        self.present = rows.present | rows.of_boxes(boxes)
        free = scaled_variable((self.present & ~rows.inequality) / rows.unit)
        self._y = free + scaled_variable((self.present & rows.inequality) / rows.unit, nonneg=True)
        self.objective = rows.constant @ self._y
        for name, region in relaxation.regions.items():
            base, w = base_of(region), free[rows.places["ball", name]]
            if isinstance(base, Ball):
                self.objective -= cp.norm(base.eps * w, base.dual_p)
            elif isinstance(base, Substitutions):
                gains = cp.reshape(base.moves.T @ w, base.options.shape[:2], order="C")
                self.objective -= cp.sum_largest(cp.max(gains, axis=1), base.budget)
        cost = np.zeros(rows.matrix.shape[1])
        cost[rows.columns[relaxation.network.output]] = c / self.unit
        self._units = np.concatenate(list(relaxation.units.values()))
        self.stationarity = cp.multiply(self._units, cost + rows.matrix.T @ self._y) == 0

    def activations(self) -> dict[str, Array]:
        """The primal point, which is the multiplier of the stationarity rows."""
        return self.rows.by_layer(-self._units * self.stationarity.dual_value)

    def solution(self, activations: dict[str, Array]) -> Solution:
        relaxation = self.relaxation
        hints = Hints.of(relaxation, self.rows.multipliers(self.unit * value_of(self._y)))
        return sound_solution(relaxation, self.c, relaxation.network.output, activations, hints)


def solve_dual(relaxation: Relaxation, c: ArrayLike) -> Solution:
    """Maximise the dual objective over the multipliers, subject to signs and stationarity."""
    dual = Dual(relaxation, relaxation.objective(c))
    run(cp.Problem(cp.Maximize(dual.objective), [dual.stationarity]), relaxation.is_conic)
    return dual.solution(dual.activations())


def solve_kkt(relaxation: Relaxation, c: ArrayLike) -> Solution:
    """Find activations and multipliers that are feasible, stationary and have no duality gap.

    Given the rest, the gap is Σ multiplier × slack, so a zero gap is complementarity. It is
    minimised and then checked: as a constraint it would leave the solver no interior.
    """
    dual = Dual(relaxation, relaxation.objective(c))
    primal = Primal(relaxation, dual.rows)
    primal.add(dual.present)
    gap = dual.c / dual.unit @ primal.output - dual.objective
    problem = cp.Problem(cp.Minimize(gap), [*primal.constraints, dual.stationarity])
    run(problem, relaxation.is_conic)
    if not abs(problem.value) <= _ZERO_GAP:
        raise SolverError(f"the KKT system was left with a relative gap of {problem.value:.1e}")
    return dual.solution(primal.activations())
