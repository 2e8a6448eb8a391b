"""The cascade's last stage: HiGHS on each margin of each example."""

import math
from contextlib import suppress

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import find_boxes, relaxation_of, require_finite
from crosscheck.bridge.network import to_numpy
from exact.lp.proved import Prover
from exact.lp.reduced import minimiser


def solve_margins(
    graph: fastdual.Graph, ball: fastdual.Ball, c: Tensor, intermediate: str
) -> tuple[Tensor, Tensor]:
    """The LP's least margin from below and from above, for each example.

    The lower bound holds over the reals. A solver's failure, a box that has overflowed or an LP
    that is too large leaves both infinite.
    """
    lower, upper = (torch.full_like(c[:, :, 0], end) for end in (-math.inf, math.inf))
    with suppress(exact.TooLarge):
        case = Case.of(graph, ball, c)
        for index in range(len(case)):
            one = case[index : index + 1]
            with suppress(exact.SolverError, exact.TooLarge):
                require_finite(one.bound(intermediate="interval", upper=False).intermediate)
                relaxation = relaxation_of(one, find_boxes(one, intermediate, outward=True), 0)
                minimise, prover = minimiser(relaxation), Prover(relaxation)
                for objective, row in enumerate(to_numpy(c[index])):
                    solution = minimise(row)
                    lower[index, objective] = prover.lower(row, solution.multipliers)
                    upper[index, objective] = solution.primal_value
    return lower.amin(1), upper.amin(1)
