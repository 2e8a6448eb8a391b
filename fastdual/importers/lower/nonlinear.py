"""The nonlinear operations that both importers call, in terms of the graph's ops.

They follow the conventions of `lowering`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value, per_example
from fastdual.importers.lower.lowering import Operand, at_most_rank, broadcast, reshape
from fastdual.importers.lower.masks import both, unmasked, without_hidden

# No layer has this op. It holds the place of an erf, which must turn out to be a part of a GELU.
LONE_ERF = "lone_erf"
HIGHEST_POWER = 16
ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}

# A maximum of n entries has n planes of n slopes, so a longer one is taken in groups.
LONGEST_MAX = 32


def elementwise(
    op: str, x: Value, weights: dict[str, Constant] | None = None, **options: Any
) -> Value:
    """A function of each entry, whose `weights` broadcast against x."""
    weights = weights or {}
    shape = broadcast(x.shape, *(w.shape for w in weights.values()))
    rank = len(per_example(shape))
    fitted = {key: at_most_rank(lowering.floating(w), rank) for key, w in weights.items()}
    return x.builder.add(op, [lowering.expand(x, shape)], shape, fitted, **options)


def clamp(x: Operand, low: Operand | None, high: Operand | None) -> Value:
    """Where the limits cross, the upper one wins."""
    y = lowering.as_value(lowering.builder_of(x, low, high), x)
    if isinstance(low, Value) or isinstance(high, Value):
        y = maximum(y, low) if low else y
        return minimum(y, high) if high else y
    limits = {key: w for key, w in (("low", low), ("high", high)) if w is not None}
    return elementwise("clamp", y, limits) if limits else y


def power(x: Value, exponent: float) -> Value:
    if exponent in ROOTS:
        return elementwise(ROOTS[exponent], x)
    if not (abs(exponent) <= HIGHEST_POWER and exponent == int(exponent)):
        raise UnsupportedError(
            f"the exponent {exponent}; only ±0.5 and integers up to ±{HIGHEST_POWER} are covered"
        )
    if exponent < 0:
        # The reciprocal comes first: the box of a product may reach 0 where that of x does not.
        return power(elementwise("reciprocal", x), -exponent)
    if exponent == 0:
        return lowering.scale_shift(x, literal(0.0), literal(1.0))
    if exponent == 1:
        return x
    even = elementwise("square", power(x, exponent // 2))
    return lowering.multiply(even, x) if exponent % 2 else even


def maximum(a: Operand, b: Operand) -> Value:
    """Of two activations it is b + relu(a − b), whose box knows how the two move together."""
    if isinstance(a, Value) and isinstance(b, Value):
        return lowering.add(b, lowering.relu(lowering.subtract(a, b)))
    x, limit = lowering.value_and_constant(a, b)
    return clamp(x, limit, None)


def minimum(a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        return lowering.subtract(a, lowering.relu(lowering.subtract(a, b)))
    x, limit = lowering.value_and_constant(a, b)
    return clamp(x, None, limit)


def max_over(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    axes = sorted({axis % len(x.shape) for axis in axes})
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i in others]
    outer = (1, *per_example(tuple(x.shape[axis] for axis in others)))
    vectors = reshape(lowering.permute(without_hidden(x, axes), [*others, *axes]), (*outer, -1))
    while vectors.shape[-1] > LONGEST_MAX:
        groups = -(-vectors.shape[-1] // LONGEST_MAX)
        index = torch.arange(groups * LONGEST_MAX, device="cpu").clamp(max=vectors.shape[-1] - 1)
        grouped = lowering.rearrange(vectors, partial(torch.index_select, dim=-1, index=index))
        vectors = x.builder.add("max", [reshape(grouped, (*outer, groups, -1))], (*outer, groups))
    if vectors.shape[-1] > 1:
        vectors = x.builder.add("max", [vectors], outer)
    return reshape(vectors, shape)


def min_over(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    minus = literal(-1.0)
    return lowering.scale_shift(max_over(lowering.scale_shift(x, minus), axes, keepdim), minus)


def softmax(x: Value, axis: int, keep: Constant | None = None) -> Value:
    """`keep` holds booleans that broadcast to x. Where it is false the result is 0.

    Keys that a −∞ hides, added or filled in, join those.
    """
    x, visible = unmasked(x, [axis])
    keep, shape = both(keep, visible), x.shape
    if keep is not None:
        keep = derive(lambda k: k.expand(shape).transpose(axis, -1), keep)
        keep = at_most_rank(keep, len(per_example(keep.shape)))
    moved, weights = lowering.transpose(x, axis), {"keep": keep}
    scores = reshape(moved, (1, 1)) if moved.shape == (1,) else moved
    d = x.builder.add("differences", [scores], (*scores.shape, scores.shape[-1]), weights)
    p = x.builder.add("softmax", [d], scores.shape, weights)
    return lowering.transpose(reshape(p, moved.shape), axis)


def layer_norm(
    x: Value,
    axes: int,
    weight: Constant | None,
    bias: Constant | None,
    eps: float,
    centred: bool = True,
) -> Value:
    """LayerNorm (Ba, Kiros and Hinton, 2016) over the last `axes` axes.

    Without `centred` it is RMSNorm (Zhang and Sennrich, 2019).
    """
    if not eps > 0:
        raise UnsupportedError(f"a normalisation with eps={eps}, which can divide by zero")
    n = math.prod(x.shape[len(x.shape) - axes :])
    d = x if axes == 1 and len(x.shape) > 1 and x.shape[0] == 1 else reshape(x, (1, -1, n))
    if centred:
        d = x.builder.add("centre", [d], d.shape)
    squares = lowering.sum_over(elementwise("square", d), [-1], keepdim=True)
    scale = elementwise("rsqrt", lowering.scale_shift(squares, literal(1 / n), literal(eps)))
    y = x.builder.add("normalise", [d, scale], d.shape, limit=math.sqrt(n - centred))
    y = reshape(y, x.shape)
    return y if weight is None and bias is None else lowering.scale_shift(y, weight, bias)
