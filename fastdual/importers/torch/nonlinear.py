"""torch's nonlinear functions, with its own arguments, for both the direct walk and the export."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear, spatial
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.lower.nonlinear import elementwise

Number = Operand | float
Axes = int | Sequence[int] | None


def operand(x: Number) -> Operand:
    return x if isinstance(x, Value | Constant) else literal(float(x))


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return elementwise("leaky_relu", x, {"slope": literal(float(negative_slope))})


def prelu(x: Value, slope: Constant) -> Value:
    return elementwise("leaky_relu", x, {"slope": spatial.per_channel(slope, x)})


def clamp(x: Number, low: Number | None = None, high: Number | None = None) -> Value:
    floor, ceiling = (None if limit is None else operand(limit) for limit in (low, high))
    return nonlinear.clamp(operand(x), floor, ceiling)


def hardsigmoid(x: Value) -> Value:
    return lowering.scale_shift(clamp(x, -3.0, 3.0), literal(1 / 6), literal(0.5))


def hardswish(x: Value) -> Value:
    return lowering.multiply(x, hardsigmoid(x))


def silu(x: Value) -> Value:
    """SiLU (Elfwing, Uchibe and Doya, 2018)."""
    return lowering.multiply(x, elementwise("sigmoid", x))


def gelu(x: Value, approximate: str = "none") -> Value:
    return elementwise("gelu", x, approximate=approximate)


def glu(x: Value, axis: int = -1) -> Value:
    """The gated linear unit (Dauphin et al., 2017)."""
    first = lowering.rearrange(x, lambda z: z.chunk(2, axis)[0])
    second = lowering.rearrange(x, lambda z: z.chunk(2, axis)[1])
    return lowering.multiply(first, elementwise("sigmoid", second))


def power(x: Value, exponent: float | Constant) -> Value:
    if isinstance(exponent, Constant):
        raise UnsupportedError("a tensor as the exponent, in place of a Python number")
    return nonlinear.power(x, exponent)


def softmax(x: Value, axis: int, dtype: Any = None) -> Value:
    return nonlinear.softmax(x, axis)


def layer_norm(
    x: Value,
    shape: Sequence[int],
    weight: Constant | None = None,
    bias: Constant | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    return nonlinear.layer_norm(x, len(shape), weight, bias, eps)


def rms_norm(
    dtype: torch.dtype,
    x: Value,
    shape: Sequence[int],
    weight: Constant | None = None,
    eps: float | None = None,
) -> Value:
    """Without `eps`, torch takes that of the dtype in which the model runs."""
    eps = torch.finfo(dtype).eps if eps is None else eps
    return nonlinear.layer_norm(x, len(shape), weight, None, eps, centred=False)


def group_norm(
    x: Value,
    groups: int,
    weight: Constant | None = None,
    bias: Constant | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    return spatial.group_norm(x, groups, weight, bias, eps)


def _all_or(axes: Axes, x: Value) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _extreme(
    pair: Callable[..., Value],
    over: Callable[..., Value],
    x: Any,
    other: Any = None,
    keepdim: bool = False,
) -> Value | tuple[Value]:
    """`torch.max` of two tensors, of all entries, or along an axis (without the indices)."""
    if isinstance(other, Value | Constant):
        return pair(x, other)
    result = over(x, _all_or(other, x), keepdim)
    return result if other is None else (result,)


def _variance(x: Value, axes: Any = None, *flags: bool, **named: Any) -> Value:
    """Takes (unbiased), (axes, unbiased, keepdim) or (axes, correction=, keepdim=)."""
    axes, flags = (None, (axes,)) if isinstance(axes, bool) else (axes, flags)
    correction = flags[0] if flags else named.get("correction")
    keepdim = flags[1] if len(flags) > 1 else named.get("keepdim", False)
    centred = lowering.subtract(x, lowering.mean_over(x, _all_or(axes, x), keepdim=True))
    total = lowering.sum_over(elementwise("square", centred), _all_or(axes, x), keepdim)
    count = math.prod(x.shape) // math.prod(total.shape) - (1 if correction is None else correction)
    if count <= 0:
        raise UnsupportedError("a variance with no degree of freedom")
    return lowering.scale_shift(total, literal(1 / count))


def _norm(
    x: Value, order: float = 2, axes: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if order not in (1, 2, math.inf):
        raise UnsupportedError(f"a norm of order {order}")
    sizes = elementwise("square" if order == 2 else "abs", x)
    over = nonlinear.max_over if order == math.inf else lowering.sum_over
    total = over(sizes, _all_or(axes, x), keepdim)
    return elementwise("sqrt", total) if order == 2 else total


PLAIN = ("abs", "exp", "reciprocal", "relu", "rsqrt", "sigmoid", "sqrt", "square", "tanh")
# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    **{op: partial(elementwise, op) for op in PLAIN},
    "absolute": partial(elementwise, "abs"),
    "erf": partial(elementwise, nonlinear.LONE_ERF),
    "relu6": lambda x: clamp(x, 0.0, 6.0),
    "hardtanh": lambda x, low=-1.0, high=1.0: clamp(x, low, high),
    "hardsigmoid": hardsigmoid,
    "hardswish": hardswish,
    "leaky_relu": leaky_relu,
    "prelu": prelu,
    "silu": silu,
    "gelu": gelu,
    "glu": glu,
    "pow": power,
    **dict.fromkeys(("softmax", "_softmax", "special_softmax"), softmax),
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "amax": lambda x, axes=(), keep=False: nonlinear.max_over(x, _all_or(axes, x), keep),
    "amin": lambda x, axes=(), keep=False: nonlinear.min_over(x, _all_or(axes, x), keep),
    "var": _variance,
    "std": lambda *args, **named: elementwise("sqrt", _variance(*args, **named)),
    "linalg_vector_norm": _norm,
}
ANY_OPERAND: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clamp", "clip", "clamp_min"), clamp),
    "clamp_max": lambda x, high: clamp(x, None, high),
    "maximum": nonlinear.maximum,
    "minimum": nonlinear.minimum,
    "max": partial(_extreme, nonlinear.maximum, nonlinear.max_over),
    "min": partial(_extreme, nonlinear.minimum, nonlinear.min_over),
}
