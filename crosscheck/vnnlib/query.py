"""A query as boxes of inputs, each with the bad outputs. It is satisfiable if one is reached."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Variable(NamedTuple):
    is_output: bool
    position: int  # row-major


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str | None  # the element type; version 1.0 has none
    shape: tuple[int, ...]
    line: int

    def element(self, position: int) -> str:
        if self.kind is None:
            return f"{self.name}_{position}"
        return f"{self.name}[{','.join(map(str, np.unravel_index(position, self.shape)))}]"


@dataclass(frozen=True, eq=False)
class Atom:
    """Σ factor·variable + constant ≤ 0, or < 0 if strict: on one input, or on outputs only."""

    terms: tuple[tuple[Variable, Fraction], ...]
    constant: Fraction
    strict: bool
    line: int

    @property
    def on_outputs(self) -> bool:
        return not self.terms or self.terms[0][0].is_output

    def holds(self, values: Sequence[float] | Sequence[str]) -> bool:
        total = sum((f * Fraction(values[v.position]) for v, f in self.terms), self.constant)
        return total < 0 if self.strict else total <= 0


@dataclass(frozen=True, eq=False)
class Region:
    """A box, and bad outputs y: those with rows[k]·y + offsets[k] ≤ 0 for all k of some case.

    `outer` encloses the exact box, for proofs, and `inner` lies inside it, for witnesses. Each is
    (2, inputs). `conditions` are the rows in exact numbers, and `limits` the box.
    """

    outer: Array
    inner: Array
    rows: Array
    offsets: Array
    cases: tuple[tuple[int, ...], ...]
    conditions: tuple[Atom, ...]
    limits: tuple[Atom, ...]

    def contains(self, x: Sequence[float]) -> bool:
        """A limit may hold for the float or for its printed decimal, since no float equals 0.1."""
        printed = [repr(value) for value in x]
        return all(atom.holds(x) or atom.holds(printed) for atom in self.limits)

    def is_bad(self, y: Sequence[float], case: int | None = None) -> bool:
        """Whether y meets that case, or any."""
        if not np.isfinite(y).all():
            return False
        cases = self.cases if case is None else [self.cases[case]]
        return any(all(self.conditions[row].holds(y) for row in rows) for rows in cases)


@dataclass(frozen=True, eq=False)
class Query:
    """`network` is None in version 1.0. With no region, the assertions contradict each other."""

    network: str | None
    input: Tensor
    output: Tensor
    regions: tuple[Region, ...]
