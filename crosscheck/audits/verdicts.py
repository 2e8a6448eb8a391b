"""From the tensors of a finished search to a result, in which upper ends have their own sign."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from crosscheck.audits.result import Kind, Side, Verdicts
from crosscheck.common.report import Array


class Found(NamedTuple):
    """Each is (2, *the tool's shape): the lower ends, and the negated upper ends."""

    claimed: Tensor
    limit: Tensor  # the claim less its tolerance
    proved: Tensor
    reached: Tensor
    refuted: Tensor


def verdicts_of(
    name: str,
    kind: Kind,
    layer: str | None,
    found: Found,
    witness: Callable[[int], Sequence[Tensor]],
    at_centre: Tensor | None = None,
) -> Verdicts:
    """`witness` takes a flat position in `found`."""
    holds = (found.proved >= found.limit) | found.claimed.isneginf()
    status = np.where(_array(found.refuted), "refuted", np.where(_array(holds), "proved", "open"))

    def witness_of(side: int, place: int) -> tuple[Array, ...]:
        return tuple(map(_array, witness(side * status[0].size + place)))

    def side_of(side: int) -> Side:
        ends = found.claimed, found.proved, found.reached
        claimed, proved, reached = (_array(0.0 + (1 - 2 * side) * end[side]) for end in ends)
        own: Literal["lower", "upper"] = "upper" if side else "lower"
        return Side(own, claimed, status[side, ...], proved, reached, partial(witness_of, side))

    both = (found.proved - found.claimed).isfinite()
    gap, ratio = float((found.proved - found.claimed)[both].mean()), math.nan
    if at_centre is not None:
        theirs, ours = ((at_centre - end)[both].sum() for end in (found.claimed, found.proved))
        ratio = float(theirs / ours) if theirs >= 0 else math.nan
    return Verdicts(name, kind, layer, side_of(0), side_of(1), gap, ratio)


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
