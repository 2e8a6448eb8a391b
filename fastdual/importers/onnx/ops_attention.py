"""Lowerings of ONNX's softmax, of the masks around it, and of whole attention."""

from torch import Tensor

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, lowering, nonlinear, operands
from fastdual.importers.lower import attention as shared
from fastdual.importers.onnx.call import Call
from fastdual.importers.onnx.ops_layout import axis_of


def softmax(call: Call) -> Value:
    return lowering.reshape(nonlinear.softmax(*_scores(call)), call.x.shape)


def _scores(call: Call) -> tuple[Value, int]:
    """What a Softmax node reads, and the one axis that it runs along."""
    x, axis = call.x, axis_of(call.attributes["axis"], len(call.x.shape))
    # Before opset 13 it runs over `axis` and all the later axes together.
    return x if call.opset >= 13 else lowering.reshape(x, (*x.shape[:axis], -1)), axis


def is_nan(call: Call) -> Constant:
    source = call.maker(call.x, "Softmax")
    if not source:
        raise UnsupportedError("this op, but for the guard after a Softmax")
    return literal(shared.guarded_softmax(*_scores(source))[1].reshape(call.x.shape))


def where(call: Call) -> Value:
    mask = call.constant(0)
    a = _without_nan(call, call.operands[1], mask.example)
    b = _without_nan(call, call.operands[2], ~mask.example)
    for x, chosen in ((a, mask.example), (b, ~mask.example)):
        if isinstance(x, Value) and chosen.all():
            return lowering.expand(x, lowering.broadcast(mask.shape, a.shape, b.shape))
    return lowering.where(mask, a, b)


def _without_nan(call: Call, x: Operand, chosen: Tensor) -> Operand:
    """A softmax whose NaN rows are never chosen may have anything in them."""
    if source := call.maker(x, "Softmax"):
        p, undefined = shared.guarded_softmax(*_scores(source))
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
    causal, scale = bool(attributes.get("is_causal")), attributes.get("scale")
    y = shared.attention(q, k, v, mask, causal, scale, True, attributes["softcap"])
    if len(call.operands[0].shape) == 4:
        return y
    return lowering.reshape(lowering.permute(y, (0, 2, 1, 3)), (q.shape[0], q.shape[2], -1))


def _by_head(call: Call, position: int, count: str) -> Operand:
    """An operand as (batch, heads, length, width)."""
    x = call.operands[position]
    if len(x.shape) == 4:
        return x
    split = operands.reshape(x, (*x.shape[:2], call.attributes[count], -1))
    return operands.permute(split, (0, 2, 1, 3))
