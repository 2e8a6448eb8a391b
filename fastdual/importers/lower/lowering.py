"""The operations that both importers call, each written in terms of the graph's few ops.

They follow torch's conventions on traced shapes. At least one operand is a `Value`, but where the
type is `X`: importers fold operations on constants alone themselves. An `UnsupportedError` says
what is wrong with the operands, and the importer adds which step of the model it was.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from numpy import broadcast_shapes
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal, view_of
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape
from fastdual.importers.lower.builder import Builder, Value, per_example

Operand = Value | Constant
X = TypeVar("X", Value, Constant, Operand)


def reshape(x: X, shape: Sequence[int]) -> X:
    """`shape` may hold one −1."""
    if not isinstance(x, Value):
        return derive(lambda w: w.reshape(shape), x)
    return replace(x, shape=tuple(_blank(x.shape).reshape(*[shape]).shape))


def permute(x: X, order: Sequence[int]) -> X:
    if not isinstance(x, Value):
        return view_of(lambda w: w.permute([*order]), x)
    order = tuple(axis % len(x.shape) for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return x.builder.add("permute", [x], shape, view=x.shape, order=order)


def transpose(x: X, first: int = -2, second: int = -1) -> X:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(x, order)


def rearrange(x: X, move: Callable[[Tensor], Tensor]) -> X:
    """Any `move` that only copies entries or inserts zeros: slice, pad, flip, expand, index."""
    if not isinstance(x, Value):
        return derive(move, x)
    positions = torch.arange(1, math.prod(x.shape) + 1, dtype=torch.float64, device="cpu")
    moved = move(positions.reshape(x.shape))
    if torch.equal(moved.flatten(), positions):
        return reshape(x, moved.shape)
    return x.builder.add("gather", [x], moved.shape, {"index": literal(moved.flatten().long())})


def select(
    move: Callable[..., Tensor], sources: Sequence[Operand], indices: Sequence[Constant]
) -> Value:
    """`move(*sources, *indices)` copies entries from several sources, or where `indices` say.

    The indices and masks are read again on each call, as weights are. To fill by a mask, use
    `where`.
    """
    builder = builder_of(*sources)
    shapes = [x.shape for x in sources]
    sizes = [math.prod(shape) for shape in shapes]

    def moved(*indices: Tensor) -> Tensor:
        device = indices[0].device if indices else "cpu"
        parts = torch.arange(1, sum(sizes) + 1, device=device).split(sizes)
        return move(*map(Tensor.reshape, parts, shapes), *indices)

    if len(sources) == 1:
        joined = as_value(builder, sources[0])
    else:
        filled = [as_value(builder, x) for x in sources if 0 not in x.shape]
        joined = concat([reshape(x, (1, -1)) for x in filled], 1)
    positions = derive(moved, *indices) if indices else literal(moved())
    index = derive(torch.flatten, positions) if indices else literal(positions.example.flatten())
    return builder.add("gather", [joined], positions.shape, {"index": index})


def where(mask: Constant, a: Operand, b: Operand) -> Value:
    """`a` where `mask` is true, and `b` elsewhere. A softmax finds the keys that this hides."""
    if isinstance(a, Value) and isinstance(b, Value):
        return select(lambda a, b, mask: torch.where(mask, a, b), [a, b], [mask])
    x, fill = value_and_constant(a, b)
    kept = mask if x is a else derive(torch.logical_not, mask)
    shift = derive(lambda k, w: w.where(~k, 0.0), kept, fill)
    return scale_shift(x, derive(lambda k, w: k.to(w.dtype), kept, fill), shift)


def expand(x: X, shape: Sequence[int]) -> X:
    if tuple(shape) == x.shape:
        return x
    return rearrange(x, lambda z: z.expand(*[shape]))


def builder_of(*operands: Operand | None) -> Builder:
    return next(x.builder for x in operands if isinstance(x, Value))


def as_value(builder: Builder, operand: Operand) -> Value:
    """A constant where only a node can stand: zeros, shifted."""
    if isinstance(operand, Value):
        return operand
    zeros = rearrange(builder.value_at(0), lambda z: z.new_zeros(operand.shape))
    return scale_shift(zeros, shift=operand)


def concat(operands: Sequence[Operand], axis: int) -> Value:
    builder = builder_of(*operands)
    parts = [as_value(builder, x) for x in operands if 0 not in x.shape]
    if len(parts) == 1:
        return parts[0]
    shape = torch.cat([_blank(x.shape) for x in parts], axis).shape
    return builder.add("concat", parts, shape, outer=math.prod(shape[: axis % len(shape)]))


def stack(operands: Sequence[Operand], axis: int) -> Value:
    shape = list(operands[0].shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return concat([reshape(x, shape) for x in operands], axis)


def sum_over(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    axes = tuple(sorted({axis % len(x.shape) for axis in axes})) if x.shape else ()
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes
    ]
    if math.prod(shape) == math.prod(x.shape):
        return reshape(x, shape)
    return x.builder.add("sum", [x], shape, view=x.shape, axes=axes)


def mean_over(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    total = sum_over(x, axes, keepdim)
    return scaled(total, math.prod(total.shape) / math.prod(x.shape))


def elementwise(
    op: str, x: Value, weights: Mapping[str, Constant | None] | None = None, **options: Any
) -> Value:
    """A function of each entry, whose `weights` broadcast against x."""
    given = {key: floating(w) for key, w in (weights or {}).items() if w is not None}
    shape = broadcast_shapes(x.shape, *(w.shape for w in given.values()))
    fitted = {key: without_batch(w, shape) for key, w in given.items()}
    return x.builder.add(op, [expand(x, shape)], shape, fitted, **options)


def scale_shift(
    x: Value,
    scale: Constant | None = None,
    shift: Constant | None = None,
    shift_terms: Constant | None = None,
) -> Value:
    """scale∘x + shift, with broadcasting. A shift that is a sum comes with its terms' size."""
    weights = {"scale": scale, "shift": shift, "shift_terms": shift_terms}
    return elementwise("scale_shift", x, weights)


def scaled(x: X, factor: float | Constant) -> X:
    if factor == 1:
        return x
    number = factor if isinstance(factor, Constant) else literal(float(factor))
    return scale_shift(x, number) if isinstance(x, Value) else derive(torch.mul, x, number)


def add(a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        shape = broadcast_shapes(a.shape, b.shape)
        return a.builder.add("add", [expand(a, shape), expand(b, shape)], shape)
    x, constant = value_and_constant(a, b)
    return scale_shift(x, shift=constant)


def subtract(a: Operand, b: Operand) -> Value:
    if isinstance(b, Constant):
        return add(a, derive(torch.neg, b))
    if isinstance(a, Constant):
        return scale_shift(b, literal(-1.0), a)
    return add(a, scale_shift(b, literal(-1.0)))


def multiply(a: Operand, b: Operand) -> Value:
    if isinstance(a, Constant) or isinstance(b, Constant):
        return scale_shift(*value_and_constant(a, b))
    shape = broadcast_shapes(a.shape, b.shape)
    if a == b:
        return a.builder.add("square", [a], shape)
    full = (1, *per_example(shape))
    factors = [reshape(x, (*[1] * (len(full) - len(x.shape)), *x.shape)) for x in (a, b)]
    return reshape(a.builder.add("product", factors, full), shape)


def divide(a: Operand, b: Operand) -> Value:
    if isinstance(b, Constant):
        return multiply(a, derive(torch.reciprocal, floating(b)))
    inverse = b.builder.add("reciprocal", [b], b.shape)
    if isinstance(a, Constant) and a.is_always(1):
        return expand(inverse, broadcast_shapes(a.shape, b.shape))
    return multiply(a, inverse)


def relu(x: Value) -> Value:
    return x.builder.add("relu", [x], x.shape)


def linear(x: Value, weight: Constant, bias: Constant | None = None) -> Value:
    """x Wᵀ + b, with W of shape (outputs, inputs) and b of shape (outputs,)."""
    if x.shape[-1:] != weight.shape[1:]:
        raise UnsupportedError(f"a product of the shapes {x.shape} and {weight.shape[::-1]}")
    shape = (*x.shape[:-1], weight.shape[0])
    return x.builder.add("linear", [x], shape, {"weight": weight, "bias": bias})


def matmul(a: X, b: Operand) -> X | Value:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return derive(torch.matmul, a, b)
    if not a.shape or a.shape[-1:] != b.shape[-2:][:1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} have no matrix product")
    # A vector has neither rows nor columns.
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    if isinstance(a, Value) and isinstance(b, Value):
        return reshape(_matrix_product(a, b), shape)
    x, weight = value_and_constant(a, b)
    if len(weight.shape) == 1:
        rows = x if x is a or len(x.shape) == 1 else transpose(x)
        return reshape(linear(rows, derive(lambda w: w[None], weight)), shape)
    if x is b:  # W x = (xᵀ Wᵀ)ᵀ
        if len(x.shape) == 1:
            return matmul(x, transpose(weight))
        return transpose(matmul(transpose(x), transpose(weight)))
    return reshape(_times_matrices(x, weight), shape)


def _times_matrices(x: Value, weight: Constant) -> Value:
    if math.prod(weight.shape[:-2]) == 1:
        return linear(x, view_of(lambda w: w.reshape(w.shape[-2:]).T, weight))
    rows = x if len(x.shape) > 1 else reshape(x, (1, -1))
    stack = broadcast_shapes(rows.shape[:-2], weight.shape[:-2])
    full = (*stack, rows.shape[-2], weight.shape[-1])
    weights = {"weight": without_batch(weight, full)}
    rows = expand(rows, (*stack, *rows.shape[-2:]))
    return x.builder.add("batched_matmul", [rows], full, weights)


def _matrix_product(a: Value, b: Value) -> Value:
    a = a if len(a.shape) > 1 else reshape(a, (1, -1))
    b = b if len(b.shape) > 1 else reshape(b, (-1, 1))
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    stack = stack if stack[:1] == (1,) else (1, *stack)
    factors = [expand(x, (*stack, *x.shape[-2:])) for x in (a, b)]
    return a.builder.add("matmul", factors, (*stack, a.shape[-2], b.shape[-1]))


def _blank(shape: Shape) -> Tensor:
    """A tensor of this shape that takes no memory. The meta device takes seconds on first use."""
    return torch.empty((), dtype=torch.bool, device="cpu").expand(shape)


def value_and_constant(a: Operand, b: Operand) -> tuple[Value, Constant]:
    if isinstance(a, Value) and isinstance(b, Constant):
        return a, floating(b)
    assert isinstance(a, Constant)
    assert isinstance(b, Value)
    return b, floating(a)


def floating(x: X) -> X:
    return x if isinstance(x, Value) or x.example.is_floating_point() else derive(Tensor.double, x)


def without_batch(constant: Constant, shape: Shape) -> Constant:
    """A weight for a value of `shape`, without the traced batch axis, which its node lacks."""
    rank = len(per_example(shape))
    if len(constant.shape) <= rank:
        return constant
    return derive(lambda w: w.reshape(w.shape[w.dim() - rank :]), constant)
