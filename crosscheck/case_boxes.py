"""A case's boxes, and its LP over them."""

from collections.abc import Mapping

import exact
import fastdual
from crosscheck.bridge import from_boxes, to_boxes
from crosscheck.case import Case
from fastdual.backward import boxes_of
from fastdual.policies import Alpha
from fastdual.problem import Boxes


def find_boxes(case: Case, intermediate: Alpha | Boxes) -> dict[str, fastdual.Interval]:
    if intermediate == "lp":
        tight = [exact.lp_boxes(case.network, case.exact_regions(i)) for i in range(len(case))]
        return from_boxes(case.graph, tight, case.like)
    boxes = dict(case.bound(intermediate=intermediate, upper=False).intermediate)
    for name in boxes.keys() & case.network.limits:
        # The LP would cut this box to its limit, so that is the one to audit.
        limit = case.network.limits[name]
        boxes[name] = fastdual.Interval(*(end.clamp(-limit, limit) for end in boxes[name]))
    # Anything beyond rounding has raised already; what is left widens, so that the LP is not empty.
    return {name: fastdual.Interval(l.minimum(u), l.maximum(u)) for name, (l, u) in boxes.items()}


def boxes_for(
    case: Case, examples: slice, intermediate: Alpha | Boxes
) -> dict[str, fastdual.Interval]:
    """The boxes of some examples. Supplied boxes cover the whole case."""
    if isinstance(intermediate, Mapping):
        intermediate = boxes_of(case.problem.given_boxes(intermediate), examples)
    return find_boxes(case[examples], intermediate)


def relaxation_of(
    case: Case, boxes: Mapping[str, fastdual.Interval], example: int
) -> exact.Relaxation:
    for name, box in boxes.items():
        if not (box.upper[example] - box.lower[example]).isfinite().all():
            raise exact.SolverError(f"the box of {name!r} is infinite")
    return exact.Relaxation(case.network, case.exact_regions(example), to_boxes(boxes, example))
