"""What the study and the check's picture start from: a float64 case, and its LP over some boxes."""

from collections.abc import Mapping

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge import to_boxes, to_network
from crosscheck.case import Case
from crosscheck.check_boxes import find_boxes
from crosscheck.checker import CONIC_TOLERANCE, LP_TOLERANCE
from fastdual.backward import boxes_of
from fastdual.policies import Alpha
from fastdual.problem import Boxes, Overrides, Problem
from fastdual.regions import Regions, as_regions


def case_of(
    graph: fastdual.Graph, region: Regions, C: Tensor | None, layers: Overrides | None = None
) -> Case:
    regions = tuple(entry.to(torch.float64) for entry in as_regions(region))
    problem = Problem.of(graph, regions, C, layers)
    conic = any(isinstance(entry, fastdual.Ball) and entry.p == 2 for entry in regions)
    tolerance = CONIC_TOLERANCE if conic else LP_TOLERANCE
    c = problem.rows(slice(0, problem.objectives))
    return Case(graph, to_network(graph), regions, c, layers, tolerance)


def problem_of(case: Case) -> Problem:
    return Problem.of(case.graph, case.regions, case.c, case.layers)


def boxes_for(
    case: Case, examples: slice, intermediate: Alpha | Boxes
) -> dict[str, fastdual.Interval]:
    """The boxes of some examples. Supplied boxes cover the whole case."""
    if isinstance(intermediate, Mapping):
        intermediate = boxes_of(problem_of(case).given_boxes(intermediate), examples)
    return find_boxes(case[examples], intermediate)


def relaxation_of(
    case: Case, boxes: Mapping[str, fastdual.Interval], example: int
) -> exact.Relaxation:
    for name, box in boxes.items():
        if not (box.upper[example] - box.lower[example]).isfinite().all():
            raise exact.SolverError(f"the box of {name!r} is infinite")
    return exact.Relaxation(case.network, case.exact_regions(example), to_boxes(boxes, example))
