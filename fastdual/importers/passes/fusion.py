"""Finds the layers that models and exporters spell out in several steps.

One relaxation of the whole is usually tighter than one of each part. Each rule gets the last node
of a formula, and gives the value that replaces it, or None. Reshapes are passed over, since they
keep the order of the entries. Only fixed numbers count as constants, and the arithmetic is exact,
so that constants which cancel cannot fake a match.
"""

import math
from fractions import Fraction
from typing import NamedTuple

import torch
from numpy.polynomial import Polynomial

from fastdual.graph.constants import literal
from fastdual.importers.lower import Value, elementwise, lowering, nonlinear
from fastdual.importers.passes.shortcuts import before_reshapes, places_read

# GELU is x·(1 + f(p(x)))/2 (Hendrycks and Gimpel, 2016). For each f, the layer's `approximate`
# and the coefficients of the polynomial p.
_ROOT = math.sqrt(2 / math.pi)
_FORMS = {
    "erf": ("none", [0, math.sqrt(0.5)]),
    "tanh": ("tanh", [0, _ROOT, 0, _ROOT * 0.044715]),
}
LONGEST_FORMULA = 8


class Line(NamedTuple):
    """slope·x + offset"""

    x: Value
    slope: Fraction
    offset: Fraction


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
    exponent = y.node.weights["exponent"] if y.is_op("power") else None
    is_cube = exponent is not None and exponent.is_always(3)
    is_arithmetic = step or is_cube or y.node.op in ("add", "product", "square")
    if not (depth and is_arithmetic and y.node.size == x.node.size):
        return None
    operands = [polynomial(source, x, depth - 1) for source in y.sources]
    first, last = operands[0], operands[-1]
    if first is None or last is None:
        return None
    if step:
        return first * step.slope + step.offset
    if is_cube:
        return first * first * first
    return first + last if y.node.op == "add" else first * last


def last_step(y: Value) -> Line | None:
    """What the node of y does, if it scales and shifts all entries alike."""
    weights = y.node.weights
    if y.node.op != "scale_shift" or not all(
        w.example.numel() == 1 and w.example.isfinite() and w.is_fixed for w in weights.values()
    ):
        return None
    numbers = {key: Fraction(w.example.item()) for key, w in weights.items()}
    slope, offset = numbers.get("scale", Fraction(1)), numbers.get("shift", Fraction(0))
    return Line(before_reshapes(y.sources[0]), slope, offset)


def rsqrt(y: Value) -> Value | None:
    root = before_reshapes(y.sources[0])
    if root.node.op != "sqrt":
        return None
    return elementwise("rsqrt", lowering.reshape(root.sources[0], y.shape))


def fewer_limits(y: Value) -> Value | None:
    """A clamp's limit at infinity is none, and a lower limit of 0 alone is a ReLU."""
    (x,), far = y.sources, {"low": -math.inf, "high": math.inf}
    limits = {key: w for key, w in y.node.weights.items() if not w.is_always(far[key])}
    if set(limits) == {"low"} and limits["low"].is_always(0):
        return lowering.relu(x)
    return nonlinear.clamp(x, limits.get("low"), limits.get("high"))


def gelu(y: Value, tolerance: float) -> Value | None:
    """Any multiple of GELU, in its exact form or in that with tanh."""
    for a, b in (y.sources, y.sources[::-1]):
        gate = lines(b)[-1]
        if not any(map(gate.x.is_op, _FORMS)) or abs(gate.slope) != abs(gate.offset):
            continue
        form, expected = _FORMS[gate.x.node.op]
        if gate.slope != gate.offset:  # Each f is odd, so 1 − f(−p) is the same gate.
            expected = [-coefficient for coefficient in expected]
        for x, slope, offset in lines(a):
            found = polynomial(gate.x.sources[0], x)
            if found is None or offset or len(found) != len(expected) or x.node.size != y.node.size:
                continue
            pairs = zip(found.coef, expected, strict=True)
            if all(math.isclose(ours, right, rel_tol=tolerance) for ours, right in pairs):
                fused = elementwise("gelu", lowering.reshape(x, y.shape), approximate=form)
                factor = float(2 * gate.offset * slope)
                return fused if factor == 1 else lowering.scale_shift(fused, literal(factor))
    return None


def gated(y: Value, tolerance: float) -> Value | None:
    """Any multiple of SiLU, Mish, Softsign or Hardswish, each of which is z times a gate of z."""
    for a, b in (y.sources, y.sources[::-1]):
        found = _gate(lines(b)[-1], tolerance)
        if found is None or not a.node.size == b.node.size == y.node.size:
            continue
        op, gate_input, height = found
        x, slope, offset = lines(a)[-1]
        inner, inner_slope, inner_offset = lines(gate_input.x)[-1]
        # The gate reads z = stretch·x + shift, and the other factor must be a multiple of that.
        stretch = gate_input.slope * inner_slope
        shift = gate_input.slope * inner_offset + gate_input.offset
        if inner.index == x.index and slope and stretch and shift * slope == offset * stretch:
            z = lowering.scaled(lowering.reshape(a, y.shape), float(stretch / slope))
            return lowering.scaled(elementwise(op, z), float(height * slope / stretch))
    return None


def _gate(gate: Line, tolerance: float) -> tuple[str, Line, Fraction] | None:
    """The op whose gate this is a multiple of, that op's input, and the multiple."""
    y = gate.x
    if not y.sources:
        return None
    z, slope, offset = lines(y.sources[0])[-1]
    one, zero = Fraction(1), Fraction(0)
    if y.is_op("clamp"):
        return _ramp(gate, tolerance)
    if gate.offset:
        return None
    if y.is_op("sigmoid"):
        return "silu", Line(z, slope, offset), gate.slope
    if y.is_op("reciprocal") and z.is_op("abs") and slope == offset == 1:
        return "softsign", Line(z.sources[0], one, zero), gate.slope
    # Beyond 20, a tanh hides torch's jump from every float64.
    is_softplus = z.is_op("softplus") and z.node.options["threshold"] >= 20
    if y.is_op("tanh") and is_softplus and (slope, offset) == (1, 0):
        return "mish", Line(z.sources[0], one, zero), gate.slope
    return None


def _ramp(gate: Line, tolerance: float) -> tuple[str, Line, Fraction] | None:
    """Hardswish's gate rises from 0 at −3 to 1 at 3."""
    limits = [gate.x.node.weights.get(key) for key in ("low", "high")]
    if not all(w and w.example.numel() == 1 and w.is_fixed for w in limits):
        return None
    low, high = (w.example.item() for w in limits if w)
    z, slope, offset = lines(gate.x.sources[0])[-1]
    bottom, top = (gate.slope * end + gate.offset for end in (low, high))
    ends = zip((offset - 3 * slope, offset + 3 * slope), (low, high), strict=True)
    fits = all(abs(ours - right) < tolerance * (high - low) for ours, right in ends)
    if fits and abs(bottom) < tolerance * abs(top):
        return "hardswish", Line(z, Fraction(1), Fraction(0)), Fraction(top)
    return None


def halved_gelu(y: Value) -> Value | None:
    """Where the ½ comes last, `gelu` has found twice a GELU in the step before."""
    *steps, (z, slope, offset) = lines(y)
    if len(steps) == 2 and z.node.op == "gelu" and (slope, offset) == (1, 0):
        return elementwise("gelu", lowering.reshape(z.sources[0], y.shape), **z.node.options)
    return None


def centre(y: Value) -> Value | None:
    """x − mean(x) over the last axis."""
    x = _before_centring(y, y.shape[-1])
    return x and y.builder.add("centre", [lowering.reshape(x, y.shape)], y.shape)


def normalisation(y: Value) -> Value | None:
    """d/√(mean(d²) + ε) over the last axes: RMSNorm, or LayerNorm if d is x − mean(x).

    As one layer it knows that no entry exceeds √n, which its parts do not.
    """
    for d, inverse in (y.sources, y.sources[::-1]):
        root, slope, offset = lines(inverse)[-1]
        if (root.node.op, slope, offset) != ("rsqrt", 1, 0) or d.shape != y.shape:
            continue
        total, share, eps = lines(root.sources[0])[-1]
        n = y.node.size // total.node.size
        squares = _summed_in_rows(total, n)
        if not (squares and squares.node.op == "square" and eps > 0 and float(share) == 1 / n):
            continue
        # A variance may subtract the mean for itself, so two nodes can hold d.
        both = [before_reshapes(z) for z in (d, squares.sources[0])]
        x, other = (_before_centring(z, n) or z for z in both)
        centred = x is not both[0]
        same = x.index == other.index and centred == (other is not both[1])
        if same and _is_one_for_each_row(inverse, y, n):
            view, axes = total.node.options["view"], total.node.options["axes"]
            x = lowering.reshape(x, view)
            return nonlinear.layer_norm(x, len(view) - axes[0], None, None, float(eps), centred)
    return None


def _before_centring(y: Value, n: int) -> Value | None:
    """x, if y is x minus the mean of each row of n entries."""
    if y.node.op == "centre" and y.node.shape[-1] == n:
        return before_reshapes(y.sources[0])
    if y.node.op != "add":
        return None
    x, spread = map(before_reshapes, y.sources)
    if spread.node.op != "gather" or (places := places_read(spread.node)) is None:
        return None
    total, share, offset = lines(spread.sources[0])[-1]
    summed = _summed_in_rows(total, n)
    if not (summed and summed.index == x.index and (float(share), offset) == (-1 / n, 0)):
        return None
    return x if torch.equal(places, torch.arange(len(places), device="cpu") // n) else None


def _summed_in_rows(total: Value, n: int) -> Value | None:
    """x, if `total` holds the sum of each n entries of x that follow one another."""
    if total.node.op != "sum":
        return None
    view, axes = total.node.options["view"], total.node.options["axes"]
    whole_rows = math.prod(view[axes[0] :]) == n == math.prod(view) // total.node.size
    return before_reshapes(total.sources[0]) if whole_rows else None


def _is_one_for_each_row(factor: Value, y: Value, n: int) -> bool:
    """Whether broadcasting to y repeats each entry of `factor` n times in a row."""
    pairs = zip(factor.shape, y.shape, strict=True)
    first = next((axis for axis, (one, many) in enumerate(pairs) if one != many), 0)
    return math.prod(factor.shape[first:]) == 1 and math.prod(y.shape[first:]) == n
