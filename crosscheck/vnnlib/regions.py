"""Groups a query's disjuncts by their box, and rounds exact numbers to floats on the safe side."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np

from crosscheck.vnnlib.formula import Disjuncts
from crosscheck.vnnlib.query import Array, Atom, Region, Tensor
from crosscheck.vnnlib.syntax import QueryError

MAX_NUMBERS = 1 << 24  # in all boxes, rows and cases together
_LARGEST, _SMALLEST = Fraction(10**300), Fraction(1, 10**300)
_ALWAYS = Atom((), Fraction(-1), False, 0)

# By (side, input): the tightest bound, with lower ends negated, and whether it may be attained.
Ends = dict[tuple[int, int], tuple[Fraction, bool]]


def regions_of(
    shared: Sequence[Atom], alternatives: Disjuncts, inputs: Tensor, outputs: Tensor, line: int
) -> tuple[Region, ...]:
    """`shared` holds in every alternative. Regions with an empty box are left out."""
    limits = tuple(atom for atom in shared if not atom.on_outputs)
    conditions = tuple(atom for atom in shared if atom.on_outputs)
    groups: dict[tuple[Atom, ...], Disjuncts] = {}
    for atoms in alternatives:
        cases = groups.setdefault(tuple(atom for atom in atoms if not atom.on_outputs), [])
        cases.append(tuple(atom for atom in atoms if atom.on_outputs))
    size, width = math.prod(inputs.shape), math.prod(outputs.shape)
    numbers = sum(
        4 * size
        + len(limits)
        + width * (len(conditions) + len({atom for case in cases for atom in case}))
        + len(cases) * (len(conditions) + max(map(len, cases)))
        for cases in groups.values()
    )
    if numbers > MAX_NUMBERS:
        raise QueryError(line, f"the query needs more than {MAX_NUMBERS:,} numbers; split it")
    common = _ends(limits, {})
    if _is_empty(common, {}):
        return ()
    unbounded = np.full((2, 2, size), np.inf)
    common_box = _rounded(common, unbounded)
    # Groups whose limits are written differently but give the same box become one region.
    merged: dict[frozenset, tuple[tuple[Atom, ...], Ends, Disjuncts]] = {}
    for own, cases in groups.items():
        ends = _ends(own, common)
        if not _is_empty(ends, common):
            _, _, all_cases = merged.setdefault(frozenset(ends.items()), (own, ends, []))
            all_cases.extend(cases)
    return tuple(
        _region(
            _box(_rounded(ends, common_box), inputs),
            limits + own,
            [conditions + case or (_ALWAYS,) for case in cases],
            width,
        )
        for own, ends, cases in merged.values()
    )


def _ends(limits: Iterable[Atom], known: Ends) -> Ends:
    """The ends that these limits name, each at least as tight as its `known` one."""
    ends: Ends = {}
    for atom in limits:
        ((variable, factor),) = atom.terms
        key, end = (int(factor > 0), variable.position), -atom.constant / abs(factor)
        if abs(end) > _LARGEST:
            raise QueryError(atom.line, "this bound is beyond 1e300; rescale the input")
        new = end, not atom.strict
        ends[key] = min(new, ends.get(key) or known.get(key, new))
    return ends


def _is_empty(ends: Ends, known: Ends) -> bool:
    for (side, position), (end, closed) in ends.items():
        if other := ends.get((1 - side, position)) or known.get((1 - side, position)):
            width = end + other[0]
            if width < 0 or (width == 0 and not (closed and other[1])):
                return True
    return False


def _rounded(ends: Ends, base: Array) -> Array:
    """`base` with these ends rounded outward and inward: (outer or inner, side, input)."""
    box = base.copy()
    for (side, position), (end, closed) in ends.items():
        near = float(end)
        error = Fraction(near) - end
        outer = near if error >= 0 else math.nextafter(near, math.inf)
        inner = near if error < 0 or (error == 0 and closed) else math.nextafter(near, -math.inf)
        box[:, side, position] = outer, inner
    return box


def _box(ends: Array, inputs: Tensor) -> Array:
    """Refuses an unbounded input, and undoes the negation of the lower ends."""
    if np.isinf(ends[0]).any():
        side, position = np.argwhere(np.isinf(ends[0]))[0].tolist()
        raise QueryError(
            inputs.line,
            f"{inputs.element(position)} has no {('lower', 'upper')[side]} bound; "
            "bound every input on both sides",
        )
    return ends * np.array([[-1.0], [1.0]]) + 0.0


def _region(box: Array, limits: tuple[Atom, ...], cases: Disjuncts, width: int) -> Region:
    outer, inner = box
    # Where no float lies inside, the witness takes the one that is printed like the bound.
    gaps = inner[0] > inner[1]
    for atom in limits if gaps.any() else ():
        ((variable, factor),) = atom.terms
        at, near = variable.position, float(-atom.constant / factor)
        if gaps[at] and outer[0, at] <= near <= outer[1, at]:
            inner[:, at] = near
    distinct = dict.fromkeys(atom for case in cases for atom in case)
    row_of = {atom: row for row, atom in enumerate(distinct)}
    rows, offsets = np.zeros((len(row_of), width)), np.zeros(len(row_of))
    for atom, row in row_of.items():
        offsets[row] = _float(atom.constant, atom)
        for variable, factor in atom.terms:
            rows[row, variable.position] = _float(factor, atom)
    indices = tuple(tuple(row_of[atom] for atom in case) for case in cases)
    return Region(outer, inner, rows, offsets, indices, tuple(row_of), limits)


def _float(value: Fraction, atom: Atom) -> float:
    if value and not _SMALLEST <= abs(value) <= _LARGEST:
        raise QueryError(atom.line, "a coefficient is outside 1e-300 to 1e300; rescale it")
    return float(value)
