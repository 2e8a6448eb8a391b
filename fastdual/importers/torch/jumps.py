"""torch's functions that jump, with its own arguments: roundings, thresholds and comparisons."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastdual.graph.constants import Constant, derive, literal
from fastdual.importers.lower import Value, elementwise, entrywise, lowering
from fastdual.importers.torch.moves import RESHAPES, each
from fastdual.importers.torch.nonlinear import Number, operand


def divide(a: Number, b: Number, rounding_mode: str | None = None) -> Value:
    quotient = lowering.divide(operand(a), operand(b))
    return elementwise(rounding_mode, quotient) if rounding_mode else quotient


def _remainder(rounding_mode: str, a: Number, b: Number) -> Value:
    return lowering.subtract(operand(a), lowering.multiply(divide(a, b, rounding_mode), operand(b)))


def _round(x: Value, decimals: int = 0) -> Value:
    return lowering.scaled(elementwise("round", lowering.scaled(x, 10**decimals)), 10**-decimals)


def _heaviside(x: Value, at_zero: Constant) -> Value:
    """It rises to `at_zero` as x reaches 0, and on to 1 as x passes it."""
    reached, passed = (entrywise.COMPARISONS[op](x, literal(0.0)) for op in ("ge", "gt"))
    rest = derive(lambda w: 1 - w, at_zero)
    return lowering.add(lowering.multiply(reached, at_zero), lowering.multiply(passed, rest))


def _fake_quantise(x: Value, scale: Any, zero: Any, *rest: int) -> Value:
    """By channel, an axis comes before the two limits."""
    *axis, least, most = rest
    trailing = [1] * (len(x.shape) - 1 - axis[0] % len(x.shape)) if axis else []
    scale, zero = (lowering.reshape(operand(w), (-1, *trailing)) for w in (scale, zero))
    return entrywise.dequantised(entrywise.quantised(x, scale, zero, least, most), scale, zero)


def _compare(op: str, a: Number, b: Number) -> Any:
    return entrywise.COMPARISONS[op](operand(a), operand(b))


def as_compared(argument: Any, dtype: torch.dtype) -> Any:
    """torch rounds a threshold such as 0.1 to the dtype of what it compares with it."""
    if not isinstance(argument, float):
        return argument
    return torch.tensor(argument, dtype=dtype, device="cpu").item()


# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    **entrywise.STAIRS,
    "round": _round,
    "sgn": entrywise.STAIRS["sign"],
    "trunc": partial(elementwise, "trunc"),
    "frac": lambda x: _remainder("trunc", x, 1),
    "heaviside": _heaviside,
    "threshold": lambda x, at, value: elementwise("threshold", x, threshold=at, value=value),
    "hardshrink": lambda x, threshold: entrywise.shrink(x, threshold, 0),
    **each("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", _fake_quantise),
    **each(
        "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
        lambda *arguments: (_fake_quantise(*arguments),),
    ),
}
COMPARISONS = {op: partial(_compare, op) for op in entrywise.COMPARISONS}
LOGIC: dict[str, Callable[..., Any]] = {
    **each("logical_not bitwise_not", entrywise.negation),
    **each("logical_and bitwise_and __and__", lowering.multiply),
    **each("logical_or bitwise_or __or__", entrywise.either),
    **each("logical_xor bitwise_xor __xor__", entrywise.differs),
}
ALL: dict[str, Callable[..., Any]] = {
    **FIRST_ONLY,
    **COMPARISONS,
    **LOGIC,
    "floor_divide": lambda a, b: divide(a, b, "floor"),
    "remainder": partial(_remainder, "floor"),
    "fmod": partial(_remainder, "trunc"),
}
THRESHOLDS = (*COMPARISONS, "threshold", "hardshrink")
# Where a boolean means just what its 0 or 1 does. As an index or as a mask of keys it does not.
KEEP_BOOLEANS = (*LOGIC, *RESHAPES, "alias", "clone", "detach", "expand", "mul", "_to_copy")
READ_BOOLEANS = (*KEEP_BOOLEANS, "add", "div", "masked_fill", "type_as", "where")
