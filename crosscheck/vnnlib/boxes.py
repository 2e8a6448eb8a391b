"""From the exact ends of boxes to floats on the safe side."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from crosscheck.vnnlib.numbers import Array, Integers, Numbers
from crosscheck.vnnlib.query import NO_END, Condition

_OUTWARD = np.array([[-math.inf], [math.inf]])
_SIGNS = np.array([[-1], [1]], np.int8)


def rounded(ends: Integers, numbers: Numbers) -> tuple[Array, Array]:
    """The outer and the inner boxes. Each is (boxes, 2, inputs), as the ends are."""
    is_given = ends < NO_END
    ranks = abs((ends + 1) >> 1) * is_given
    nearest, excess = numbers.nearest[ranks] + 0.0, numbers.error[ranks] * _SIGNS
    outer, inner = nearest.copy(), nearest.copy()
    np.nextafter(nearest, _OUTWARD, out=outer, where=excess < 0)
    is_outside = (excess > 0) | ((excess == 0) & (ends & 1 == 1))
    np.nextafter(nearest, -_OUTWARD, out=inner, where=is_outside)
    for box in outer, inner:
        np.copyto(box, _OUTWARD, where=~is_given)
    # Where no float lies inside, the witness takes the one that is printed like a closed end.
    printed_alike = np.where(ends[:, :1] & 1, nearest[:, 1:], nearest[:, :1])
    np.copyto(inner, printed_alike, where=inner[:, :1] > inner[:, 1:])
    return outer, inner


def complete(outer: Array, inner: Array, constraints: Sequence[Condition]) -> None:
    """Fills in the missing ends of one box that its constraints imply, as x₁ ≤ x₀ + 1 does."""
    has_grown = True
    while has_grown:
        has_grown = False
        for terms, constant, _ in constraints:
            least = [outer.item(int(factor < 0), position) for position, factor in terms]
            unbounded = [k for k, end in enumerate(least) if math.isinf(end)]
            if len(unbounded) > 1:
                continue
            parts = [
                0 if math.isinf(end) else factor * Fraction(end)
                for (_, factor), end in zip(terms, least, strict=True)
            ]
            total = constant + sum(parts)
            for k in unbounded or range(len(terms)):
                (position, factor), side = terms[k], int(terms[k][1] > 0)
                end = (parts[k] - total) / factor
                if math.isinf(outer[side, position]) and abs(end) < 1e300:
                    near = float(end)
                    wider = near if near == end else math.nextafter(near, _OUTWARD.item(side))
                    outer[side, position] = inner[side, position] = wider
                    has_grown = True


def is_ruled_out(outer: Array, constraints: Sequence[Condition]) -> bool:
    """Whether one constraint fails even at its best corner, as x₀ + x₁ < 0 does on [0, 1]²."""
    corners = ({at: outer.item(int(f < 0), at) for at, f in one.terms} for one in constraints)
    return not all(map(Condition.holds, constraints, corners))
