"""One ε of the study: the boxes, every policy over them, and the LP that they are measured by."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import boxes_for, relaxation_of
from crosscheck.bridge.network import to_numpy
from crosscheck.checks.duality import proves_too_much
from crosscheck.common.report import Array
from crosscheck.studies.result import ALPHA_EDGES, Curve, Trial
from crosscheck.studies.shares import count_optimal_alpha, gap_shares
from crosscheck.studies.tally import Tally
from exact.lp.reduced import minimiser
from fastdual.dual import Alpha, Boxes, Policy, slices

# Enough for the dual's times to be those of a batch. Only these examples' passes are in memory.
EXAMPLES_AT_ONCE = 8


@dataclass(frozen=True)
class _Pass:
    """A policy's backward pass on a few examples."""

    bounds: fastdual.Bounds
    v: Mapping[str, Tensor]

    def multipliers(
        self, relaxation: exact.Relaxation, example: int, objective: int
    ) -> exact.Multipliers:
        def pick(name: str, tensor: Tensor) -> Array:
            rows = tensor[example].reshape(-1, relaxation.network.sizes[name])
            return to_numpy(rows[objective if len(rows) > 1 else 0])

        v, alpha, beta = (
            {name: pick(name, tensor) for name, tensor in tensors.items()}
            for tensors in (self.v, self.bounds.alpha, self.bounds.beta)
        )
        return exact.backward_multipliers(relaxation, v, alpha, beta)


class TrialRun:
    def __init__(
        self, case: Case, policies: Mapping[str, Alpha], intermediate: Alpha | Boxes
    ) -> None:
        self.case, self.policies, self.intermediate = case, policies, intermediate
        self.lp = np.full(case.c.shape[:2], np.nan)
        self.lp_proved = self.lp.copy()
        self.tallies = {name: Tally(case.network, *case.c.shape[:2]) for name in policies}
        self.optimal_alpha = {k: np.zeros(len(ALPHA_EDGES) - 1, int) for k in case.network.relus}
        self.lp_seconds = self.box_seconds = 0.0

    def run(self, eps: float | None, advance: Callable[[int], None]) -> Trial:
        for chunk in slices(len(self.case), EXAMPLES_AT_ONCE):
            several, start = self.case[chunk], perf_counter()
            try:
                boxes = boxes_for(self.case, chunk, self.intermediate, outward=True)
            except exact.SolverError:
                advance(len(several))
                continue
            torch.get_device_module(self.case.c.device).synchronize(self.case.c.device)
            self.box_seconds += perf_counter() - start
            passes = {name: self._run_policy(name, chunk, boxes) for name in self.policies}
            for example in range(len(several)):
                self._compare(several, boxes, example, passes)
                advance(1)
            for name, one in passes.items():
                self._add_convergence(name, one.bounds, self.lp[chunk])
        outcomes = {name: tally.outcome(self.lp) for name, tally in self.tallies.items()}
        seconds = self.lp_seconds, self.box_seconds
        return Trial(eps, self.lp, *seconds, outcomes, self.optimal_alpha, self.lp_proved)

    def _run_policy(self, name: str, chunk: slice, boxes: Mapping[str, fastdual.Interval]) -> _Pass:
        several, tally, rule = self.case[chunk], self.tallies[name], self.policies[name]
        if isinstance(rule, Mapping):
            problem = self.case.problem
            rule = Policy.of(rule, problem.layers, problem.like)[chunk].rule
        start = perf_counter()
        try:
            bounds = several.bound(alpha=rule, intermediate=boxes, upper=False, outward=True)
        except ValueError as error:
            raise ValueError(f"the policy {name!r}: {error}") from error
        tally.lower[chunk] = to_numpy(bounds.lower)
        tally.seconds += perf_counter() - start
        arguments = several.graph, several.regions, several.c, bounds
        return _Pass(bounds, fastdual.dual_pass(*arguments).v)

    def _compare(
        self,
        several: Case,
        boxes: Mapping[str, fastdual.Interval],
        example: int,
        passes: Mapping[str, _Pass],
    ) -> None:
        for objective, relaxation, solution in self._solve(several, boxes, example):
            where = several.first + example, objective
            self.lp[where] = solution.value
            self.lp_proved[where] = exact.proved_bound(relaxation, solution.c, solution.multipliers)
            for layer, counts in count_optimal_alpha(relaxation, solution).items():
                self.optimal_alpha[layer] += counts
            # An inaccurate solve lowers `value`, which must not make a sound policy look unsound.
            optimum = max(solution.value, solution.primal_value)
            ceiling = optimum + several.tolerance * (1 + abs(optimum))
            for name, tally in self.tallies.items():
                bound = tally.lower[where]
                tally.unsound[where] = bound > ceiling or proves_too_much(
                    bound, relaxation, solution
                )
                multipliers = passes[name].multipliers(relaxation, example, objective)
                tally.add_shares(gap_shares(relaxation, solution.activations, multipliers))

    def _solve(
        self, several: Case, boxes: Mapping[str, fastdual.Interval], example: int
    ) -> Iterator[tuple[int, exact.Relaxation, exact.Solution]]:
        """One example's LPs, without those that fail. The caller's time is not the LP's."""
        start = perf_counter()
        with suppress(exact.SolverError):
            relaxation = relaxation_of(several, boxes, example)
            minimise = minimiser(relaxation)
            for objective, c in enumerate(to_numpy(several.c[example])):
                with suppress(exact.SolverError):
                    solution = minimise(c)
                    self.lp_seconds += perf_counter() - start
                    yield objective, relaxation, solution
                    start = perf_counter()
        self.lp_seconds += perf_counter() - start

    def _add_convergence(self, name: str, bounds: fastdual.Bounds, lp: Array) -> None:
        history, solved = bounds.convergence, ~np.isnan(lp)
        if history is not None:
            below = (lp - to_numpy(history.lower))[:, solved].sum(1)
            above = (to_numpy(history.upper) - lp)[:, solved].sum(1)
            self.tallies[name].add_curve(Curve(to_numpy(history.steps), below, above))
