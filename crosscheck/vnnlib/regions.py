"""Groups a query's disjuncts by their inputs: a box, and any constraints within it."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from crosscheck.vnnlib.boxes import complete, is_ruled_out, rounded
from crosscheck.vnnlib.comparisons import Comparisons, Inequalities
from crosscheck.vnnlib.conditions import conditions_of, require_room, shared_inputs
from crosscheck.vnnlib.formula import Disjuncts
from crosscheck.vnnlib.numbers import Array, Integers, Numbers
from crosscheck.vnnlib.query import NO_END, Conditions, Network, Query, Region
from crosscheck.vnnlib.syntax import QueryError


def query_of(
    networks: tuple[Network, ...],
    table: Comparisons,
    shared: Sequence[range],
    alternatives: Disjuncts,
    line: int,
) -> Query:
    """`shared` holds in every alternative. Regions with an empty box are left out."""
    inputs = sum(tensor.size for network in networks for tensor in network.inputs)
    outputs = sum(tensor.size for one in networks for tensor in (*one.hidden, *one.outputs))
    # Disjunct 0 is what all share. The last holds only 0 ≤ 1, for cases with no other condition.
    disjuncts = [shared, *alternatives, [table.add("<=", {}, Fraction(1))]]
    numbers, ranks = Numbers.ranked(table.numbers)
    sources, given = shared_inputs(table.inequalities(disjuncts, ranks), inputs)
    is_bound = (given.left >= 0) & (given.left & 1 == 0) & (given.other < 0)
    others = given.pick(~is_bound)
    on_inputs, on_outputs, mixed, is_constraint, is_in_case = conditions_of(
        others, table.sums, numbers, sources, outputs, line
    )
    ends, box_of = _boxes(given.pick(is_bound), sources, len(alternatives), line)
    common, *constraints, _ = _by_disjunct(others.disjunct[is_constraint], len(disjuncts))
    everywhere, *cases, always = _by_disjunct(others.disjunct[is_in_case], len(disjuncts))
    longest = len(everywhere) + max(map(len, cases), default=0)
    require_room(line, 2 * ends.size + len(cases) * longest)

    is_empty = (ends.sum(1) < 0).any(1).tolist()
    meanings = _meanings(on_inputs)
    groups: dict[tuple, tuple[int, tuple[int, ...], list[tuple[int, ...]]]] = {}
    for box, own, case in zip(box_of, constraints, cases, strict=True):
        if not is_empty[box]:
            key = box, own and frozenset(meanings[k] for k in own)
            groups.setdefault(key, (box, own, []))[2].append(everywhere + case or always)
    most = on_inputs.are_few * (len(common) + max(map(len, constraints), default=0))
    require_room(line, len(groups) * (4 + most) * ends.shape[2])

    ends = ends[[box for box, _, _ in groups.values()]]
    outer, inner = rounded(ends, numbers)
    regions = [
        Region(outer[k], inner[k], ends[k], common + own, conjunctions, on_inputs, on_outputs)
        for k, (_, own, conjunctions) in enumerate(groups.values())
    ]
    unbounded, kept = set(np.flatnonzero(np.isinf(outer).any((1, 2))).tolist()), []
    for number, region in enumerate(regions):
        exact = [on_inputs[k] for k in region.constraints]
        if number in unbounded:
            complete(region.outer, region.inner, exact)
            if (region.outer[0] > region.outer[1]).any():
                continue
            _require_bounded(region.outer, networks, sources)
        if not (exact and is_ruled_out(region.outer, exact)):
            kept.append(region)
    return Query(networks, sources, mixed, tuple(kept))


def _boxes(
    bounds: Inequalities, sources: Integers, count: int, line: int
) -> tuple[Integers, list[int]]:
    """The ends of some boxes as (boxes, 2, inputs), and the first box that each alternative has."""
    size = int(sources.max()) + 1
    places = sources.astype(np.int32)[bounds.left >> 1] + np.int32(size) * (bounds.sign > 0)
    codes = 2 * bounds.number * bounds.sign - bounds.strict
    starts = bounds.disjunct.searchsorted(np.arange(1, count + 2))
    common = np.full(2 * size, NO_END, np.int32)
    np.minimum.at(common, places[: starts[0]], codes[: starts[0]])
    # Alternatives that write their bounds alike are found first, since each box takes room.
    pairs = np.column_stack([places, codes]).astype(np.int32, copy=False).tobytes()
    written: dict[bytes, int] = {}
    spans = itertools.pairwise((8 * starts).tolist())
    box_of = np.array([written.setdefault(pairs[a:b], len(written)) for a, b in spans], int)
    require_room(line, 4 * size * len(written))
    ends, own = np.tile(common, len(written)), slice(starts[0], None)
    np.minimum.at(ends, 2 * size * box_of[bounds.disjunct[own] - 1] + places[own], codes[own])
    ends = ends.reshape(-1, 2, size)
    equal: dict[bytes, int] = {}
    firsts = np.array([equal.setdefault(box.tobytes(), k) for k, box in enumerate(ends)], int)
    return ends, firsts[box_of].tolist()


def _by_disjunct(owners: Integers, count: int) -> list[tuple[int, ...]]:
    """The positions at which each disjunct appears among the owners, which are in order."""
    positions = tuple(range(len(owners)))
    starts = owners.searchsorted(np.arange(count + 1)).tolist()
    return [positions[start:end] for start, end in itertools.pairwise(starts)]


def _meanings(conditions: Conditions) -> list[tuple]:
    columns = conditions.row, conditions.sign, conditions.rank, conditions.strict
    return [*zip(*(column.tolist() for column in columns), strict=True)]


def _require_bounded(outer: Array, networks: Sequence[Network], sources: Integers) -> None:
    for side, position in np.argwhere(np.isinf(outer[:, sources]))[:1].tolist():
        for tensor in (tensor for network in networks for tensor in network.inputs):
            if position < tensor.size:
                raise QueryError(
                    tensor.line,
                    f"{tensor.element(position)} has no {('lower', 'upper')[side]} bound; "
                    "bound every input on both sides",
                )
            position -= tensor.size
