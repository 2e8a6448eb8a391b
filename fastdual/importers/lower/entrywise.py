"""The entrywise functions that both importers call, in terms of the graph's own.

They follow the conventions of `lowering`. A boolean that depends on the input is a value of 0 or 1.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from numpy import broadcast_shapes

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand, elementwise, scaled

# These powers have layers of their own, which need no search.
POWERS = {2: "square", -1: "reciprocal", 0.5: "sqrt", -0.5: "rsqrt"}


def line(x: Value, slope: float, offset: float) -> Value:
    return lowering.scale_shift(x, literal(float(slope)), literal(float(offset)))


def elu(x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    """scale·x above 0, and scale·alpha·(exp(input_scale·x) − 1) below."""
    if input_scale > 0:
        y = elementwise("elu", scaled(x, input_scale), alpha=float(alpha * input_scale))
        return scaled(y, scale / input_scale)
    growing = elementwise("exp", scaled(lowering.relu(scaled(x, -1)), -input_scale))
    return scaled(lowering.add(lowering.relu(x), line(growing, alpha, -alpha)), scale)


def celu(x: Value, alpha: float) -> Value:
    return elu(x, alpha, input_scale=1 / alpha)


def softplus(x: Value, beta: float = 1, threshold: float = math.inf) -> Value:
    if beta == 0:
        raise UnsupportedError("a softplus with beta=0, which divides by zero")
    return scaled(elementwise("softplus", scaled(x, beta), threshold=float(threshold)), 1 / beta)


def shrink(x: Value, threshold: float, bias: float) -> Value:
    """Where it is continuous it has a layer that the MILP takes too."""
    if not threshold >= 0:
        raise UnsupportedError(f"shrinking with the threshold {threshold}, which is below 0")
    if bias == threshold:
        return elementwise("softshrink", x, threshold=float(threshold))
    return elementwise("shrink", x, threshold=float(threshold), bias=float(bias))


def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        if isinstance(base, Value):
            return elementwise("exp", lowering.multiply(exponent, elementwise("log", base)))
        if not (base.example.is_floating_point() and (base.example > 0).all()):
            raise UnsupportedError("an activation as the exponent, but of a float above 0")
        return elementwise("exp", lowering.multiply(exponent, derive(torch.log, base)))
    assert isinstance(base, Value)
    x = lowering.expand(base, broadcast_shapes(base.shape, exponent.shape))
    first = float(exponent.example.flatten()[0])
    if not exponent.is_always(first):
        return elementwise("power", x, {"exponent": exponent})
    if first in POWERS:
        return elementwise(POWERS[first], x)
    if first in (0, 1):
        return x if first else line(x, 0, 1)
    return elementwise("power", x, {"exponent": literal(first)})


def negation(mask: Operand) -> Operand:
    return line(mask, -1, 1) if isinstance(mask, Value) else derive(torch.logical_not, mask)


def either(a: Operand, b: Operand) -> Operand:
    return negation(lowering.multiply(negation(a), negation(b)))


def greater(a: Operand, b: Operand) -> Value:
    return elementwise("step", _difference(a, b))


def differs(a: Operand, b: Operand) -> Value:
    return elementwise("abs", elementwise("sign", _difference(a, b)))


def _difference(a: Operand, b: Operand) -> Value:
    """Subtracting 0 would cost a box that ends at 0 its exact end."""
    if isinstance(a, Value) and isinstance(b, Constant) and b.is_always(0):
        return lowering.expand(a, broadcast_shapes(a.shape, b.shape))
    return lowering.subtract(a, b)


def where(mask: Operand, a: Operand, b: Operand) -> Value:
    """Under a mask that depends on the input, both branches must be finite everywhere."""
    if isinstance(mask, Constant):
        return lowering.where(mask, a, b)
    if isinstance(a, Value) and isinstance(b, Value):
        # The box of a − b knows how the two move together.
        return lowering.add(b, lowering.multiply(mask, lowering.subtract(a, b)))
    if not all(x.example.isfinite().all() for x in (a, b) if isinstance(x, Constant)):
        raise UnsupportedError("an infinite fill under a mask that depends on the input")
    return lowering.add(lowering.multiply(mask, a), lowering.multiply(negation(mask), b))


def quantised(x: Value, scale: Constant, zero: Constant, least: int, most: int) -> Value:
    """round(x/scale) + zero, kept within [least, most]. A half goes to the even neighbour."""
    zero = lowering.floating(zero)
    limits = {"low": derive(lambda z: least - z, zero), "high": derive(lambda z: most - z, zero)}
    # Clamping first leaves the jumps a narrower box.
    steps = elementwise("round", elementwise("clamp", lowering.divide(x, scale), limits))
    return lowering.add(steps, zero)


def dequantised(steps: Value, scale: Constant, zero: Constant) -> Value:
    return lowering.multiply(lowering.subtract(steps, lowering.floating(zero)), scale)


_PLAIN = """
    abs acosh asin asinh atan atanh cos cosh erf exp log mish reciprocal relu sigmoid
    sin sinh sqrt tan tanh
    """
# Functions of one activation and nothing else, whose names in torch and ONNX differ only in case.
CURVES: dict[str, Callable[[Value], Value]] = {
    **{op: partial(elementwise, op) for op in _PLAIN.split()},
    "acos": lambda x: line(elementwise("asin", x), -1, math.pi / 2),
    # The standard has no Erfc, but Keras writes one for its exact GELU.
    "erfc": lambda x: line(elementwise("erf", x), -1, 1),
    "expm1": lambda x: line(elementwise("exp", x), 1, -1),
    "log1p": lambda x: elementwise("log", line(x, 1, 1)),
}
STAIRS: dict[str, Callable[[Value], Value]] = {
    op: partial(elementwise, op) for op in ("ceil", "floor", "round", "sign")
}
COMPARISONS: dict[str, Callable[[Operand, Operand], Operand]] = {
    "gt": greater,
    "lt": lambda a, b: greater(b, a),
    "ge": lambda a, b: negation(greater(b, a)),
    "le": lambda a, b: negation(greater(a, b)),
    "ne": differs,
    "eq": lambda a, b: negation(differs(a, b)),
}
