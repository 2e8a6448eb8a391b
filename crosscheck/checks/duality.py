"""Checks 3 to 5, for one example: KKT, weak duality and tightness."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import from_vectors, to_numpy
from crosscheck.bridge.nonlinear import TERMS, from_alpha, node_of, to_alpha, with_terms
from crosscheck.checks.ledger import Ledger
from crosscheck.common.report import CONDITIONS, Array, Finding
from exact.audit.box_claim import ROUNDING
from exact.lp.multipliers import dual_terms
from exact.lp.recovery import Parameters
from exact.lp.reduced import minimiser
from exact.lp.residuals import Residuals
from fastdual.dual import Alpha
from fastdual.graph import Shape

Recovery = Literal["A", "B", "paper"]

# Residuals gather the solver's error from many rows, so they get more room than values do.
RESIDUAL_ROOM = 10
MISSES = {
    "A": "",
    "B": "; Rule B can miss if the boxes are not implied, Rule A cannot",
    "paper": "; the paper's ratio can miss at a triangle's corner, Rule A cannot",
}


@dataclass(frozen=True)
class _Reading:
    """One row of a backward pass, read as multipliers of the LP."""

    value: float  # J
    residuals: Residuals
    layer: str  # the layer that departs most from the LP's rows
    error: float


def _shapes(case: Case) -> dict[str, dict[str, Shape]]:
    """Those of each parameter of the dual, by layer, for one example and one objective."""
    nodes = {name: node.shape for name, node in case.graph.nodes.items()}
    sums = {name: (*shape[:-1], 1) for name, shape in nodes.items()}
    return {"alpha": case.alpha_shapes, "beta": nodes, "gamma": sums}


def dual_parameters(case: Case, recovered: list[Parameters]) -> dict[str, dict[str, Tensor]]:
    """`bound`'s alpha, beta and gamma for a case with one example, from those of each objective."""
    layers, shapes = case.problem.layers, _shapes(case)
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
        self.objectives, self.shapes = to_numpy(case.c[0]), _shapes(case)

    def run(
        self, policies: Mapping[str, Alpha | fastdual.Optimizer], recovery: Recovery
    ) -> list[exact.Solution]:
        """Returns the LP's solution for each objective, or none if the solver failed."""
        try:
            solutions = self._solve()
            recovered = [exact.recover(self.relaxation, s, recovery) for s in solutions]
        except exact.SolverError as error:
            output = self.case.graph.output
            self.ledger.fail(Finding("kkt", output, math.inf, self.case.first, str(error)))
            return []
        for objective, solution in enumerate(solutions):
            self._check_solution(objective, solution)
        for name, policy in policies.items():
            for objective, reading in enumerate(self._read(name, solutions, alpha=policy)):
                self._store_residuals(name, objective, reading.residuals)
        parameters = dual_parameters(self.case, recovered)
        for objective, reading in enumerate(self._read("lp", solutions, **parameters)):
            optimum = solutions[objective].value
            message = (
                f"the dual at the LP's multipliers is {reading.value:.9g} "
                f"and the LP {optimum:.9g}{MISSES[recovery]}"
            )
            gap = abs(reading.value - optimum) / (1 + abs(optimum))
            self._judge("tightness", reading.layer, gap, objective, message)
        return solutions

    def _solve(self) -> list[exact.Solution]:
        """Any model will do: the KKT residuals test its answer against every row of the full LP."""
        try:
            return list(map(minimiser(self.relaxation), self.objectives))
        except exact.TooLarge:
            # Substituting the stable neurons away fills the rows in, so the full LP may be smaller.
            return [exact.solve_lp(self.relaxation, c) for c in self.objectives]

    def _check_solution(self, objective: int, solution: exact.Solution) -> None:
        network, c, where = self.case.network, solution.c, (self.case.first, objective)
        self.ledger.lp[where] = solution.value
        self.ledger.replayed[where] = c @ network.forward(solution.input)[network.output]
        residuals = exact.kkt_residuals(
            self.relaxation, c, solution.activations, solution.multipliers
        )
        self._store_residuals("lp", objective, residuals)
        for condition in CONDITIONS:
            residual = getattr(residuals, condition)
            message = f"the LP's solution breaks the {condition} condition"
            self._judge("kkt", residual.layer, residual.size, objective, message, RESIDUAL_ROOM)

    def _read(
        self, name: str, solutions: list[exact.Solution], **parameters: Any
    ) -> list[_Reading]:
        """Run the dual. Whatever α is, it must stay below the LP and follow the LP's rows."""
        case = self.case
        bounds = case.bound(intermediate=self.boxes, upper=False, **parameters)
        laid_open = fastdual.dual_pass(case.graph, case.regions, case.c, bounds, layers=case.layers)
        readings = []
        for objective, solution in enumerate(solutions):
            reading = self._read_row(objective, solution, bounds, laid_open)
            readings.append(reading)
            self.ledger.dual[name][case.first, objective] = reading.value
            message = f"the backward pass ({name}) does not follow the LP's rows"
            self._judge("kkt", reading.layer, reading.error, objective, message, RESIDUAL_ROOM)
            excess = (reading.value - solution.value) / (1 + abs(solution.value))
            message = (
                f"the dual ({name}) is {reading.value:.9g}, above the LP's {solution.value:.9g}"
            )
            self._judge("weak duality", reading.layer, excess, objective, message)
            if excess <= case.tolerance and proves_too_much(
                reading.value, self.relaxation, solution
            ):
                message = f"the dual ({name}) is {reading.value:.9g}, but a real input gives ≤ 0"
                self._judge("weak duality", reading.layer, reading.value, objective, message, 0)
        return readings

    def _read_row(
        self,
        objective: int,
        solution: exact.Solution,
        bounds: fastdual.Bounds,
        laid_open: fastdual.DualPass,
    ) -> _Reading:
        def row(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> dict[str, Array]:
            rows = {k: to_numpy(t).reshape(-1, math.prod(shapes[k])) for k, t in tensors.items()}
            return {k: r[objective if len(r) > 1 else 0] for k, r in rows.items()}

        relaxation, network = self.relaxation, self.case.network
        multipliers = exact.backward_multipliers(
            relaxation,
            with_terms(network, row(laid_open.v, self.shapes["beta"])),
            to_alpha(network, row(bounds.alpha, self.shapes["alpha"])),
            row(bounds.beta, self.shapes["beta"]),
            row(laid_open.gamma, self.shapes["gamma"]),
        )
        residuals = exact.kkt_residuals(relaxation, solution.c, solution.activations, multipliers)
        terms = dual_terms(relaxation, multipliers)
        scale = 1 + sum(map(abs, terms.values()))
        errors = [
            (
                abs(h[0, objective].item() + terms[layer] + terms.get(layer + TERMS, 0)) / scale,
                layer,
            )
            for layer, h in laid_open.h.items()
        ]
        errors.append((residuals.dual.size, residuals.dual.layer))
        errors.append((residuals.stationarity.size, self._consumers(residuals.stationarity.layer)))
        error, layer = max(errors, key=lambda pair: np.nan_to_num(pair[0], nan=math.inf))
        if error <= self.case.tolerance:
            # Every layer did as the LP would, so any gap comes from the choice of α.
            layer = residuals.complementarity.layer
        return _Reading(bounds.lower[0, objective].item(), residuals, layer, error)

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
