"""Checks 3 to 5, for one example: KKT, weak duality and tightness.

The backward pass is a feasible point of the LP's dual (Wong and Kolter, 2018), so it never exceeds
the LP. At the best parameters the two are equal (Salman et al., 2019).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.free_lines import SharedLP, shared_lps
from crosscheck.bridge.network import from_vectors, to_numpy
from crosscheck.bridge.nonlinear import from_alpha, node_of
from crosscheck.bridge.passes import Pass
from crosscheck.checks.ledger import Ledger
from crosscheck.common.report import CONDITIONS, Array, Finding
from exact.audit.box_claim import ROUNDING
from exact.lp.recovery import Parameters
from exact.lp.reduced import minimiser
from exact.lp.residuals import Residuals
from fastdual.dual import Alpha

Recovery = Literal["A", "B", "paper"]

# Residuals gather the solver's error from many rows, so they get more room than values do.
RESIDUAL_ROOM = 10
MISSES = {
    "A": "",
    "B": "; Rule B can miss if the boxes are not implied, Rule A cannot",
    "paper": "; the paper's ratio can miss at a triangle's corner, Rule A cannot",
}


@dataclass(frozen=True)
class Solved:
    """An LP, and its solution for each of its objectives."""

    lp: SharedLP
    solutions: list[exact.Solution]


def dual_parameters(case: Case, recovered: list[Parameters]) -> dict[str, dict[str, Tensor]]:
    """`bound`'s alpha, beta and gamma for a case with one example, from those of each objective."""
    layers, shapes = case.problem.layers, case.parameter_shapes
    rows = {
        "alpha": [from_alpha(layers, one) for one in recovered],
        "beta": [one.beta for one in recovered],
        "gamma": [one.gamma for one in recovered],
    }
    return {
        key: {name: t[None] for name, t in from_vectors(shapes[key], own, case.like).items()}
        for key, own in rows.items()
    }


def proves_too_much(bound: float, relaxation: exact.Relaxation, solution: exact.Solution) -> bool:
    """Whether a lower bound is positive though the real objective at the LP's minimiser is not.

    The tolerance of a comparison with the LP must not cover that. A tie may round either way.
    """
    rounding = ROUNDING * relaxation.objective_unit(solution.c)
    if not (bound > rounding and solution.value <= 0):
        return False
    network = relaxation.network
    return bool(solution.c @ network.forward(solution.input)[network.output] <= 0)


class DualityCheck:
    def __init__(
        self,
        case: Case,
        boxes: Mapping[str, fastdual.Interval],
        relaxation: exact.Relaxation,
        ledger: Ledger,
    ) -> None:
        self.case, self.boxes, self.relaxation, self.ledger = case, boxes, relaxation, ledger

    def run(
        self, policies: Mapping[str, Alpha | fastdual.Optimizer], recovery: Recovery
    ) -> list[Solved]:
        """Returns the LPs with their solutions, or none if the solver failed."""
        passes = {name: self._pass(self.case, alpha=policy) for name, policy in policies.items()}
        solved = []
        for lp in shared_lps(self.case, passes.values(), example=0):
            try:
                solved.append(self._check(lp, passes, recovery))
            except exact.SolverError as error:
                layer = getattr(error, "layer", self.case.graph.output)
                self.ledger.fail(Finding("kkt", layer, math.inf, self.case.first, str(error)))
                return []
        return solved

    def _pass(self, case: Case, **parameters: object) -> Pass:
        return Pass.of(case, case.bound(intermediate=self.boxes, upper=False, **parameters))

    def _check(self, lp: SharedLP, passes: Mapping[str, Pass], recovery: Recovery) -> Solved:
        relaxation = self.relaxation.with_lines(lp.slopes)
        for layer, violation in lp.violations(relaxation).items():
            message = f"with the policies' free lines, {violation.message}"
            self.ledger.fail(Finding("boxes", layer, violation.excess, self.case.first, message))
        solutions = _solve(relaxation, to_numpy(self.case.c[0, lp.objectives]))
        recovered = [exact.recover(relaxation, one, recovery) for one in solutions]
        listing = lp.listed_in(self.case)
        at_lp = self._pass(listing, **dual_parameters(listing, recovered))

        for row, (objective, solution) in enumerate(zip(lp.objectives, solutions, strict=True)):
            self._check_solution(relaxation, solution, objective)
            for name, one in passes.items():
                _, residuals = self._check_pass(
                    name, one, objective, relaxation, solution, objective
                )
                self._store_residuals(name, objective, residuals)
            layer, _ = self._check_pass("lp", at_lp, row, relaxation, solution, objective)
            value, optimum = at_lp.lower[0, row], solution.value
            message = (
                f"the dual at the LP's multipliers is {value:.9g} "
                f"and the LP {optimum:.9g}{MISSES[recovery]}"
            )
            gap = abs(value - optimum) / (1 + abs(optimum))
            self._judge("tightness", layer, gap, objective, message)
        return Solved(lp, solutions)

    def _check_solution(
        self, relaxation: exact.Relaxation, solution: exact.Solution, objective: int
    ) -> None:
        network, c, where = self.case.network, solution.c, (self.case.first, objective)
        self.ledger.lp[where] = solution.value
        self.ledger.replayed[where] = c @ network.forward(solution.input)[network.output]
        residuals = exact.kkt_residuals(relaxation, c, solution.activations, solution.multipliers)
        self._store_residuals("lp", objective, residuals)
        for condition in CONDITIONS:
            residual = getattr(residuals, condition)
            message = f"the LP's solution breaks the {condition} condition"
            self._judge("kkt", residual.layer, residual.size, objective, message, RESIDUAL_ROOM)

    def _check_pass(
        self,
        name: str,
        dual: Pass,
        row: int,
        relaxation: exact.Relaxation,
        solution: exact.Solution,
        objective: int,
    ) -> tuple[str, Residuals]:
        """Whatever α is, a row of a pass must follow the LP's rows and stay below the LP.

        Returns the layer that is most to blame for a difference, and the row's KKT residuals.
        """
        reading, value = dual.read(relaxation, 0, row), dual.lower[0, row]
        residuals = exact.kkt_residuals(
            relaxation, solution.c, solution.activations, reading.multipliers
        )
        scale = 1 + sum(map(abs, reading.terms.values()))
        errors = [
            (abs(h[0, row].item() + reading.terms[layer]) / scale, layer)
            for layer, h in dual.h.items()
        ]
        errors.append((residuals.dual.size, residuals.dual.layer))
        errors.append((residuals.stationarity.size, self._consumers(residuals.stationarity.layer)))
        error, layer = max(errors, key=lambda pair: np.nan_to_num(pair[0], nan=math.inf))
        if error <= self.case.tolerance:
            # Every layer did as the LP would, so any gap comes from the choice of α.
            layer = residuals.complementarity.layer

        self.ledger.dual[name][self.case.first, objective] = value
        message = f"the backward pass ({name}) does not follow the LP's rows"
        self._judge("kkt", layer, error, objective, message, RESIDUAL_ROOM)
        excess = (value - solution.value) / (1 + abs(solution.value))
        message = f"the dual ({name}) is {value:.9g}, above the LP's {solution.value:.9g}"
        self._judge("weak duality", layer, excess, objective, message)
        if excess <= self.case.tolerance and proves_too_much(value, relaxation, solution):
            message = f"the dual ({name}) is {value:.9g}, but a real input gives ≤ 0"
            self._judge("weak duality", layer, value, objective, message, 0)
        return layer, residuals

    def _consumers(self, name: str) -> str:
        """A wrong dual at a layer was handed to it by one of these."""
        name, nodes = node_of(name), self.case.graph.nodes.values()
        return " or ".join(node.name for node in nodes if name in node.inputs) or name

    def _store_residuals(self, name: str, objective: int, residuals: Residuals) -> None:
        for condition, sizes in self.ledger.kkt[name].items():
            sizes[self.case.first, objective] = getattr(residuals, condition).size

    def _judge(
        self, check: str, layer: str, size: float, objective: int, message: str, room: float = 1
    ) -> None:
        finding = Finding(check, node_of(layer), size, self.case.first, message, objective)
        self.ledger.judge(finding, room * self.case.tolerance)


def _solve(relaxation: exact.Relaxation, objectives: Array) -> list[exact.Solution]:
    """Any model will do: the KKT residuals test its answer against every row of the full LP."""
    try:
        return list(map(minimiser(relaxation), objectives))
    except exact.TooLarge:
        # Substituting the stable neurons away fills the rows in, so the full LP may be smaller.
        return [exact.solve_lp(relaxation, c) for c in objectives]
