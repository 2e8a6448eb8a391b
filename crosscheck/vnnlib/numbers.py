"""A query's constants in their exact order, so that millions of bounds compare as integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Integers = NDArray[np.signedinteger]
Number = str | Fraction  # a decimal as it is written, or the value of a term

AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Numbers:
    """Distinct numbers in ascending order. A number's rank is its position in the arrays."""

    written: Sequence[Number]  # in the order of the file
    place: Integers  # among those
    nearest: Array
    error: Integers  # the sign of nearest − exact

    @staticmethod
    def ranked(written: Sequence[Number]) -> tuple["Numbers", Integers]:
        """Also the rank of each one written."""
        parts = [_rounded(written[k : k + AT_ONCE]) for k in range(0, len(written), AT_ONCE)]
        nearest, errors = map(np.concatenate, zip(*parts, strict=True))
        order = nearest.argsort()
        nearest, objects = nearest[order], np.array(written, object)
        is_new = np.append(True, nearest[1:] != nearest[:-1])
        # Numbers that round to one float are nearly always written alike. The others are sorted.
        ties = np.flatnonzero(~is_new)
        for value in np.unique(nearest[ties[objects[order[ties]] != objects[order[ties - 1]]]]):
            own = slice(nearest.searchsorted(value), nearest.searchsorted(value, "right"))
            values = np.array([*map(_exact, objects[order[own]])], object)
            inner = values.argsort()
            order[own], values = order[own][inner], values[inner]
            is_new[own][1:] = values[1:] != values[:-1]
        ranks, place = np.empty(len(written), np.int32), order[is_new]
        ranks[order] = is_new.cumsum() - 1
        return Numbers(written, place, nearest[is_new], errors[place]), ranks

    def __getitem__(self, rank: int) -> Decimal | Fraction:
        return _exact(self.written[self.place[rank]])


def _exact(number: Number) -> Decimal | Fraction:
    return Decimal(number) if isinstance(number, str) else number


def _rounded(written: Sequence[Number]) -> tuple[Array, Integers]:
    """The nearest floats, and the signs of their errors.

    Rounding keeps order, so a longer float shows the sign wherever it differs from the nearest.
    """
    nearest = np.fromiter(map(float, written), float, len(written))
    texts = [number if isinstance(number, str) else "nan" for number in written]
    longer = np.fromstring(" ".join(texts), np.longdouble, sep=" ")
    errors = (nearest > longer).astype(np.int8) - (nearest < longer)
    for k in np.flatnonzero(errors == 0).tolist():
        near, number = Decimal(nearest.item(k)), _exact(written[k])
        errors[k] = (near > number) - (near < number)
    return nearest, errors
