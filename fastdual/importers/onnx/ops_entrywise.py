"""Lowerings of ONNX's curved activations, jumps, comparisons and quantised activations."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import broadcast_shapes

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, elementwise, entrywise, lowering
from fastdual.importers.onnx.call import Call, Lowering
from fastdual.importers.onnx.folding import as_run

_QUANTISED_TYPES = ("int8", "uint8", "int16", "uint16")


def _of_operands(function: Callable[..., Operand], call: Call) -> Operand:
    return function(*call.operands.values())


def _with_attributes(function: Callable[..., Value], *names: str) -> Lowering:
    return lambda call: function(call.x, *(call.attributes[name] for name in names))


def _thresholded(x: Value, threshold: float) -> Value:
    return elementwise("threshold", x, threshold=threshold, value=0.0)


def _grid(call: Call) -> tuple[Constant, Constant]:
    """The scale and the zero point of a quantisation, for the whole tensor or along one axis."""
    if any(call.attributes.get(name) for name in ("block_size", "output_dtype")):
        raise UnsupportedError("block_size and output_dtype, on an activation")
    scale, zero = call.constant(1), call.optional(2) or literal(0.0)
    if scale.example.numel() == 1:
        return lowering.reshape(scale, ()), lowering.reshape(zero, ())
    shape = (-1, *[1] * (len(call.x.shape) - 1 - call.axis()))
    scale, zero = lowering.reshape(scale, shape), lowering.reshape(zero, shape)
    if broadcast_shapes(call.x.shape, scale.shape, zero.shape) != call.x.shape:
        raise ValueError("the scale is longer than its axis")
    return scale, zero


def _quantise(call: Call) -> Value:
    zero = call.optional(2)
    dtype = as_run(zero).dtype.name if zero else "uint8"
    if dtype not in _QUANTISED_TYPES:
        raise UnsupportedError(f"an activation in {dtype}")
    return entrywise.quantised(call.x, *_grid(call), np.iinfo(dtype).min, np.iinfo(dtype).max)


_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    **{op.capitalize(): f for op, f in (entrywise.CURVES | entrywise.STAIRS).items()},
    "And": lowering.multiply,
    "Equal": entrywise.COMPARISONS["eq"],
    "Greater": entrywise.COMPARISONS["gt"],
    "GreaterOrEqual": entrywise.COMPARISONS["ge"],
    "HardSwish": partial(elementwise, "hardswish"),
    "Less": entrywise.COMPARISONS["lt"],
    "LessOrEqual": entrywise.COMPARISONS["le"],
    "Not": entrywise.negation,
    "Or": entrywise.either,
    "Pow": entrywise.power,
    "Softplus": entrywise.softplus,
    "Softsign": partial(elementwise, "softsign"),
    "Xor": entrywise.differs,
}
LOWERINGS: dict[str, Lowering] = {
    **{op: partial(_of_operands, function) for op, function in _FUNCTIONS.items()},
    "Celu": _with_attributes(entrywise.celu, "alpha"),
    "DequantizeLinear": lambda call: entrywise.dequantised(call.x, *_grid(call)),
    "Elu": _with_attributes(entrywise.elu, "alpha"),
    "QuantizeLinear": _quantise,
    "Selu": _with_attributes(entrywise.elu, "alpha", "gamma"),
    "Shrink": _with_attributes(entrywise.shrink, "lambd", "bias"),
    "ThresholdedRelu": _with_attributes(_thresholded, "alpha"),
}

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# The graph holds a boolean or a quantised activation as a real number. These ops read it as that.
READ_INTEGERS = (
    *("And", "Cast", "DequantizeLinear", "Not", "Or", "Where", "Xor"),
    *("Expand", "Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze"),
)
