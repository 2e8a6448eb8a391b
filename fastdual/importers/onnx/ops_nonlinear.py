"""Lowerings of ONNX's entrywise nonlinear ops, and of its normalisations."""

import math
from collections.abc import Callable
from functools import reduce

import torch

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.lower.nonlinear import elementwise
from fastdual.importers.lower.spatial import per_channel
from fastdual.importers.onnx import patterns
from fastdual.importers.onnx.call import Call, Lowering
from fastdual.importers.onnx.ops_layout import axis_of

# No layer has this op. It holds the place of an Erf until the rest of its GELU is read.
LONE_ERF = "lone_erf"


def entrywise(op: str) -> Lowering:
    return lambda call: elementwise(op, call.x)


def leaky_relu(call: Call) -> Value:
    return elementwise("leaky_relu", call.x, {"slope": literal(call.attributes["alpha"])})


def prelu(call: Call) -> Value:
    return elementwise("leaky_relu", call.x, {"slope": call.constant(1)})


def gelu(call: Call) -> Value:
    form = call.attributes.get("approximate", "none")
    if form not in ("none", "tanh"):
        raise ValueError(f"approximate is '{form}'")
    return elementwise("gelu", call.x, approximate=form)


def hard_sigmoid(call: Call) -> Value:
    return _ramp(call.x, call.attributes["alpha"], call.attributes["beta"])


def hard_swish(call: Call) -> Value:
    return lowering.multiply(call.x, _ramp(call.x, 1 / 6, 0.5))


def _ramp(x: Value, slope: float, offset: float) -> Value:
    line = lowering.scale_shift(x, literal(slope), literal(offset))
    return nonlinear.clamp(line, literal(0.0), literal(1.0))


def clip(call: Call) -> Value:
    low, high = (
        call.operands.get(position) or literal(call.attributes.get(name, far))
        for position, name, far in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    x = lowering.as_value(call.builder, call.operands[0])
    if isinstance(low, Value) or isinstance(high, Value):
        return _least(_greatest(x, low), high)
    return _clamp(x, low, high)


def maximum(call: Call) -> Value:
    return _fold(_greatest, call)


def minimum(call: Call) -> Value:
    return _fold(_least, call)


def _fold(step: Callable[[Value, Operand], Value], call: Call) -> Value:
    first, *others = sorted(call.operands.values(), key=lambda x: isinstance(x, Constant))
    return reduce(step, others, lowering.as_value(call.builder, first))


def _greatest(x: Value, other: Operand) -> Value:
    if isinstance(other, Value):
        return nonlinear.maximum(x, other)
    return _clamp(x, other, literal(math.inf))


def _least(x: Value, other: Operand) -> Value:
    if isinstance(other, Value):
        return nonlinear.minimum(x, other)
    return _clamp(x, literal(-math.inf), other)


def _clamp(x: Value, low: Constant, high: Constant) -> Value:
    """A limit at infinity is none, and a lower limit of 0 alone is a ReLU."""
    x = lowering.expand(x, lowering.broadcast(x.shape, low.shape, high.shape))
    if _all(low, 0) and _all(high, math.inf):
        return lowering.relu(x)
    return nonlinear.clamp(
        x, None if _all(low, -math.inf) else low, None if _all(high, math.inf) else high
    )


def _all(constant: Constant, value: float) -> bool:
    return bool((constant.example == value).all())


def multiply(call: Call) -> Value:
    fused = patterns.gelu(call) or patterns.normalisation(call)
    return fused or lowering.multiply(call.operands[0], call.operands[1])


def divide(call: Call) -> Value:
    a, b = call.operands[0], call.operands[1]
    if fused := patterns.gelu(call) or patterns.normalisation(call):
        return fused
    if isinstance(b, Constant):
        return lowering.divide(a, b)
    inverse = reciprocal(call, b)
    return inverse if patterns.number(a, b) == 1 else lowering.multiply(a, inverse)


def reciprocal(call: Call, x: Value) -> Value:
    """One relaxation of 1/√z is tighter than two."""
    radicand = patterns.History(call.made_by).argument(x, "Sqrt")
    return elementwise("rsqrt", radicand) if radicand else elementwise("reciprocal", x)


def power(call: Call) -> Value:
    base, exponent = call.operands[0], call.operands[1]
    if isinstance(exponent, Value):
        if isinstance(base, Value) or not (base.example > 0).all():
            raise UnsupportedError("an activation as the exponent, but of a constant above 0")
        return elementwise("exp", lowering.multiply(exponent, derive(torch.log, base)))
    first = exponent.example.flatten()[0].item()
    if not _all(exponent, first):
        raise UnsupportedError("exponents that differ between entries")
    y = nonlinear.power(call.x, first)
    return lowering.expand(y, lowering.broadcast(y.shape, exponent.shape))


def layer_norm(call: Call, centred: bool) -> Value:
    if call.outputs > 1:
        raise UnsupportedError("the outputs Mean and InvStdDev")
    rank, eps = len(call.x.shape), call.attributes["epsilon"]
    axes = rank - axis_of(call.attributes.get("axis", -1), rank)
    weight, bias = call.constant(1), call.optional(2)
    return nonlinear.layer_norm(call.x, axes, weight, bias, eps, centred)


def instance_norm(call: Call) -> Value:
    axes, eps = len(call.x.shape) - 2, call.attributes["epsilon"]
    weight, bias = (per_channel(call.constant(i), call.x) for i in (1, 2))
    return nonlinear.layer_norm(call.x, axes, weight, bias, eps)
