"""An assertion as a disjunction of conjunctions of linear inequalities, with exact numbers."""

import itertools
import math
import re
from collections.abc import Sequence
from fractions import Fraction

from crosscheck.vnnlib.declarations import Declarations
from crosscheck.vnnlib.query import Atom, Variable
from crosscheck.vnnlib.syntax import Form, QueryError, Word, shown

MAX_DISJUNCTS = 10_000
MAX_ATOMS = 2_000_000  # in all disjuncts together
MAX_BITS = 4096  # of a numerator or a denominator

Disjuncts = list[tuple[Atom, ...]]
Linear = dict[Variable | None, Fraction]  # the constant is under None

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE]([-+]?[0-9]+))?")
# For left − right: alternatives, each a list of (sign, strict) that mean sign·difference ≤ or < 0.
_COMPARISONS = {
    "<=": [[(1, False)]],
    "<": [[(1, True)]],
    ">=": [[(-1, False)]],
    ">": [[(-1, True)]],
    "==": [[(1, False), (-1, False)]],
    "=": [[(1, False), (-1, False)]],
    "!=": [[(1, True)], [(-1, True)]],
}


def disjuncts(item: Word | Form, names: Declarations) -> Disjuncts:
    if isinstance(item, Word) or item.head not in ("and", "or", *_COMPARISONS):
        raise QueryError(
            item.line,
            f"{shown(item)} is not supported as a condition; use and, or, <, <=, >, >=, == or !=",
        )
    if item.head in _COMPARISONS:
        return _comparison(item, names)
    if not item.items:
        raise QueryError(item.line, f"'{item.head}' has nothing to join")
    parts: list[Disjuncts] = []
    count, atoms = int(item.head == "and"), 0
    for part in (disjuncts(inner, names) for inner in item.items):
        count = count * len(part) if item.head == "and" else count + len(part)
        atoms += sum(map(len, part))
        _require_few(item.line, count, atoms)
        parts.append(part)
    return conjoined(item.line, parts) if item.head == "and" else [*itertools.chain(*parts)]


def conjoined(line: int, parts: Sequence[Disjuncts]) -> Disjuncts:
    """The "and" of formulas in disjunctive normal form, multiplied out into that form."""
    if not all(parts):
        return []
    count = math.prod(map(len, parts))
    _require_few(line, count, sum(sum(map(len, part)) * count // len(part) for part in parts))
    shared = tuple(atom for part in parts if len(part) == 1 for atom in part[0])
    choices = itertools.product(*(part for part in parts if len(part) > 1))
    return [shared + tuple(itertools.chain(*choice)) for choice in choices]


def _require_few(line: int, count: int, atoms: int) -> None:
    if count > MAX_DISJUNCTS or atoms > MAX_ATOMS:
        raise QueryError(
            line,
            f"multiplied out, the query has more than {MAX_DISJUNCTS:,} disjuncts or "
            f"{MAX_ATOMS:,} comparisons; split it into several queries",
        )


def _comparison(form: Form, names: Declarations) -> Disjuncts:
    if len(form.items) != 2:
        raise QueryError(form.line, f"'{form.head}' takes two terms, not {len(form.items)}")
    difference = _linear(Form(form.line, "-", form.items), names)
    constant = difference.pop(None, Fraction(0))
    terms = [(variable, factor) for variable, factor in difference.items() if variable and factor]
    if len(terms) > 1 and not all(variable.is_output for variable, _ in terms):
        raise QueryError(
            form.line,
            f"this '{form.head}' couples an input with another variable, which is not supported; "
            "bound each input by numbers",
        )
    found = [
        tuple(
            Atom(tuple((v, sign * f) for v, f in terms), sign * constant, strict, form.line)
            for sign, strict in alternative
        )
        for alternative in _COMPARISONS[form.head]
    ]
    if terms:
        return found
    # A comparison of numbers is true, which is one empty conjunction, or false, which is none.
    return [() for atoms in found if all(atom.holds([]) for atom in atoms)]


def _linear(item: Word | Form, names: Declarations) -> Linear:
    if isinstance(item, Word):
        number = _NUMBER.fullmatch(item.text)
        if number is None:
            return {names.variable(item): Fraction(1)}
        if abs(int(number[1] or 0)) > 400:
            raise QueryError(item.line, f"{shown(item)} is outside the range of float64")
        return {None: _checked(item, Fraction(item.text))}
    if item.head not in ("+", "-", "*") or not item.items:
        raise QueryError(
            item.line, f"{shown(item)} is not supported as a term; use +, - or * with arguments"
        )
    total, *others = (_linear(inner, names) for inner in item.items)
    if item.head == "-" and not others:
        total, others = {}, [total]
    for other in others:
        if item.head == "*":
            total = _product(item, total, other)
            continue
        for key, value in other.items():
            value = -value if item.head == "-" else value
            total[key] = _checked(item, total[key] + value) if key in total else value
    return total


def _product(form: Form, left: Linear, right: Linear) -> Linear:
    if any(right):
        left, right = right, left
    if any(right):
        raise QueryError(form.line, "'*' of two variables is not supported; keep the query linear")
    return {key: _checked(form, value * right[None]) for key, value in left.items()}


def _checked(item: Word | Form, value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise QueryError(item.line, f"a number here takes more than {MAX_BITS} bits; round it")
    return value
