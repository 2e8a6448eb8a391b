"""Supplied boxes that lack an end, which the dual's own box then gives."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from fastdual.box_plan import BoxPlan
from fastdual.boxes import BoxMethod, BoxSweep
from fastdual.interval import Interval
from fastdual.layers import Layer


def with_both_ends(
    method: BoxMethod, layers: Mapping[str, Layer], sweep: Callable[[BoxMethod], BoxSweep]
) -> BoxMethod:
    """The missing ends come from a sweep of their own, which trusts only the finite boxes."""
    finite = {
        name: box
        for name, box in method.given.items()
        if (box.lower.isfinite() & box.upper.isfinite()).all()
    }
    one_sided = method.given.keys() - finite.keys()
    if not one_sided:
        return method
    all_boxes = method.all_boxes or not one_sided <= BoxPlan.of(layers).boxed
    own = sweep(replace(method, given=finite, all_boxes=all_boxes, hidden=False)).run()
    given = dict(method.given)
    for name in one_sided:
        lower, upper = given[name]
        given[name] = Interval(
            lower.where(lower > -math.inf, own[name].lower),
            upper.where(upper < math.inf, own[name].upper),
        )
    return replace(method, given=given)
