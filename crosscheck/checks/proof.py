"""What `check` certifies by. The checks compare within a tolerance, so they prove nothing."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import find_boxes, relaxation_of
from crosscheck.checks.duality import Solved
from crosscheck.common.report import Array
from exact.lp.proved import Prover
from exact.lp.reduced import minimiser
from fastdual.dual import Alpha, Boxes


def proved_bounds(case: Case, intermediate: Alpha | Boxes, solved: Sequence[Solved]) -> Array:
    """A lower bound over the reals on each objective of a case with one example.

    The boxes are found again, rounded outward, without supplied boxes or the layers under test.
    """
    positive = np.array([solution.value > 0 for one in solved for solution in one.solutions])
    methods = [intermediate]
    if isinstance(intermediate, Mapping) or case.layers:
        methods = [intermediate if isinstance(intermediate, str) else "crown"]
        if positive.all() and methods != ["lp"]:
            # Any box that the audit proves holds the LP's, so these lose nothing.
            methods.append("lp")
    # Another layer may list other planes, which the LP's multipliers would not fit.
    hints_fit = not (case.layers and case.network.planars)
    lower = np.full(len(positive), -np.inf)
    failures = exact.SolverError, exact.TooLarge, fastdual.UnsupportedError
    for method in methods:
        with suppress(*failures, fastdual.CrossedBoundsError):
            own = Case.of(case.graph, case.regions, case.c) if case.layers else case
            relaxation = relaxation_of(own, find_boxes(own, method, outward=True), 0)
            for one in solved:
                slopes = {k: a for k, a in one.lp.slopes.items() if k in own.network.curves}
                bounds = _prove(relaxation.with_lines(slopes), one.solutions, hints_fit)
                lower[one.lp.objectives] = np.maximum(lower[one.lp.objectives], bounds)
        if (lower[positive] > 0).all():
            break
    return lower


def _prove(
    relaxation: exact.Relaxation, solutions: Sequence[exact.Solution], hints_fit: bool
) -> Array:
    """The solutions' multipliers are hints. Where they lose the LP's sign, it is solved again."""
    prover, lower = Prover(relaxation), np.full(len(solutions), -np.inf)
    if hints_fit:
        lower = np.array([prover.lower(one.c, one.multipliers) for one in solutions])
    lost = [row for row, one in enumerate(solutions) if one.value > 0 >= lower[row]]
    if lost:
        with suppress(exact.SolverError, exact.TooLarge):
            minimise = minimiser(relaxation)
            for row in lost:
                found = minimise(solutions[row].c)
                lower[row] = max(lower[row], prover.lower(found.c, found.multipliers))
    return lower
