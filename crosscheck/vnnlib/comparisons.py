"""All comparisons of a query in one table, since a file may have millions."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosscheck.vnnlib.numbers import Integers, Number
from crosscheck.vnnlib.query import Variable

Terms = Mapping[Variable, Fraction]

AT_LEAST, AT_MOST, STRICT = 1, 2, 4
RELATIONS = {
    ">=": AT_LEAST,
    "<=": AT_MOST,
    ">": AT_LEAST | STRICT,
    "<": AT_MOST | STRICT,
    "==": AT_LEAST | AT_MOST,
    "=": AT_LEAST | AT_MOST,
}


class Inequalities(NamedTuple):
    """sign·(left − other − number) ≤ 0, or < 0 if strict, each in one disjunct."""

    left: Integers  # a variable, or the complement ~i of a position among the sums
    other: Integers  # a variable, or −1 for none
    number: Integers  # by its rank
    sign: Integers
    strict: NDArray[np.bool_]
    disjunct: Integers

    def pick(self, chosen: NDArray) -> "Inequalities":
        return Inequalities(*(column[chosen] for column in self))


class Comparisons:
    """Each compares a variable or a sum on the left with a variable or a number on the right.

    A sum or a number is given as the complement ~i of its position in `sums` or `numbers`.
    """

    def __init__(self) -> None:
        self.sums: list[Terms] = []
        self.numbers: list[Number] = ["0"]
        self._left, self._right, self._relation = array("i"), array("i"), array("b")

    def add(self, relation: str, left: Variable | Terms, right: Variable | Fraction) -> range:
        """Returns its place in the table."""
        if not isinstance(left, int):
            self.sums.append(left)
            left = -len(self.sums)
        if not isinstance(right, int):
            self.numbers.append(right)
            right = -len(self.numbers)
        self._left.append(left)
        self._right.append(right)
        self._relation.append(RELATIONS[relation])
        return range(len(self._left) - 1, len(self._left))

    def add_in_bulk(self, text: str, variables: Mapping[str, Variable]) -> range | None:
        """The comparisons of a stretch, unless one of its names is not among these."""
        text = text.replace("(assert", "").replace("(and", "").replace(", ", ",")
        words = text.replace("(", " ").replace(")", " ").split()
        rights = words[2::3]
        distinct = dict.fromkeys(rights)
        numbers = [word for word in distinct if word < "A"]
        codes = dict(zip(numbers, itertools.count(~len(self.numbers), -1)))
        try:
            if len(numbers) < len(distinct):
                codes |= {word: variables[word] for word in distinct if word >= "A"}
            lefts = [*map(variables.__getitem__, words[1::3])]
        except KeyError:
            return None
        self.numbers += numbers
        self._left.fromlist(lefts)
        self._right.fromlist([*map(codes.__getitem__, rights)])
        self._relation.frombytes(bytes(map(RELATIONS.__getitem__, words[::3])))
        return range(len(self._left) - len(lefts), len(self._left))

    def inequalities(self, disjuncts: Sequence[Sequence[range]], ranks: Integers) -> Inequalities:
        """In the order of the disjuncts. An equality gives two."""
        spans = [*itertools.chain.from_iterable(disjuncts)]
        starts = np.array([span.start for span in spans], np.int32)
        lengths = np.array([*map(len, spans)], np.int32)
        owners = np.arange(len(disjuncts), dtype=np.int32).repeat([*map(len, disjuncts)])
        places = (starts - lengths.cumsum(dtype=np.int32) + lengths).repeat(lengths)
        places += np.arange(len(places), dtype=np.int32)
        relation = np.asarray(self._relation)[places]
        sides = np.flatnonzero(np.column_stack([relation & AT_LEAST, relation & AT_MOST]))
        sign, chosen = (sides & 1).astype(np.int8) * 2 - 1, sides >> 1
        left, right = (np.asarray(column)[places[chosen]] for column in (self._left, self._right))
        strict, disjunct = relation[chosen] >= STRICT, owners.repeat(lengths)[chosen]
        return Inequalities(left, right.clip(-1), ranks[(~right).clip(0)], sign, strict, disjunct)
