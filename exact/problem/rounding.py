"""Bounds on the error of float64 arithmetic, and sums that round in a chosen direction."""

import numpy as np
from numpy.typing import ArrayLike

from exact.problem.arrays import Array

ROUNDOFF = 2.0**-53  # the largest relative error of one rounding
# More than the underflows of any one computation add up to, and large enough to divide by.
UNDERFLOW = 2.0**-960


def error_bound(size: ArrayLike, roundings: ArrayLike) -> Array:
    """The most that a sum of products is off, in any order of addition.

    `size` is the sum of their magnitudes, and no product goes through more than `roundings`.
    The result has room for the rounding of `size`, and for that of adding it to the sum.
    It is twice the usual bound γₙ on a dot product (Higham 2002, section 3.1).
    """
    return np.asarray(2 * (np.asarray(roundings) + 2) * ROUNDOFF * np.asarray(size) + UNDERFLOW)


def sum_down(a: ArrayLike, b: ArrayLike) -> Array:
    """The largest float that is at most a + b. Knuth's two-sum tells which way it was rounded."""
    a, b = np.asarray(a, dtype=np.float64), np.asarray(b, dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        total = a + b
        part_of_b = total - a
        lost = (a - (total - part_of_b)) + (b - part_of_b)
        return np.where(lost >= 0, total, np.nextafter(total, -np.inf))


def sum_up(a: ArrayLike, b: ArrayLike) -> Array:
    """The least float that is at least a + b."""
    return 0.0 - sum_down(np.negative(a), np.negative(b))
