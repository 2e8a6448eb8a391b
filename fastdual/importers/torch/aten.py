"""The table from aten operations to their lowerings.

A lowering takes the op's arguments in the order of its schema, with torch's defaults filled in.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from fastdual.graph.constants import Constant, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Operand, Value, entrywise, lowering, spatial
from fastdual.importers.lower.nonlinear import attention
from fastdual.importers.torch import fourier, jumps, nonlinear, recurrent, reductions
from fastdual.importers.torch import spatial as module_spatial
from fastdual.importers.torch.folding import NUMBERS, dtypes, leaves, named_arguments
from fastdual.importers.torch.moves import MOVES, each
from fastdual.importers.torch.nonlinear import Number, operand

REMEDY = "rewrite it with supported operations, or add a layer for it with fastdual.register"
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
INTEGER_REMEDY = (
    "it gives integers that depend on the input, and a graph holds only real numbers, so return "
    "the scores before it, or round within floats, as torch.floor does"
)
REMEDIES = {
    "dropout": "call model.eval(), and pass training=self.training",
    "batch_norm": "normalise by running statistics, and call model.eval()",
    "to": "keep the model in float32 or float64",
}
# Arguments that say how a result is stored or computed. Its dtype is checked afterwards.
IGNORED = (
    *("dtype", "half_to_float", "device", "layout", "memory_format"),
    *("non_blocking", "pin_memory", "cudnn_enable", "cudnn_enabled"),
)
# For node names and messages, where export has renamed what the user wrote.
PUBLIC_NAMES = {
    "_to_copy": "to",
    "native_dropout": "dropout",
    "split_with_sizes": "split",
    "scaled_dot_product_attention": "attention",
    **{
        f"_native_batch_norm_legit{end}": "batch_norm"
        for end in ("", "_no_training", "_functional")
    },
}
# Continuous ops that no layer covers, but that models compute their weights with.
CONTINUOUS_ON_CONSTANTS = (
    *("diag", "diag_embed", "embedding", "lerp", "lift_fresh", "norm", "numpy_T", "mT"),
    *("_weight_norm", "_weight_norm_interface", "truediv", "vdot", *NUMBERS),
    *("_conj", "resolve_conj", "view_as_real", *fourier.TRANSFORMS),
)
PLACE_OF_ORDER = {"norm": 1, "linalg_vector_norm": 1, "dist": 2, "cdist": 2}  # among the arguments


def lower(op: str, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Lower a call with at least one `Value` among its arguments."""
    named = named_arguments(node, args, kwargs)
    if op == "rms_norm" and named["eps"] is None:
        named["eps"] = torch.finfo(dtypes(node)[0]).eps
    if op in jumps.THRESHOLDS:
        (dtype,) = dtypes(node.all_input_nodes[0])
        named = {name: jumps.as_compared(value, dtype) for name, value in named.items()}
    x, *others = (value for name, value in named.items() if name not in IGNORED)
    if op in FIRST_ONLY and (not isinstance(x, Value) or leaves(others, Value)):
        raise UnsupportedError("its weights depend on the input")
    return ON_ARGUMENTS[op](x, *others)


def public_name(op: str) -> str:
    return PUBLIC_NAMES.get(op, op.lstrip("_"))


def refusal(name: str, place: str, cause: str, remedy: str | None = None) -> UnsupportedError:
    detail = f" ({cause})" if cause else ""
    remedy = remedy or REMEDIES.get(name, REMEDY)
    return UnsupportedError(f"'{name}' in {place} is not supported{detail}; {remedy}")


def is_continuous(op: str, args: Any, kwargs: Any) -> bool:
    """Whether rounding an op's operands can move its result only a little. If in doubt, no."""
    if op == "pow":
        return not isinstance(args[1], Constant)  # A negative base needs a whole exponent.
    if place := PLACE_OF_ORDER.get(op):  # A norm of order 0 counts the entries that are not 0.
        order = args[place] if len(args) > place else kwargs.get("ord", kwargs.get("p"))
        return order != 0 and not isinstance(order, Constant)
    if (
        op in jumps.ALL
        or kwargs.get("rounding_mode")
        or (op == "view" and leaves(args, torch.dtype))
    ):
        return False
    return op in ON_ARGUMENTS or op in MOVES or op in CONTINUOUS_ON_CONSTANTS


def is_complex(node: fx.Node, args: Any) -> bool:
    return any(d.is_complex for d in dtypes(node)) or bool(leaves(args, fourier.Complex))


def _with_alpha(combine: Callable[..., Value], a: Number, b: Number, alpha: float) -> Value:
    return combine(operand(a), lowering.scaled(operand(b), alpha))


def _addmm(bias: Operand, a: Operand, b: Operand, beta: float = 1, alpha: float = 1) -> Operand:
    product = lowering.scaled(lowering.matmul(a, b), alpha)
    return product if beta == 0 else lowering.add(product, lowering.scaled(bias, beta))


def _linear(x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    plain_bias = bias is None or (isinstance(bias, Constant) and bias.shape == weight.shape[:1])
    usual = len(weight.shape) == 2 and plain_bias
    if isinstance(x, Value) and isinstance(weight, Constant) and usual:
        return lowering.linear(x, weight, bias if isinstance(bias, Constant) else None)
    weight = lowering.transpose(weight, 0)
    return lowering.matmul(x, weight) if bias is None else _addmm(bias, x, weight)


def _bilinear(a: Operand, b: Operand, weight: Constant, bias: Constant | None) -> Operand:
    """aᵀ W_k b for each output k."""
    rows = lowering.matmul(a, lowering.reshape(lowering.transpose(weight, 0, 1), (a.shape[-1], -1)))
    rows = lowering.reshape(rows, (*a.shape[:-1], weight.shape[0], -1))
    y = lowering.reshape(lowering.matmul(rows, lowering.reshape(b, (*b.shape, 1))), rows.shape[:-1])
    return y if bias is None else lowering.add(y, bias)


def _batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: float) -> Any:
    return (spatial.batch_norm(x, mean, variance, weight, bias, eps=rest[-1]),)


def _pad(x: Value, amounts: Sequence[int], mode: str, fill: Any) -> Value:
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    shift = fill if isinstance(fill, Constant) else literal(fill) if fill else None
    return spatial.pad(x, sides, mode, shift)


def _attention(q: Operand, k: Operand, v: Operand, mask: Any, dropout: float, *rest: Any) -> Value:
    if dropout > 0:
        raise UnsupportedError("it has dropout, which model.eval() turns off")
    return attention(q, k, v, mask, *rest)


# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    **nonlinear.FIRST_ONLY,
    **jumps.FIRST_ONLY,
    **reductions.FIRST_ONLY,
    **{op: f for rank in (1, 2, 3) for op, f in module_spatial.lowerings(rank).items()},
    "_native_batch_norm_legit_no_training": _batch_norm,
    "pad": _pad,
    "constant_pad_nd": lambda x, amounts, fill: _pad(x, amounts, "constant", fill),
    "permute": lowering.permute,
    "transpose": lowering.transpose,
    "t": lambda x: lowering.transpose(x, 0),
    **each("alias clone detach resolve_neg _to_copy", lambda x: x),
}
ON_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **FIRST_ONLY,
    **nonlinear.ANY_OPERAND,
    **jumps.ALL,
    **reductions.ANY_OPERAND,
    **recurrent.LOWERINGS,
    "scaled_dot_product_attention": _attention,
    "add": partial(_with_alpha, lowering.add),
    **each("sub subtract", partial(_with_alpha, lowering.subtract)),
    "rsub": lambda a, b, alpha: _with_alpha(lowering.subtract, b, a, alpha),
    **each("mul multiply", lambda a, b: lowering.multiply(operand(a), operand(b))),
    **each("div divide true_divide", jumps.divide),
    **each("neg negative _neg_view", lambda x: lowering.scaled(x, -1)),
    "linear": _linear,
    "bilinear": _bilinear,
    **each("matmul linalg_matmul mm bmm mv dot", lowering.matmul),
    **each("addmm addmv baddbmm", _addmm),
    **each("cat concat concatenate", lowering.concat),
    "stack": lowering.stack,
    "copy": lambda old, new: lowering.expand(lowering.floating(new), old.shape),
    "type_as": lambda x, other: lowering.floating(x),
    "where": lambda mask, a, b: entrywise.where(mask, operand(a), operand(b)),
    "masked_fill": lambda x, mask, fill: entrywise.where(mask, operand(fill), x),
}
