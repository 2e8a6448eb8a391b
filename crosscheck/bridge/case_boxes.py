"""A case's boxes, which are its intermediate bounds, and its LP over them."""

import math
from collections.abc import Mapping

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import from_boxes, to_boxes
from fastdual.dual import Alpha, Boxes, boxes_of


def find_boxes(
    case: Case, intermediate: Alpha | Boxes, outward: bool = False
) -> dict[str, fastdual.Interval]:
    """The boxes that `intermediate` gives. With `outward` they hold over the reals.

    "lp" solves one LP for each end of each box, as in LP-ALL (Salman et al., 2019), and is always
    outward.
    """
    if intermediate == "lp":
        tight = [exact.lp_boxes(case.network, case.exact_regions(i)) for i in range(len(case))]
        return from_boxes(case.graph, tight, case.like)
    boxes = dict(case.bound(intermediate=intermediate, upper=False, outward=outward).intermediate)
    for name in boxes.keys() & case.network.limits:
        # The LP would cut this box to its limit, so that is the one to audit.
        limit = case.network.limits[name]
        boxes[name] = fastdual.Interval(*(end.clamp(-limit, limit) for end in boxes[name]))
    return uncrossed(boxes)


def uncrossed(boxes: Mapping[str, fastdual.Interval]) -> dict[str, fastdual.Interval]:
    """Swaps the ends that rounding has crossed, which would leave the LP empty.

    Ends that cross by more have raised an error already.
    """
    return {name: fastdual.Interval(l.minimum(u), l.maximum(u)) for name, (l, u) in boxes.items()}


def without_reversed(claims: Mapping[str, fastdual.Interval]) -> dict[str, fastdual.Interval]:
    """The dual cannot rest on a box that holds no value, so it gets no claim on that neuron."""
    usable = {}
    for name, (l, u) in claims.items():
        empty = (l > u) | l.isposinf() | u.isneginf()
        usable[name] = fastdual.Interval(
            l.masked_fill(empty, -math.inf), u.masked_fill(empty, math.inf)
        )
    return usable


def overflowed(boxes: Mapping[str, fastdual.Interval]) -> str | None:
    """The first layer whose box has no finite width."""
    return next((name for name, (l, u) in boxes.items() if not (u - l).isfinite().all()), None)


def require_finite(boxes: Mapping[str, fastdual.Interval]) -> None:
    if (name := overflowed(boxes)) is not None:
        raise exact.SolverError(f"the box of {name!r} is infinite")


def boxes_for(
    case: Case, examples: slice, intermediate: Alpha | Boxes, outward: bool = False
) -> dict[str, fastdual.Interval]:
    """The boxes of some examples. Supplied boxes cover the whole case."""
    if isinstance(intermediate, Mapping):
        intermediate = boxes_of(case.problem.given_boxes(intermediate), examples)
    return find_boxes(case[examples], intermediate, outward)


def relaxation_of(
    case: Case, boxes: Mapping[str, fastdual.Interval], example: int
) -> exact.Relaxation:
    require_finite(boxes_of(boxes, slice(example, example + 1)))
    return exact.Relaxation(case.network, case.exact_regions(example), to_boxes(boxes, example))
