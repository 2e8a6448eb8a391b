"""torch's nonlinear functions, with its own arguments, for both the direct walk and the export."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fastdual.graph.constants import Constant, literal
from fastdual.importers.lower import (
    Operand,
    Value,
    elementwise,
    entrywise,
    lowering,
    nonlinear,
    spatial,
)

Number = Operand | float
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al., 2017


def operand(x: Number) -> Operand:
    return x if isinstance(x, Value | Constant) else literal(float(x))


def clamp(x: Number, low: Number | None = None, high: Number | None = None) -> Value:
    floor, ceiling = (None if limit is None else operand(limit) for limit in (low, high))
    return nonlinear.clamp(operand(x), floor, ceiling)


def hardsigmoid(x: Value) -> Value:
    return lowering.scale_shift(clamp(x, -3.0, 3.0), literal(1 / 6), literal(0.5))


def glu(x: Value, axis: int) -> Value:
    """The gated linear unit (Dauphin et al., 2017)."""
    first = lowering.rearrange(x, lambda z: z.chunk(2, axis)[0])
    second = lowering.rearrange(x, lambda z: z.chunk(2, axis)[1])
    return lowering.multiply(first, elementwise("sigmoid", second))


def _logit(x: Value, eps: float | None) -> Value:
    return elementwise("logit", x if eps is None or eps < 0 else clamp(x, eps, 1 - eps))


def _rrelu(x: Value, lower: float, upper: float, *_: Any) -> Value:
    """In eval mode. In training mode it is refused before, for being random."""
    return elementwise("leaky_relu", x, {"slope": literal((lower + upper) / 2)})


# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    **entrywise.CURVES,
    **{op: partial(elementwise, op) for op in ("hardswish", "rsqrt", "silu", "square")},
    "absolute": partial(elementwise, "abs"),
    "exp2": lambda x: entrywise.power(literal(2.0), x),
    "log2": lambda x: lowering.scaled(elementwise("log", x), 1 / math.log(2)),
    "log10": lambda x: lowering.scaled(elementwise("log", x), 1 / math.log(10)),
    "logit": _logit,
    "elu": entrywise.elu,
    "celu": entrywise.celu,
    "selu": lambda x: entrywise.elu(x, SELU_ALPHA, SELU_SCALE),
    "softplus": entrywise.softplus,
    "log_sigmoid": lambda x: entrywise.softplus(x, beta=-1),
    "log_sigmoid_forward": lambda x: (entrywise.softplus(x, beta=-1),),
    "softshrink": lambda x, threshold: entrywise.shrink(x, threshold, threshold),
    "rrelu": _rrelu,
    "relu6": lambda x: clamp(x, 0.0, 6.0),
    "hardtanh": clamp,
    "hardsigmoid": hardsigmoid,
    "leaky_relu": lambda x, slope: elementwise("leaky_relu", x, {"slope": literal(float(slope))}),
    "prelu": lambda x, w: elementwise("leaky_relu", x, {"slope": spatial.per_channel(w, x)}),
    "gelu": lambda x, form: elementwise("gelu", x, approximate=form),
    "glu": glu,
    **dict.fromkeys(("softmax", "_softmax", "special_softmax"), nonlinear.softmax),
    "layer_norm": lambda x, shape, *rest: nonlinear.layer_norm(x, len(shape), *rest),
    "rms_norm": lambda x, shape, w, eps: nonlinear.layer_norm(x, len(shape), w, None, eps, False),
    "group_norm": spatial.group_norm,
}
ANY_OPERAND: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clamp", "clip", "clamp_min"), clamp),
    "clamp_max": lambda x, high: clamp(x, None, high),
    "pow": lambda base, exponent: entrywise.power(operand(base), operand(exponent)),
    "maximum": nonlinear.maximum,
    "minimum": nonlinear.minimum,
}
