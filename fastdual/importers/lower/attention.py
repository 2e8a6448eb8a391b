"""Scaled dot-product attention (Vaswani et al., 2017), and a softmax whose rows may lack a key."""

import math

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, literal
from fastdual.importers.lower import lowering, masks, nonlinear, operands
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.lower.recipes import is_fixed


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
    """Each operand is (..., heads, length, width). A query that has no key gives zeros.

    A boolean mask says which keys count, and any other is added to the scores. If `grouped`, each
    head of the keys serves several of the queries. A `cap` above 0 limits the scores, by a tanh.
    """
    builder = lowering.builder_of(query, key, value, mask)
    if grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    # The factor goes on the queries, where the weights of their projection can absorb it.
    query = operands.scale(query, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    keys = operands.permute(key, (*range(len(key.shape) - 2), -1, -2))
    scores = lowering.as_value(builder, operands.matmul(query, keys))
    if cap > 0:
        squashed = nonlinear.elementwise("tanh", lowering.scale_shift(scores, literal(1 / cap)))
        scores = lowering.scale_shift(squashed, literal(cap))
    keep = None
    if causal:
        keep = literal(torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril())
    if isinstance(mask, Constant) and mask.example.dtype == torch.bool:
        keep = masks.both(keep, mask)
    elif mask is not None:
        scores = lowering.add(scores, mask)
    shares, keyless = guarded_softmax(scores, -1, keep)
    if keyless.any():
        shares = lowering.where(literal(keyless), literal(0.0), shares)
    return lowering.matmul(shares, value)


def guarded_softmax(x: Value, axis: int, keep: Constant | None = None) -> tuple[Value, Tensor]:
    """A softmax, and where it is NaN since a row never has a key. Such a row gets finite values."""
    scores, visible = masks.unmasked(x, [axis])
    if (counts := masks.both(keep, visible)) and is_fixed(counts):
        keyless = ~counts.example.expand(x.shape).any(axis, keepdim=True).expand(x.shape)
        return nonlinear.softmax(scores, axis, literal(counts.example | keyless)), keyless
    return nonlinear.softmax(x, axis, keep), torch.zeros(x.shape, dtype=torch.bool, device="cpu")


def _for_each_head(x: Operand, heads: int) -> Operand:
    copies = heads // x.shape[-3]
    return operands.rearrange(x, lambda z: z.repeat_interleave(copies, -3))
