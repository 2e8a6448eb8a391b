"""The table from aten operations to their lowerings. Each takes the op's own arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, fx

from fastdual.constants import Constant, derive, literal
from fastdual.errors import UnsupportedError
from fastdual.importers import lowering, lowering_spatial, module_folding, module_spatial
from fastdual.importers.builder import Value
from fastdual.importers.lowering import Operand
from fastdual.importers.module_folding import leaves, substitute

Number = Operand | float

REMEDY = "rewrite it with affine operations and ReLU, or take it out of the model"
REMEDIES = {
    **dict.fromkeys(
        ("dropout", "native_dropout", "bernoulli", "_native_batch_norm_legit_functional"),
        "call model.eval(), and pass training=self.training",
    ),
    **dict.fromkeys(
        ("_native_batch_norm_legit", "native_batch_norm"),
        "normalise by running statistics, and call model.eval()",
    ),
    **dict.fromkeys(("cond", "while_loop"), "make it run the same operations for every input"),
    **dict.fromkeys(("softmax", "log_softmax"), "bound the logits before it"),
    "_to_copy": "keep the model in float32 or float64",
}


def check(op: str, target: Any, args: Any) -> None:
    """Refuse what is no fixed function, whether or not it touches the input."""
    if op in ("cond", "while_loop"):
        raise UnsupportedError("data-dependent control flow")
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "attention" not in op:
        raise UnsupportedError("it is random")


def lower(op: str, node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Lower a call with at least one `Value` among its arguments."""
    if op in ON_NODES:
        return ON_NODES[op](node, *args, **kwargs)
    if op not in ON_ARGUMENTS:
        raise UnsupportedError
    if op in FIRST_ONLY and (not isinstance(args[0], Value) or leaves(args[1:], Value)):
        raise UnsupportedError("its weights depend on the input")
    return ON_ARGUMENTS[op](*args, **kwargs)


def _operand(x: Number) -> Operand:
    return x if isinstance(x, Value | Constant) else literal(float(x))


def _times(x: Number, factor: Number) -> Operand:
    x = _operand(x)
    if factor == 1:
        return x
    if isinstance(x, Value):
        return lowering.multiply(x, _operand(factor))
    return derive(lambda w: w * factor, x)


def _add(a: Number, b: Number, alpha: float = 1) -> Value:
    return lowering.add(_operand(a), _times(b, alpha))


def _subtract(a: Number, b: Number, alpha: float = 1) -> Value:
    return lowering.subtract(_operand(a), _times(b, alpha))


def _divide(a: Number, b: Number, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise UnsupportedError("division with rounding")
    return lowering.divide(_operand(a), _operand(b))


def _product(a: Operand, b: Operand) -> Operand:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return derive(torch.matmul, a, b)
    return lowering.matmul(a, b)


def _addmm(bias: Operand, a: Operand, b: Operand, beta: float = 1, alpha: float = 1) -> Operand:
    product = _times(_product(a, b), alpha)
    return product if beta == 0 else _add(product, bias, beta)


def _linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    plain_bias = bias is None or (isinstance(bias, Constant) and bias.shape == weight.shape[:1])
    if isinstance(weight, Value):
        weight = lowering.permute(weight, range(len(weight.shape))[::-1])
    elif isinstance(x, Value) and len(weight.shape) == 2 and plain_bias:
        return lowering.linear(x, weight, bias if isinstance(bias, Constant) else None)
    else:
        weight = derive(torch.t, weight)
    return _product(x, weight) if bias is None else _addmm(bias, x, weight)


def _convolution(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = geometry
    if transposed:
        return module_spatial.conv_transpose(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return module_spatial.conv(x, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: float) -> Any:
    return (lowering.batch_norm(x, mean, variance, weight, bias, eps=rest[-1]),)


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    if low != 0 or high not in (None, math.inf):
        raise UnsupportedError("only a lower limit of the number 0 is")
    return lowering.relu(x)


def _reduce(
    reduction: Callable[..., Value],
    x: Value,
    axes: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    return reduction(x, axes or range(len(x.shape)), keepdim)


def _pad(x: Value, amounts: Sequence[int], mode: str = "constant", fill: Any = None) -> Value:
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    shift = fill if isinstance(fill, Constant) else literal(fill) if fill else None
    return lowering_spatial.pad(x, sides, mode, shift)


def _stack(operands: Sequence[Operand], axis: int = 0) -> Value:
    shape = list(operands[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return lowering.concat([_reshaped(x, shape) for x in operands], axis)


def _reshaped(x: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return lowering.reshape(x, shape)
    return derive(lambda w: w.reshape(shape), x)


def _copy(destination: Operand, source: Operand, non_blocking: bool = False) -> Operand:
    shape = destination.shape
    if isinstance(source, Value):
        return lowering.expand(source, shape)
    return derive(lambda w: w.expand(shape), lowering.floating(source))


def _transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return lowering.permute(x, order)


def _reshape(node: fx.Node, x: Value, *args: Any) -> Value:
    if leaves(args, torch.dtype):
        raise UnsupportedError("it reinterprets bits")
    return lowering.reshape(x, node.meta["val"].shape)


def _like(node: fx.Node, x: Value, *args: Any, **kwargs: Any) -> Any:
    """An op that reads only the shape of `x`."""
    if leaves(args, Value):
        return lowering.expand(args[0], x.shape)  # `fill` with an activation
    return module_folding.fold(node, (literal(torch.zeros(x.shape, device="cpu")), *args), kwargs)


def _move(node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """An op that only copies entries. Running it on their positions shows where they go."""
    target: Any = node.target
    operands = [*leaves((args, kwargs), Value), *leaves((args, kwargs), Constant)]
    indices = [c for c in operands if isinstance(c, Constant) and not c.example.is_floating_point()]
    sources = [x for x in operands if x not in indices]
    keys = [id(x) for x in (*sources, *indices)]

    def move(*tensors: Tensor) -> Any:
        filled = substitute((args, kwargs), Value | Constant, lambda x: tensors[keys.index(id(x))])
        return target(*filled[0], **filled[1])

    if len(operands) > 1:
        return lowering.select(move, sources, indices)

    def result(traced: Tensor, pick: Callable[[Any], Tensor]) -> Operand:
        if traced.numel() == 0:  # a node cannot be empty, and `cat` drops this constant
            return literal(torch.zeros(traced.shape, device="cpu"))
        sources[0].builder.begin_again()
        return lowering.rearrange(sources[0], lambda z: pick(move(z)))

    if isinstance(node.meta["val"], Tensor):
        return result(node.meta["val"], lambda moved: moved)
    return [result(part, itemgetter(index)) for index, part in enumerate(node.meta["val"])]


def _index_put(node: fx.Node, x: Operand, indices: Any, new: Operand, add: bool = False) -> Any:
    if add:
        raise UnsupportedError("with accumulate=True")
    return _move(node, x, indices, new)


def _where(mask: Constant, a: Number, b: Number) -> Value:
    sources = [_operand(a), _operand(b)]
    return lowering.select(lambda a, b, mask: torch.where(mask, a, b), sources, [mask])


def _each(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


# These take an activation as their first argument, and only there.
FIRST_ONLY: dict[str, Callable[..., Any]] = {
    "relu": lowering.relu,
    **_each("clamp clamp_min clip", _clamp),
    **_each("conv1d conv2d conv3d", module_spatial.conv),
    **_each("conv_transpose1d conv_transpose2d conv_transpose3d", module_spatial.conv_transpose),
    "convolution": _convolution,
    "_native_batch_norm_legit_no_training": _batch_norm,
    **{f"avg_pool{n}d": partial(module_spatial.average_pool, n) for n in (1, 2, 3)},
    **{
        f"{prefix}adaptive_avg_pool{n}d": partial(module_spatial.adaptive_average_pool, n)
        for n in (1, 2, 3)
        for prefix in ("", "_")
    },
    "pad": _pad,
    "constant_pad_nd": lambda x, amounts, fill=0: _pad(x, amounts, "constant", fill),
    "sum": partial(_reduce, lowering.sum_over),
    "mean": partial(_reduce, lowering.mean_over),
    "permute": lowering.permute,
    **_each("transpose t", _transpose),
    **_each("alias clone detach _to_copy", lambda x, **_: x),
}
ON_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **FIRST_ONLY,
    "add": _add,
    **_each("sub subtract", _subtract),
    "rsub": lambda a, b, alpha=1: _subtract(b, a, alpha),
    **_each("mul multiply", lambda a, b: lowering.multiply(_operand(a), _operand(b))),
    **_each("div divide true_divide", _divide),
    **_each("neg negative", lambda x: _times(x, -1)),
    "linear": _linear,
    **_each("matmul linalg_matmul mm bmm mv dot", lowering.matmul),
    **_each("addmm addmv baddbmm", _addmm),
    **_each("cat concat concatenate", lambda parts, axis=0: lowering.concat(parts, axis)),
    "stack": _stack,
    "copy": _copy,
    "type_as": lambda x, other: x if isinstance(x, Value) else lowering.floating(x),
    "where": _where,
    "masked_fill": lambda x, mask, fill: _where(mask, fill, x),
}
# These also read the fx node, for its target or the shape of its result.
ON_NODES: dict[str, Callable[..., Any]] = {
    **_each("view _unsafe_view reshape squeeze unsqueeze", _reshape),
    **_each("zeros_like ones_like full_like empty_like zero fill", _like),
    **_each("new_zeros new_ones new_full new_empty", _like),
    **_each("slice select split split_with_sizes unbind diagonal unfold im2col", _move),
    **_each("index index_select gather take_along_dim tril triu", _move),
    **_each("flip fliplr roll rot90 expand repeat tile repeat_interleave", _move),
    **_each("slice_scatter select_scatter diagonal_scatter hstack vstack dstack", _move),
    **_each("pixel_shuffle pixel_unshuffle channel_shuffle", _move),
    **{f"upsample_nearest{n}d": _move for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _move for n in (1, 2, 3)},
    "index_put": _index_put,
}
