"""Lowerings of ONNX's nonlinear ops: activations, normalisations, softmax and attention."""

import math

from numpy import broadcast_shapes
from torch import Tensor

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import (
    Operand,
    Value,
    elementwise,
    entrywise,
    lowering,
    nonlinear,
    spatial,
)
from fastdual.importers.onnx.call import Call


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
    line = entrywise.line(call.x, call.attributes["alpha"], call.attributes["beta"])
    return nonlinear.clamp(line, literal(0.0), literal(1.0))


def clip(call: Call) -> Value:
    low, high = (
        call.operands.get(position) or literal(call.attributes.get(name, far))
        for position, name, far in ((1, "min", -math.inf), (2, "max", math.inf))
    )
    return nonlinear.clamp(call.operands[0], low, high)


def layer_norm(call: Call, centred: bool) -> Value | None:
    if call.outputs > 1:
        return None
    axes, eps = len(call.x.shape) - call.axis(), call.attributes["epsilon"]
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


def softmax(call: Call) -> Value:
    return lowering.reshape(nonlinear.softmax(*scores(call)), call.x.shape)


def scores(call: Call) -> tuple[Value, int]:
    """What a Softmax node reads, and the one axis that it runs along."""
    x, axis = call.x, call.axis()
    # Before opset 13 it runs over `axis` and all the later axes together.
    return x if call.opset >= 13 else lowering.reshape(x, (*x.shape[:axis], -1)), axis


def is_nan(call: Call) -> Constant:
    source = call.maker(call.x, "Softmax")
    if not source:
        raise UnsupportedError("this op, but for the guard after a Softmax")
    return literal(nonlinear.guarded_softmax(*scores(source))[1].reshape(call.x.shape))


def where(call: Call) -> Value:
    mask = call.operands[0]
    if isinstance(mask, Value):
        return entrywise.where(mask, call.operands[1], call.operands[2])
    a = _without_nan(call, call.operands[1], mask.example)
    b = _without_nan(call, call.operands[2], ~mask.example)
    for x, chosen in ((a, mask.example), (b, ~mask.example)):
        if isinstance(x, Value) and chosen.all():
            return lowering.expand(x, broadcast_shapes(mask.shape, a.shape, b.shape))
    return lowering.where(mask, a, b)


def _without_nan(call: Call, x: Operand, chosen: Tensor) -> Operand:
    """A softmax whose NaN rows are never chosen may have anything in them."""
    if source := call.maker(x, "Softmax"):
        p, undefined = nonlinear.guarded_softmax(*scores(source))
        if undefined.any() and not (undefined.reshape(x.shape) & chosen).any():
            return lowering.reshape(p, x.shape)
    return x


def attention(call: Call) -> Value | None:
    """Caches, further outputs, sliding windows and short masks are left to the definition."""
    attributes, mask = call.attributes, call.operands.get(3)
    if call.outputs > 1 or max(call.operands) > 3:
        return None
    if any(attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right")):
        return None
    q, k, v = (
        _by_head(call, position, count)
        for position, count in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    if mask and mask.shape[-1:] != k.shape[2:3]:
        return None
    causal, scale = bool(attributes.get("is_causal")), attributes.get("scale")
    y = nonlinear.attention(q, k, v, mask, causal, scale, True, attributes["softcap"])
    if len(call.operands[0].shape) == 4:
        return y
    return lowering.reshape(lowering.permute(y, (0, 2, 1, 3)), (q.shape[0], q.shape[2], -1))


def _by_head(call: Call, position: int, count: str) -> Operand:
    """An operand as (batch, heads, length, width)."""
    x = call.operands[position]
    if len(x.shape) == 4:
        return x
    split = lowering.reshape(x, (*x.shape[:2], call.attributes[count], -1))
    return lowering.permute(split, (0, 2, 1, 3))
