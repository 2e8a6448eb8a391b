"""What `check` certifies by. The checks compare within a tolerance, so they prove nothing."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import find_boxes, relaxation_of
from crosscheck.common.report import Array
from exact.lp.proved import Prover
from exact.lp.reduced import minimiser
from fastdual.dual import Alpha, Boxes


def proved_bounds(
    case: Case, intermediate: Alpha | Boxes, solutions: Sequence[exact.Solution]
) -> Array:
    """A lower bound over the reals on each objective of a case with one example.

    The boxes are found again, rounded outward, without supplied boxes or the layers under test.
    The LP's multipliers are hints. Where they lose the LP's sign, it is solved over the new boxes.
    """
    positive = np.array([solution.value > 0 for solution in solutions])
    methods = [intermediate]
    if isinstance(intermediate, Mapping) or case.layers:
        methods = [intermediate if isinstance(intermediate, str) else "crown"]
        if positive.all() and methods != ["lp"]:
            # Any box that the audit proves holds the LP's, so these lose nothing.
            methods.append("lp")
    # Another layer may list other planes, which these multipliers would not fit.
    hints_fit = not (case.layers and case.network.planars)
    lower = np.full(len(solutions), -np.inf)
    failures = exact.SolverError, exact.TooLarge, fastdual.UnsupportedError
    for method in methods:
        with suppress(*failures, fastdual.CrossedBoundsError):
            own = Case.of(case.graph, case.regions, case.c) if case.layers else case
            relaxation = relaxation_of(own, find_boxes(own, method, outward=True), 0)
            prover = Prover(relaxation)
            if hints_fit:
                lower = np.maximum(lower, [prover.lower(s.c, s.multipliers) for s in solutions])
            if lost := np.flatnonzero(positive & (lower <= 0)).tolist():
                minimise = minimiser(relaxation)
                for objective in lost:
                    found = minimise(solutions[objective].c)
                    bound = prover.lower(found.c, found.multipliers)
                    lower[objective] = max(lower[objective], bound)
        if (lower[positive] > 0).all():
            break
    return lower
