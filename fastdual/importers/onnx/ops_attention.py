"""Lowerings of ONNX's softmax, of the masks around it, and of whole attention."""

import math

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.lower.masks import unmasked
from fastdual.importers.lower.operands import permute_operand, reshape_operand
from fastdual.importers.onnx.call import Call
from fastdual.importers.onnx.ops_layout import axis_of
from fastdual.importers.onnx.patterns import History

_HIDDEN = literal(-math.inf)


def softmax(call: Call) -> Value:
    return lowering.reshape(nonlinear.softmax(*_scores(call)), call.x.shape)


def _scores(call: Call) -> tuple[Value, int]:
    """What a Softmax node reads, and the one axis that it runs along."""
    x = call.x
    if call.opset >= 13:
        return x, axis_of(call.attributes.get("axis", -1), len(x.shape))
    # Before opset 13 it runs over `axis` and all the later axes together.
    axis = axis_of(call.attributes.get("axis", 1), len(x.shape))
    return lowering.reshape(x, (*x.shape[:axis], -1)), axis


def _guarded_softmax(x: Value, axis: int) -> tuple[Value, Tensor]:
    """A softmax, and where it is NaN since a row has no key. Such a row is given finite values."""
    scores, keep = unmasked(x, [axis])
    if keep is None:
        return nonlinear.softmax(x, axis), torch.zeros(x.shape, dtype=torch.bool)
    undefined = ~keep.example.any(axis, keepdim=True).expand(x.shape)
    return nonlinear.softmax(scores, axis, literal(keep.example | undefined)), undefined


def is_nan(call: Call) -> Constant:
    source = History(call.made_by).call(call.x, "Softmax")
    if not source:
        raise UnsupportedError("this op, but for the guard after a Softmax")
    return literal(_guarded_softmax(*_scores(source))[1].reshape(call.x.shape))


def where(call: Call) -> Value:
    mask = call.constant(0)
    a = _without_nan(call, call.operands[1], mask.example)
    b = _without_nan(call, call.operands[2], ~mask.example)
    return _choose(mask, a, b)


def _choose(mask: Constant, a: Operand, b: Operand) -> Value:
    for x, chosen in ((a, mask.example), (b, ~mask.example)):
        if isinstance(x, Value) and chosen.all():
            return lowering.expand(x, lowering.broadcast(mask.shape, a.shape, b.shape))
    return lowering.where(mask, a, b)


def _without_nan(call: Call, x: Operand, chosen: Tensor) -> Operand:
    """A softmax whose NaN rows are never chosen may have anything in them."""
    if source := History(call.made_by).call(x, "Softmax"):
        p, undefined = _guarded_softmax(*_scores(source))
        if undefined.any() and not (undefined.reshape(x.shape) & chosen).any():
            return lowering.reshape(p, x.shape)
    return x


def attention(call: Call) -> Value:
    attributes, mask = call.attributes, call.operands.get(3)
    if call.outputs > 1 or max(call.operands) > 3:
        raise UnsupportedError("a cache of keys, or outputs besides the first")
    if any(attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right")):
        raise UnsupportedError("a sliding window (give it as a mask)")
    q, k, v = (
        _by_head(call, position, count)
        for position, count in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    if mask and mask.shape[-1:] != k.shape[2:3]:
        raise UnsupportedError("a mask that is shorter than the keys")
    # Each head of the keys serves a group of query heads, whose queries then stand in one list.
    grouped = reshape_operand(q, (*k.shape[:2], -1, q.shape[3]))
    keys = lowering.permute(lowering.as_value(call.builder, k), (0, 1, 3, 2))
    scores = lowering.reshape(lowering.matmul(grouped, keys), (*q.shape[:3], -1))
    scale, cap = attributes.get("scale", q.shape[3] ** -0.5), attributes.get("softcap", 0)
    if cap > 0:
        scores = lowering.scale_shift(scores, literal(scale / cap))
        scores, scale = nonlinear.elementwise("tanh", scores), cap
    scores = lowering.scale_shift(scores, literal(scale))
    if isinstance(mask, Constant) and mask.example.dtype == torch.bool:
        scores = lowering.where(mask, scores, _HIDDEN)
    elif mask:
        scores = lowering.add(scores, mask)
    if attributes.get("is_causal"):
        earlier = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
        scores = lowering.where(literal(earlier), scores, _HIDDEN)
    p, undefined = _guarded_softmax(scores, -1)
    p = _choose(literal(undefined), literal(0.0), p)
    y = lowering.matmul(lowering.reshape(p, (*grouped.shape[:3], -1)), v)
    y = lowering.reshape(y, (*q.shape[:3], -1))
    if len(call.operands[0].shape) == 4:
        return y
    return lowering.reshape(lowering.permute(y, (0, 2, 1, 3)), (q.shape[0], q.shape[2], -1))


def _by_head(call: Call, position: int, count: str) -> Operand:
    """An operand as (batch, heads, length, width)."""
    x = call.operands[position]
    if len(x.shape) == 4:
        return x
    split = reshape_operand(x, (*x.shape[:2], call.attributes[count], -1))
    return permute_operand(split, (0, 2, 1, 3))
