"""The inequalities that are no bound on one input: equal inputs, constraints and cases."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosscheck.vnnlib.comparisons import Inequalities, Terms
from crosscheck.vnnlib.numbers import Integers, Numbers
from crosscheck.vnnlib.query import Conditions, Variable
from crosscheck.vnnlib.syntax import QueryError

MAX_NUMBERS = 1 << 26  # in all boxes, rows and cases together


def require_room(line: int, numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise QueryError(line, f"the query needs more than {MAX_NUMBERS:,} numbers; split it")


def shared_inputs(given: Inequalities, size: int) -> tuple[Integers, Inequalities]:
    """Each input's position in x, and the inequalities that this leaves.

    Inputs are one if the assertions that hold in every disjunct put each at most the other.
    """
    are_inputs = (given.left >= 0) & (given.other >= 0) & ((given.left | given.other) & 1 == 0)
    chosen = np.flatnonzero(are_inputs & ~given.strict & (given.disjunct == 0))
    if not len(chosen):
        return np.arange(size), given
    from scipy.sparse import coo_array, csgraph  # slow to load, and seldom needed

    pairs = np.stack([given.left[chosen], given.other[chosen]]) >> 1
    smaller, larger = np.where(given.sign[chosen] > 0, pairs, pairs[::-1])
    order = coo_array((np.ones(len(chosen)), (smaller, larger)), (size, size))
    labels = csgraph.connected_components(order, connection="strong")[1]
    # x keeps the order of the declarations.
    sources = np.unique(labels, return_index=True)[1].argsort().argsort()[labels]
    is_left = np.ones(len(given.left), bool)
    is_left[chosen] = sources[smaller] != sources[larger]
    return sources, given.pick(is_left)


class Sorted(NamedTuple):
    on_inputs: Conditions
    on_outputs: Conditions
    mixed: Integers
    is_constraint: NDArray[np.bool_]  # whether each inequality is in the first
    is_in_case: NDArray[np.bool_]  # and in the second


def conditions_of(
    given: Inequalities,
    sums: Sequence[Terms],
    numbers: Numbers,
    sources: Integers,
    outputs: int,
    line: int,
) -> Sorted:
    """Those on x alone are constraints. If these are too many, they also join the cases."""
    keys = (given.left.astype(np.int64) << 32) + 2 * (given.other.astype(np.int64) + 1)
    _, firsts, side_of = np.unique(keys + (given.sign > 0), return_index=True, return_inverse=True)
    columns = (column[firsts].tolist() for column in (given.left, given.other, given.sign))
    sides = [_terms(sums, sources, *side) for side in zip(*columns, strict=True)]
    on_x = np.array([bool(terms) and not any(v & 1 for v in terms) for terms in sides], bool)

    def table(is_own: NDArray[np.bool_], places: dict[Variable, int], width: int) -> Conditions:
        row_of: dict[tuple[tuple[int, Fraction], ...], int] = {}
        row = np.zeros(len(sides), int)
        for side in np.flatnonzero(is_own).tolist():
            terms = tuple(sorted((places.get(v, v >> 1), f) for v, f in sides[side].items()))
            row[side] = row_of.setdefault(terms, len(row_of))
        require_room(line, len(row_of) * width)
        rows = np.zeros((len(row_of), width))
        for number, terms in enumerate(row_of):
            for position, factor in terms:
                rows[number, position] = factor
        own = given.pick(is_own[side_of])
        row = row[side_of[is_own[side_of]]]
        return Conditions([*row_of], rows, numbers, row, own.sign, own.number, own.strict)

    on_inputs = table(on_x, {}, int(sources.max()) + 1)
    in_cases = ~(on_x & on_inputs.are_few)
    mixed = sorted({v >> 1 for k in np.flatnonzero(in_cases) for v in sides[k] if not v & 1})
    after_y = {2 * position: outputs + k for k, position in enumerate(mixed)}
    on_outputs = table(in_cases, after_y, outputs + len(mixed))
    return Sorted(on_inputs, on_outputs, np.array(mixed, int), on_x[side_of], in_cases[side_of])


def _terms(sums: Sequence[Terms], sources: Integers, left: int, other: int, sign: int) -> Terms:
    """sign·(left − other), with the inputs numbered as in x."""
    written = sums[~left].items() if left < 0 else [(left, 1), *[(other, -1)] * (other >= 0)]
    terms: dict = defaultdict(int)
    for variable, factor in written:
        terms[variable if variable & 1 else 2 * sources.item(variable >> 1)] += sign * factor
    return {variable: factor for variable, factor in terms.items() if factor}
