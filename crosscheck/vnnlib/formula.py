"""An assertion as a disjunction of conjunctions of linear comparisons, with exact numbers."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

from crosscheck.vnnlib.comparisons import RELATIONS, Comparisons
from crosscheck.vnnlib.declarations import Declarations
from crosscheck.vnnlib.query import Variable
from crosscheck.vnnlib.syntax import Form, Item, QueryError, Stretch, Word, shown

MAX_DISJUNCTS = 100_000
MAX_COMPARISONS = 20_000_000  # in all disjuncts together
MAX_BITS = 4096  # of a numerator or a denominator
_LARGEST, _SMALLEST = Fraction(10**300), Fraction(1, 10**300)

Disjuncts = list[tuple[range, ...]]  # each as places in the table of comparisons
Linear = dict[Variable | None, Fraction]  # the constant is under None

_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE]([-+]?[0-9]+))?")
_PLAIN_CONDITION = re.compile(r"\(and(?:[^)]*+\))+?\s*+\)|\([^)]*+\)")
_MIRRORED = str.maketrans("<>", "><")


def disjuncts(item: Item, names: Declarations, table: Comparisons) -> Disjuncts:
    if not isinstance(item, Form) or item.head not in ("and", "or", "!=", *RELATIONS):
        raise QueryError(
            item.line,
            f"{shown(item)} is not supported as a condition; use and, or, <, <=, >, >=, == or !=",
        )
    if item.head not in ("and", "or"):
        return _comparison(item, names, table)
    if not item.items:
        raise QueryError(item.line, f"'{item.head}' has nothing to join")
    parts: list[Disjuncts] = []
    count, comparisons = int(item.head == "and"), 0
    for part in _parts(item.head, item.items, names, table):
        count = count * len(part) if item.head == "and" else count + len(part)
        comparisons += _size(part)
        _require_few(item.line, count, comparisons)
        parts.append(part)
    return conjoined(item.line, parts) if item.head == "and" else [*itertools.chain(*parts)]


def _parts(
    joint: str, items: Iterable[Item], names: Declarations, table: Comparisons
) -> Iterator[Disjuncts]:
    for item in items:
        if not isinstance(item, Stretch):
            yield disjuncts(item, names, table)
        elif (places := table.add_in_bulk(item.text, names.variables)) is None:
            yield from _parts(joint, item.forms(), names, table)
        elif joint == "and":
            yield [(places,)]
        else:
            # An `and` has one opening parenthesis more than it has comparisons.
            counts = (max(1, text.count("(") - 1) for text in _PLAIN_CONDITION.findall(item.text))
            ends = itertools.accumulate(counts, initial=places.start)
            yield [(range(start, end),) for start, end in itertools.pairwise(ends)]


def conjoined(line: int, parts: Sequence[Disjuncts]) -> Disjuncts:
    """The "and" of formulas in disjunctive normal form, multiplied out into that form."""
    if not all(parts):
        return []
    count = math.prod(map(len, parts))
    _require_few(line, count, sum(_size(part) * count // len(part) for part in parts))
    shared = tuple(span for part in parts if len(part) == 1 for span in part[0])
    choices = itertools.product(*(part for part in parts if len(part) > 1))
    return [shared + tuple(itertools.chain(*choice)) for choice in choices]


def _size(formula: Disjuncts) -> int:
    return sum(map(len, itertools.chain.from_iterable(formula)))


def _require_few(line: int, count: int, comparisons: int) -> None:
    if count > MAX_DISJUNCTS or comparisons > MAX_COMPARISONS:
        raise QueryError(
            line,
            f"multiplied out, the query has more than {MAX_DISJUNCTS:,} disjuncts or "
            f"{MAX_COMPARISONS:,} comparisons; split it into several queries",
        )


def _comparison(form: Form, names: Declarations, table: Comparisons) -> Disjuncts:
    if len(form.items) != 2:
        raise QueryError(form.line, f"'{form.head}' takes two terms, not {len(form.items)}")
    difference = _linear(Form(form.line, "-", form.items), names)
    number = -difference.pop(None, Fraction(0))
    terms = {variable: f for variable, f in difference.items() if variable is not None and f}
    relations = ["<", ">"] if form.head == "!=" else [form.head]
    if not terms:
        # A comparison of numbers is true, which is one empty conjunction, or false, which is none.
        truth = "<" if number > 0 else ">" if number < 0 else "="
        return [() for relation in relations if truth in relation]
    (first, factor), *others = terms.items()
    right: Variable | Fraction
    if not others and not first & 1:
        right = number / factor
        if abs(right) > _LARGEST:
            raise QueryError(form.line, "this bound is beyond 1e300; rescale the input")
    elif [f for _, f in others] == [-factor] and not (number or (first | others[0][0]) & 1):
        right = others[0][0]  # Two inputs are compared, and may turn out to be one.
    elif all(_SMALLEST <= abs(f) <= _LARGEST for f in (number, *terms.values()) if f):
        return [(table.add(relation, terms, number),) for relation in relations]
    else:
        raise QueryError(form.line, "a coefficient is outside 1e-300 to 1e300; rescale it")
    if factor < 0:
        relations = [relation.translate(_MIRRORED) for relation in relations]
    return [(table.add(relation, first, right),) for relation in relations]


def _linear(item: Item, names: Declarations) -> Linear:
    if isinstance(item, Word):
        number = _NUMBER.fullmatch(item.text)
        if number is None:
            return {names.variable(item): Fraction(1)}
        if abs(int(number[1] or 0)) > 400:
            raise QueryError(item.line, f"{shown(item)} is outside the range of float64")
        return {None: _checked(item, Fraction(item.text))}
    if isinstance(item, Stretch) or item.head not in ("+", "-", "*") or not item.items:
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
    if right.keys() != {None}:
        left, right = right, left
    if right.keys() != {None}:
        raise QueryError(form.line, "'*' of two variables is not supported; keep the query linear")
    return {key: _checked(form, value * right[None]) for key, value in left.items()}


def _checked(item: Item, value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise QueryError(item.line, f"a number here takes more than {MAX_BITS} bits; round it")
    return value
