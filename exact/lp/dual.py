"""The dual LP and the KKT system, each written out as a cvxpy problem of its own."""

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from exact.lp.full import Primal
from exact.lp.solution import Hints, Solution, sound_solution
from exact.lp.solvers import check_full_size, run, scaled_variable, value_of
from exact.problem.arrays import Array, Mask, positive
from exact.problem.errors import SolverError
from exact.problem.network import Affine, Relu
from exact.problem.regions import Ball
from exact.problem.relaxation import Relaxation

# The duality gap that counts as zero, as a share of the objective's unit.
_ZERO_GAP = 1e-7


class Dual:
    """The multipliers as variables, with their `objective` and the `stationarity` rows.

    Each layer's row says that what arrives (−c, what its consumers hand back, and its box
    multipliers) equals what its own multipliers take up. c is divided by `unit` throughout.
    """

    def __init__(self, relaxation: Relaxation, c: Array) -> None:
        network = relaxation.network
        network.require_relu_only("the dual LP")
        check_full_size(relaxation)
        self.relaxation = relaxation
        self.unit = relaxation.objective_unit(c)
        self._terms: list[cp.Expression] = []
        self._handed_back: dict[str, cp.Expression] = {}
        self._beta: dict[str, cp.Expression] = {}
        self._arriving: dict[str, list[cp.Expression]] = {name: [] for name in network.layers}
        self._arriving[network.output].append(-c / self.unit)
        self.stationarity: dict[str, cp.Constraint] = {}
        for name, layer in reversed(list(network.layers.items())):
            if name in relaxation.boxes:
                self._add_box(name)
            if isinstance(layer, Affine):
                taken_up = self._add_affine(name, layer)
            elif isinstance(layer, Relu):
                taken_up = self._add_relu(name)
            else:
                taken_up = self._add_input(name)
            gradient = taken_up - sum(self._arriving[name])
            self.stationarity[name] = cp.multiply(relaxation.units[name], gradient) == 0
        self.objective = sum(self._terms)

    def _add_affine(self, name: str, layer: Affine) -> cp.Expression:
        v = self._free(name)
        for source, matrix in layer.terms.items():
            self._arriving[source].append(matrix.T @ v)
        self._terms.append(-layer.bias @ v)
        return v

    def _add_relu(self, name: str) -> cp.Expression:
        relu = self.relaxation.triangles[name]
        l, u = relu.l, relu.u
        p, q = self._free(name, relu.off), self._free(name, relu.on)
        mu, tau = self._nonneg(name, relu.unstable), self._nonneg(name, relu.unstable)
        lam = self._nonneg(name, relu.unstable / positive(u - l))
        self._handed_back[name] = cp.multiply(u, lam) - tau
        self._arriving[relu.source].append(q + self._handed_back[name])
        self._terms.append((u * l) @ lam)
        return p + q + cp.multiply(u - l, lam) - mu - tau

    def _add_input(self, name: str) -> cp.Expression:
        region = self.relaxation.regions[name]
        xi_plus, xi_minus = self._nonneg(name), self._nonneg(name)
        self._terms.append(region.lower @ xi_minus - region.upper @ xi_plus)
        if not isinstance(region, Ball):
            return xi_plus - xi_minus
        w = self._free(name)
        self._terms.append(-region.centre @ w - cp.norm(region.eps * w, region.dual_p))
        return xi_plus - xi_minus + w

    def _add_box(self, name: str) -> None:
        box, neurons = self.relaxation.boxes[name], self.relaxation.boxed(name)
        lower, upper = self._nonneg(name, neurons), self._nonneg(name, neurons)
        self._beta[name] = lower - upper
        self._arriving[name].append(lower - upper)
        self._terms.append(box.lower @ lower - box.upper @ upper)

    def _free(self, name: str, present: Mask | float = 1.0) -> cp.Expression:
        return scaled_variable(present / self.relaxation.row_unit(name))

    def _nonneg(self, name: str, factor: Mask | Array | float = 1.0) -> cp.Expression:
        return scaled_variable(factor / self.relaxation.row_unit(name), nonneg=True)

    def activations(self) -> dict[str, Array]:
        """The primal point, which is the multiplier of the stationarity rows."""
        units = self.relaxation.units
        return {
            name: -units[name] * np.reshape(self.stationarity[name].dual_value, -1)
            for name in units
        }

    def hints(self) -> Hints:
        return Hints(
            {name: self.unit * value_of(back) for name, back in self._handed_back.items()},
            {name: self.unit * value_of(beta) for name, beta in self._beta.items()},
        )


def solve_dual(relaxation: Relaxation, c: ArrayLike) -> Solution:
    """Maximise the dual objective over the multipliers, subject to signs and stationarity."""
    objective = relaxation.objective(c)
    dual = Dual(relaxation, objective)
    problem = cp.Problem(cp.Maximize(dual.objective), list(dual.stationarity.values()))
    run(problem, relaxation.is_conic)
    output = relaxation.network.output
    return sound_solution(relaxation, objective, output, dual.activations(), dual.hints())


def solve_kkt(relaxation: Relaxation, c: ArrayLike) -> Solution:
    """Find activations and multipliers that are feasible, stationary and have no duality gap.

    Given the rest, the gap is Σ multiplier × slack, so a zero gap is complementarity. It is
    minimised and then checked: as a constraint it would leave the solver no interior.
    """
    objective, output = relaxation.objective(c), relaxation.network.output
    primal, dual = Primal(relaxation), Dual(relaxation, objective)
    for name in relaxation.boxes:
        primal.add_box(name, relaxation.boxed(name))
    gap = objective / dual.unit @ primal.z[output] - dual.objective
    problem = cp.Problem(cp.Minimize(gap), [*primal.constraints, *dual.stationarity.values()])
    run(problem, relaxation.is_conic)
    if not abs(problem.value) <= _ZERO_GAP:
        raise SolverError(f"the KKT system was left with a relative gap of {problem.value:.1e}")
    return sound_solution(relaxation, objective, output, primal.activations(), dual.hints())
