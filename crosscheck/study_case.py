"""What the study and the check's picture start from: a case's boxes, and its LP over them."""

from collections.abc import Mapping

import exact
import fastdual
from crosscheck.bridge import to_boxes
from crosscheck.case import Case
from crosscheck.check_boxes import find_boxes
from fastdual.backward import boxes_of
from fastdual.policies import Alpha
from fastdual.problem import Boxes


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
