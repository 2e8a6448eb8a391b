"""The nonlinear operations that both importers call, in terms of the graph's ops.

They follow the conventions of `lowering`.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value, per_example
from fastdual.importers.lower.lowering import Operand, elementwise, reshape
from fastdual.importers.lower.masks import both, unmasked, without_hidden

# A maximum of n entries has n planes of n slopes, so a longer one is taken in groups.
LONGEST_MAX = 32


def clamp(x: Operand, low: Operand | None, high: Operand | None) -> Value:
    """Where the limits cross, the upper one wins."""
    y = lowering.as_value(lowering.builder_of(x, low, high), x)
    if isinstance(low, Value) or isinstance(high, Value):
        y = maximum(y, low) if low else y
        return minimum(y, high) if high else y
    return elementwise("clamp", y, {"low": low, "high": high}) if low or high else y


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
    return lowering.scaled(max_over(lowering.scaled(x, -1), axes, keepdim), -1)


def softmax(x: Value, axis: int, keep: Constant | None = None) -> Value:
    """`keep` holds booleans that broadcast to x. Where it is false the result is 0.

    Keys that a −∞ hides, added or filled in, join those.
    """
    x, visible = unmasked(x, [axis])
    keep, shape = both(keep, visible), x.shape
    if keep is not None:
        keep = derive(lambda k: k.expand(shape).transpose(axis, -1), keep)
        keep = lowering.without_batch(keep, keep.shape)
    moved, weights = lowering.transpose(x, axis), {"keep": keep}
    scores = reshape(moved, (1, 1)) if moved.shape == (1,) else moved
    d = x.builder.add("differences", [scores], (*scores.shape, scores.shape[-1]), weights)
    p = x.builder.add("softmax", [d], scores.shape, weights)
    return lowering.transpose(reshape(p, moved.shape), axis)


def guarded_softmax(x: Value, axis: int, keep: Constant | None = None) -> tuple[Value, Tensor]:
    """A softmax, and where it is NaN since a row never has a key. Such a row gets finite values."""
    scores, visible = unmasked(x, [axis])
    if (counts := both(keep, visible)) and counts.is_fixed:
        keyless = ~counts.example.expand(x.shape).any(axis, keepdim=True).expand(x.shape)
        return softmax(scores, axis, literal(counts.example | keyless)), keyless
    return softmax(x, axis, keep), torch.zeros(x.shape, dtype=torch.bool, device="cpu")


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
    cap: float = 0,
) -> Value:
    """Scaled dot-product attention (Vaswani et al., 2017). A query that has no key gives zeros.

    Each operand is (..., heads, length, width).
    A boolean mask says which keys count, and any other is added to the scores. If `grouped`, each
    head of the keys serves several of the queries. A `cap` above 0 limits the scores, by a tanh.
    """
    builder = lowering.builder_of(query, key, value, mask)
    if grouped:
        heads = query.shape[-3]
        key, value = (
            lowering.rearrange(x, lambda z: z.repeat_interleave(heads // z.shape[-3], -3))
            for x in (key, value)
        )
    # The factor goes on the queries, where the weights of their projection can absorb it.
    query = lowering.scaled(query, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    scores = lowering.as_value(builder, lowering.matmul(query, lowering.transpose(key)))
    if cap > 0:
        squashed = elementwise("tanh", lowering.scale_shift(scores, literal(1 / cap)))
        scores = lowering.scale_shift(squashed, literal(cap))
    keep = None
    if causal:
        keep = literal(torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril())
    if isinstance(mask, Constant) and mask.example.dtype == torch.bool:
        keep = both(keep, mask)
    elif mask is not None:
        scores = lowering.add(scores, mask)
    shares, keyless = guarded_softmax(scores, -1, keep)
    if keyless.any():
        shares = lowering.where(literal(keyless), literal(0.0), shares)
    return lowering.matmul(shares, value)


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
