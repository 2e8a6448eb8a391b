"""A query as regions of inputs, each with the bad outputs. It is satisfiable if one is reached.

x is the inputs of all networks in a row, with those that are asserted equal as one. y is the
hidden nodes and the outputs of all networks in a row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosscheck.vnnlib.numbers import Array, Integers, Numbers

Variable = int  # 2·i for input i, and 2·j + 1 for y[j]

# One end of a box is the integer sign·2·rank, less 1 if it is strict, where a lower end has the
# sign −1. So the least integer is the tightest end, and two ends cross if their sum is negative.
NO_END = 1 << 29

MAX_LP_WORK = 1 << 19


class Tensor(NamedTuple):
    name: str
    kind: str | None  # the element type; version 1.0 has none
    shape: tuple[int, ...]
    line: int
    node: str | None = None  # a hidden tensor's name in the ONNX file

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def element(self, position: int) -> str:
        if self.kind is None:
            return f"{self.name}_{position}"
        return f"{self.name}[{','.join(map(str, np.unravel_index(position, self.shape)))}]"


class Network(NamedTuple):
    name: str | None  # version 1.0 has none
    inputs: tuple[Tensor, ...]
    hidden: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    equal_to: str | None = None
    isomorphic_to: str | None = None


class Condition(NamedTuple):
    """Σ factor·value + constant ≤ 0, or < 0 if strict. The terms are (position, factor)."""

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    strict: bool

    def holds(self, values: Sequence[float] | Sequence[Fraction] | Mapping[int, float]) -> bool:
        total = sum((f * Fraction(values[position]) for position, f in self.terms), self.constant)
        return total < 0 if self.strict else total <= 0


@dataclass(frozen=True, eq=False)
class Conditions:
    """Many conditions on one vector. Those that differ only in their constant share a row."""

    terms: Sequence[tuple[tuple[int, Fraction], ...]]  # of each row
    rows: Array  # the nearest floats
    numbers: Numbers
    # Condition k is rows[row[k]]·values − sign[k]·numbers[rank[k]] ≤ 0.
    row: Integers
    sign: Integers
    rank: Integers
    strict: NDArray[np.bool_]

    @property
    def are_few(self) -> bool:
        """Whether each row of a dual can afford an LP with these constraints."""
        count, width = self.rows.shape
        return count <= 8 or count**2 * width <= MAX_LP_WORK

    @cached_property
    def offsets(self) -> Array:
        return 0.0 - self.sign * self.numbers.nearest[self.rank]

    def __getitem__(self, k: int) -> Condition:
        constant = -self.sign.item(k) * Fraction(self.numbers[self.rank.item(k)])
        return Condition(self.terms[self.row[k]], constant, self.strict.item(k))


class Region(NamedTuple):
    """The x of a box that keep to some constraints, and the cases that make them bad.

    `outer` encloses the exact box, for proofs, and `inner` lies inside it, for witnesses. Each is
    (2, inputs). A case is a conjunction of conditions on y followed by the query's mixed inputs.
    """

    outer: Array
    inner: Array
    ends: Integers
    constraints: tuple[int, ...]  # as positions in `on_inputs`
    conjunctions: list[tuple[int, ...]]  # each case, as positions in `on_outputs`
    on_inputs: Conditions
    on_outputs: Conditions

    @property
    def conditions(self) -> list[int]:
        """The distinct ones of all cases. `rows`, `offsets` and `cases` refer to this order."""
        return list(dict.fromkeys(k for case in self.conjunctions for k in case))

    @property
    def rows(self) -> Array:
        return self.on_outputs.rows[self.on_outputs.row[self.conditions]]

    @property
    def offsets(self) -> Array:
        return self.on_outputs.offsets[self.conditions]

    @property
    def cases(self) -> tuple[tuple[int, ...], ...]:
        row_of = {k: row for row, k in enumerate(self.conditions)}
        return tuple(tuple(row_of[k] for k in case) for case in self.conjunctions)

    def contains(self, x: Sequence[float]) -> bool:
        """An end of the box may hold for a float or for its printed decimal, as no float is 0.1.

        A constraint must hold for both.
        """
        point, (lower, upper) = np.array(x), self.outer
        if not ((lower <= point) & (point <= upper)).all():
            return False
        for side, position in np.argwhere((self.outer == point) & (self.ends < NO_END)).tolist():
            end, value = self.ends.item(side, position), x[position]
            number = self.on_inputs.numbers[abs((end + 1) // 2)]
            readings = Decimal(value), Decimal(repr(value))
            best = min(readings) if side else max(readings)
            if (best > number if side else best < number) or (best == number and end % 2):
                return False
        printed = [Fraction(repr(value)) for value in x] if self.constraints else []
        constraints = map(self.on_inputs.__getitem__, self.constraints)
        return all(one.holds(x) and one.holds(printed) for one in constraints)

    def is_bad(self, values: Sequence[float], case: int | None = None) -> bool:
        """Whether y, followed by the mixed inputs, meets that case, or any."""
        if not np.isfinite(values).all():
            return False
        cases = self.conjunctions if case is None else [self.conjunctions[case]]
        return any(all(self.on_outputs[k].holds(values) for k in own) for own in cases)


@dataclass(frozen=True, eq=False)
class Query:
    """With no region, the assertions contradict each other."""

    networks: tuple[Network, ...]
    sources: Integers  # for each declared input, its position in x
    mixed: Integers  # the positions in x that some condition compares with y
    regions: tuple[Region, ...]

    def assignment(
        self, declared: Sequence[float], y: Sequence[float]
    ) -> Iterator[tuple[Tensor, list[float]]]:
        """Each declared tensor with its values, given all the declared inputs and y."""
        inputs, outputs = iter(declared), iter(y)
        for network in self.networks:
            for tensor in *network.inputs, *network.hidden, *network.outputs:
                values = inputs if tensor in network.inputs else outputs
                yield tensor, [next(values) for _ in range(tensor.size)]
