"""Lowerings of ONNX's entrywise nonlinear ops, and of its normalisations."""

import math

import torch

from fastdual.graph.constants import derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, elementwise, lowering, nonlinear, spatial
from fastdual.importers.onnx.call import Call, Lowering
from fastdual.importers.onnx.ops_layout import axis_of


def entrywise(op: str) -> Lowering:
    return lambda call: elementwise(op, call.x)


def leaky_relu(call: Call) -> Value:
    """LeakyRelu has its slope as an attribute, and PRelu as an input."""
    slope = call.optional(1) or literal(call.attributes["alpha"])
    return elementwise("leaky_relu", call.x, {"slope": slope})


def gelu(call: Call) -> Value:
    form = call.attributes["approximate"]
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
    return nonlinear.clamp(call.operands[0], low, high)


def power(call: Call) -> Value:
    base, exponent = call.operands[0], call.operands[1]
    if isinstance(exponent, Value):
        if isinstance(base, Value) or not (base.example > 0).all():
            raise UnsupportedError("an activation as the exponent, but of a constant above 0")
        return elementwise("exp", lowering.multiply(exponent, derive(torch.log, base)))
    first = exponent.example.flatten()[0].item()
    if not (exponent.example == first).all():
        raise UnsupportedError("exponents that differ between entries")
    y = nonlinear.power(call.x, first)
    return lowering.expand(y, lowering.broadcast(y.shape, exponent.shape))


def layer_norm(call: Call, centred: bool) -> Value:
    if call.outputs > 1:
        raise UnsupportedError("the outputs Mean and InvStdDev")
    rank, eps = len(call.x.shape), call.attributes["epsilon"]
    axes = rank - axis_of(call.attributes["axis"], rank)
    weight, bias = call.constant(1), call.optional(2)
    return nonlinear.layer_norm(call.x, axes, weight, bias, eps, centred)


def instance_norm(call: Call) -> Value:
    axes, eps = len(call.x.shape) - 2, call.attributes["epsilon"]
    weight, bias = (spatial.per_channel(call.constant(i), call.x) for i in (1, 2))
    return nonlinear.layer_norm(call.x, axes, weight, bias, eps)


def group_norm(call: Call) -> Value:
    if call.opset < 21:
        raise UnsupportedError("this op before opset 21, where its weights go by group")
    groups, eps = call.attributes["num_groups"], call.attributes["epsilon"]
    return spatial.group_norm(call.x, groups, call.constant(1), call.constant(2), eps)
