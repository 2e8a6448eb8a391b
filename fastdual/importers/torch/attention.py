"""`F.scaled_dot_product_attention`, and what torch's Transformer stacks need to be exported."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.importers.lower.lowering import Operand
from fastdual.importers.lower.operands import (
    matmul_operands,
    permute_operand,
    rearrange_operand,
    scale_operand,
)

STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Operand:
    if dropout_p > 0:
        raise UnsupportedError("it has dropout, which model.eval() turns off")
    builder = next(x.builder for x in (query, key, value, attn_mask) if isinstance(x, Value))
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    # The factor goes on the queries, where the weights of their projection can absorb it.
    query = scale_operand(query, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    scores = matmul_operands(query, permute_operand(key, (*range(len(key.shape) - 2), -1, -2)))
    keep = None
    if is_causal:
        keep = literal(torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril())
    if isinstance(attn_mask, Constant) and attn_mask.example.dtype == torch.bool:
        keep = attn_mask if keep is None else derive(torch.logical_and, keep, attn_mask)
    elif attn_mask is not None:
        scores = lowering.add(lowering.as_value(builder, scores), attn_mask)
    shares = nonlinear.softmax(lowering.as_value(builder, scores), -1, keep)
    return lowering.matmul(shares, value)


def _for_each_head(x: Operand, heads: int) -> Operand:
    copies = heads // x.shape[-3]
    return rearrange_operand(x, lambda z: z.repeat_interleave(copies, -3))


def without_causal_guess(stack: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A pre-hook. Unless told, a stack compares its mask with the causal one, which export cannot.

    The answer only picks a faster kernel, so "no" changes nothing.
    """
    call = inspect.signature(stack.forward).bind(*args, **kwargs)
    for hint in ("is_causal", "tgt_is_causal"):
        if hint in call.signature.parameters and call.arguments.get(hint) is None:
            call.arguments[hint] = False
    return call.args, call.kwargs
