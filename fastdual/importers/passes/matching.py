"""Reads formulas off the nodes before a value. Only fixed numbers count as their constants.

Reshapes are passed over, since they keep the order of the entries. The arithmetic is exact, so
that constants which cancel cannot fake a match.
"""

from fractions import Fraction
from typing import NamedTuple

from numpy.polynomial import Polynomial

from fastdual.importers.lower import Value
from fastdual.importers.lower.recipes import is_fixed

LONGEST_FORMULA = 8


class Line(NamedTuple):
    """slope·x + offset"""

    x: Value
    slope: Fraction
    offset: Fraction


def before_reshapes(y: Value) -> Value:
    return before_reshapes(y.sources[0]) if y.node.op == "reshape" else y


def lines(y: Value) -> list[Line]:
    """y as a line in each value that it is only scaled and shifted from, the nearest first."""
    found = [Line(before_reshapes(y), Fraction(1), Fraction(0))]
    while step := last_step(found[-1].x):
        _, slope, offset = found[-1]
        found.append(Line(step.x, slope * step.slope, slope * step.offset + offset))
    return found


def polynomial(y: Value, x: Value, depth: int = LONGEST_FORMULA) -> Polynomial | None:
    """Each entry of y as a polynomial in that entry of x, if a short formula makes it so."""
    y = before_reshapes(y)
    if y.index == x.index:
        return Polynomial([Fraction(0), Fraction(1)])
    step = last_step(y)
    is_arithmetic = step or y.node.op in ("add", "product", "square")
    if not (depth and is_arithmetic and y.node.size == x.node.size):
        return None
    operands = [polynomial(source, x, depth - 1) for source in y.sources]
    first, last = operands[0], operands[-1]
    if first is None or last is None:
        return None
    if step:
        return first * step.slope + step.offset
    return first + last if y.node.op == "add" else first * last


def last_step(y: Value) -> Line | None:
    """What the node of y does, if it scales and shifts all entries alike."""
    weights = y.node.weights
    if y.node.op != "scale_shift" or not all(
        w.example.numel() == 1 and w.example.isfinite() and is_fixed(w) for w in weights.values()
    ):
        return None
    numbers = {key: Fraction(w.example.item()) for key, w in weights.items()}
    slope, offset = numbers.get("scale", Fraction(1)), numbers.get("shift", Fraction(0))
    return Line(before_reshapes(y.sources[0]), slope, offset)
