"""One ε of the study: the boxes, every policy over them, and the LP that they are measured by."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import boxes_for, relaxation_of, uncrossed
from crosscheck.bridge.free_lines import SharedLP, shared_lps
from crosscheck.bridge.network import to_numpy
from crosscheck.bridge.nonlinear import node_of
from crosscheck.bridge.passes import Pass
from crosscheck.checks.duality import proves_too_much
from crosscheck.common.report import Array, Finding
from crosscheck.studies.real_points import RealPoints
from crosscheck.studies.result import ALPHA_EDGES, Curve, Trial
from crosscheck.studies.shares import count_optimal_alpha, gap_shares
from crosscheck.studies.tally import GapTally, Place, PolicyTally
from exact.audit.box_claim import ROUNDING
from exact.audit.planes import Violation
from exact.lp.reduced import minimiser
from fastdual.dual import Alpha, Boxes, Policy, slices

# Enough for the dual's times to be those of a batch. Only these examples' passes are in memory.
EXAMPLES_AT_ONCE = 8


@dataclass(frozen=True)
class _Chunk:
    """A few examples, with all that torch computes for them."""

    case: Case
    boxes: Mapping[str, fastdual.Interval]
    tighter_boxes: Mapping[str, fastdual.Interval] | None
    passes: Mapping[str, Pass]
    attacks: RealPoints


@dataclass(frozen=True)
class _Optimum:
    relaxation: exact.Relaxation
    solution: exact.Solution

    def shares_at(self, point: Mapping[str, Array]) -> dict[str, Array]:
        """The parts of the distance from this optimum up to a real point's value."""
        return gap_shares(self.relaxation, point, self.solution.multipliers)


class TrialRun:
    """`numbers` are those by which the user knows the case's examples."""

    def __init__(
        self,
        case: Case,
        numbers: Sequence[int],
        policies: Mapping[str, Alpha],
        intermediate: Alpha | Boxes,
        tighter: Alpha | None,
    ) -> None:
        self.case, self.numbers, self.policies = case, numbers, policies
        self.intermediate, self.tighter = intermediate, tighter
        shape = case.c.shape[:2]
        self.lp, self.lp_proved, self.attack = np.full((3, *shape), np.nan)
        layout = _kinds(case, intermediate), case.network.sizes, shape
        self.tallies = {name: PolicyTally(*layout) for name in policies}
        self.box_tally, self.relaxation_tally = GapTally(*layout), GapTally(*layout)
        self.optimal_alpha = {k: np.zeros(len(ALPHA_EDGES) - 1, int) for k in case.network.relus}
        self.seconds = {"boxes": 0.0, "lp": 0.0}
        self.faults: list[Finding] = []

    def run(self, eps: float | None, advance: Callable[[int], None]) -> Trial:
        for examples in slices(len(self.case), EXAMPLES_AT_ONCE):
            self._run_chunk(examples, advance)
        return Trial(
            eps,
            self.lp,
            self.seconds["lp"],
            self.seconds["boxes"],
            {name: tally.outcome() for name, tally in self.tallies.items()},
            self.optimal_alpha,
            self.lp_proved,
            self.attack,
            None if self.tighter is None else self.box_tally.gap(),
            self.relaxation_tally.gap(),
            tuple(self.faults),
        )

    def _run_chunk(self, examples: slice, advance: Callable[[int], None]) -> None:
        case = self.case[examples]
        try:
            with self._timing("boxes"):
                boxes = boxes_for(self.case, examples, self.intermediate, outward=True)
                torch.get_device_module(case.c.device).synchronize(case.c.device)
        except exact.SolverError:
            advance(len(case))
            return
        bounds = {name: self._run_policy(name, examples, boxes) for name in self.policies}
        passes = {name: Pass.of(case, own) for name, own in bounds.items()}
        chunk = _Chunk(case, boxes, self._tighten(examples, boxes), passes, RealPoints.of(case))
        for example in range(len(case)):
            # Without finite planes an example has no LP, and its numbers stay NaN.
            with suppress(exact.SolverError):
                self._run_example(chunk, example)
            advance(1)
        for name, own in bounds.items():
            self._add_convergence(name, own, self.lp[examples])

    def _tighten(
        self, examples: slice, boxes: Mapping[str, fastdual.Interval]
    ) -> dict[str, fastdual.Interval] | None:
        """The boxes, cut by the `tighter` ones. None if there are none, or their LPs failed."""
        if self.tighter is None:
            return None
        try:
            others = boxes_for(self.case, examples, self.tighter, outward=True)
        except exact.SolverError:
            return None
        cut = dict(boxes)
        for name in boxes.keys() & others.keys():
            (l, u), other = boxes[name], others[name]
            cut[name] = fastdual.Interval(l.maximum(other.lower), u.minimum(other.upper))
        return uncrossed(cut)

    def _run_policy(
        self, name: str, examples: slice, boxes: Mapping[str, fastdual.Interval]
    ) -> fastdual.Bounds:
        case, tally, rule = self.case[examples], self.tallies[name], self.policies[name]
        if isinstance(rule, Mapping):
            problem = self.case.problem
            rule = Policy.of(rule, problem.layers, problem.like)[examples].rule
        start = perf_counter()
        try:
            bounds = case.bound(alpha=rule, intermediate=boxes, upper=False, outward=True)
        except ValueError as error:
            raise ValueError(f"the policy {name!r}: {error}") from error
        tally.lower[examples] = to_numpy(bounds.lower)
        tally.seconds += perf_counter() - start
        return bounds

    def _run_example(self, chunk: _Chunk, example: int) -> None:
        case, position = chunk.case, chunk.case.first + example
        objectives = to_numpy(case.c[example])
        with self._timing("lp"):
            listed = relaxation_of(case, chunk.boxes, example)
        # The LP shares a curve's planes with the dual, so agreement says nothing about them.
        violations = exact.audit_planes(case.network, listed.regions, listed.boxes)
        for lp in shared_lps(case, chunk.passes.values(), example):
            relaxation = listed.with_lines(lp.slopes)
            self._add_violations(position, lp, lp.violations(relaxation) | violations)
            with self._timing("lp"):
                optima = _solve(relaxation, lp, objectives)
            tighter = {}
            if chunk.tighter_boxes is not None:
                with suppress(exact.SolverError):
                    narrower = relaxation_of(case, chunk.tighter_boxes, example)
                    tighter = _solve(narrower.with_lines(lp.slopes), lp, objectives)
            for objective, optimum in optima.items():
                self._add_below_lp(chunk, (example, objective), optimum)
                self._add_above_lp(chunk, (example, objective), optimum, tighter.get(objective))

    def _add_below_lp(self, chunk: _Chunk, row: Place, optimum: _Optimum) -> None:
        """The LP's value, and each policy's gap to it."""
        relaxation, solution = optimum.relaxation, optimum.solution
        place = chunk.case.first + row[0], row[1]
        self.lp[place] = solution.value
        if self.lp_proved[place] != -np.inf:
            self.lp_proved[place] = exact.proved_bound(relaxation, solution.c, solution.multipliers)
        for layer, counts in count_optimal_alpha(relaxation, solution).items():
            self.optimal_alpha[layer] += counts
        # An inaccurate solve lowers `value`, which must not make a sound policy look unsound.
        highest = max(solution.value, solution.primal_value)
        ceiling = highest + self.case.tolerance * (1 + abs(highest))
        for name, tally in self.tallies.items():
            bound = float(tally.lower[place])
            tally.unsound[place] |= bound > ceiling or proves_too_much(bound, relaxation, solution)
            multipliers = chunk.passes[name].read(relaxation, *row).multipliers
            shares = gap_shares(relaxation, solution.activations, multipliers)
            tally.add(place, solution.value - bound, shares)

    def _add_above_lp(
        self, chunk: _Chunk, row: Place, optimum: _Optimum, tighter: _Optimum | None
    ) -> None:
        """The attack's value, and what the boxes and the relaxation lose against it."""
        place, solution = (chunk.case.first + row[0], row[1]), optimum.solution
        solutions = [one.solution for one in (optimum, tighter) if one is not None]
        point = chunk.attacks.lowest(*row, solutions)
        value = self.attack[place] = float(solution.c @ point[self.case.network.output])
        excess = self.lp_proved[place] - value
        if excess > ROUNDING * optimum.relaxation.objective_unit(solution.c):
            message = f"a real input gives {value:.9g}, below the LP's {solution.value:.9g}"
            self._add_fault(place[0], [place[1]], self.case.graph.output, excess, message)

        shares = optimum.shares_at(point)
        if self.tighter is None:
            self.relaxation_tally.add(place, value - solution.value, shares)
        elif tighter is not None:
            rest = tighter.shares_at(point)
            gained = {name: shares[name] - rest[name] for name in shares}
            self.box_tally.add(place, tighter.solution.value - solution.value, gained)
            self.relaxation_tally.add(place, value - tighter.solution.value, rest)

    def _add_violations(
        self, example: int, lp: SharedLP, violations: Mapping[str, Violation]
    ) -> None:
        for layer, one in violations.items():
            self._add_fault(example, lp.objectives, node_of(layer), one.excess, one.message)

    def _add_fault(
        self, example: int, objectives: list[int], layer: str, size: float, message: str
    ) -> None:
        """A plane or a box is false, so nothing that rests on it certifies."""
        finding = Finding("boxes", layer, float(size), self.numbers[example], message)
        if finding not in self.faults:
            self.faults.append(finding)
        self.lp_proved[example, objectives] = -np.inf
        for tally in self.tallies.values():
            tally.unsound[example, objectives] = True

    def _add_convergence(self, name: str, bounds: fastdual.Bounds, lp: Array) -> None:
        history, solved = bounds.convergence, ~np.isnan(lp)
        if history is not None:
            below = (lp - to_numpy(history.lower))[:, solved].sum(1)
            above = (to_numpy(history.upper) - lp)[:, solved].sum(1)
            self.tallies[name].add_curve(Curve(to_numpy(history.steps), below, above))

    @contextmanager
    def _timing(self, what: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.seconds[what] += perf_counter() - start


def _solve(relaxation: exact.Relaxation, lp: SharedLP, objectives: Array) -> dict[int, _Optimum]:
    """By objective, without those on which the solver fails."""
    optima = {}
    with suppress(exact.SolverError):
        minimise = minimiser(relaxation)
        for objective in lp.objectives:
            with suppress(exact.SolverError):
                optima[objective] = _Optimum(relaxation, minimise(objectives[objective]))
    return optima


def _kinds(case: Case, intermediate: Alpha | Boxes) -> dict[str, str]:
    """The nodes that can have a part of a gap, in order, each with its kind of relaxation."""
    network = case.network
    relaxed = set(map(node_of, [*network.inputs, *network.relus, *network.planars]))
    supplied = intermediate.keys() if isinstance(intermediate, Mapping) else set()
    unread = supplied - set(network.relaxed_sources)
    return {
        name: node.op if name in relaxed else "box"
        for name, node in case.graph.nodes.items()
        if name in relaxed | unread
    }
