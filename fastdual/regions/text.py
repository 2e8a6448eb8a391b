"""Regions for text, in embedding space: (batch, tokens, width)."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fastdual.regions.shapes import Ball, Box, broadcasts, require

Positions = Tensor | Sequence[int] | Sequence[Sequence[int]]


def token_ball(x: Tensor, positions: Positions, eps: float | Tensor, p: float = math.inf) -> Ball:
    """One ball over the embeddings at `positions` together (Shi et al. 2020). The rest are fixed.

    positions: token indices for all examples, a list of them for each example, or booleans of
        shape (batch, tokens) or (tokens,).
    """
    ball = Ball(x, eps, p)
    if x.dim() != 3:
        raise ValueError(f"the embeddings have shape {tuple(x.shape)}; give (batch, tokens, width)")
    free = _chosen(positions, x).unsqueeze(2)
    if p == math.inf:
        return Ball(x, ball.radius() * free)
    return Ball(x, eps, p, clip=(x.masked_fill(free, -math.inf), x.masked_fill(free, math.inf)))


def substitution_box(
    embedding: nn.Module | Tensor,
    ids: Tensor,
    substitutes: Mapping[int, Iterable[int]] | Tensor,
    positions: Positions | None = None,
) -> Box:
    """The smallest box that holds each token's embedding and its substitutes' (Jia et al. 2019).

    embedding: an `nn.Embedding`, or its table (vocabulary, width).
    ids: (batch, tokens).
    substitutes: the ids that may replace each id, or a (batch, tokens, count) tensor of ids for
        each place, filled up with −1.
    positions: where substitution is allowed, as for `token_ball`. Everywhere, unless given.
    """
    table = _table(embedding)
    ids = _as_ids(ids, "ids", table)
    if ids.dim() != 2 or ids.numel() == 0:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; give (batch, tokens)")
    remedy = f"use 0 to {len(table) - 1}"
    require((ids >= 0) & (ids < len(table)), "an id is outside the vocabulary", remedy)
    if isinstance(substitutes, Mapping):
        by_id = {int(key): [int(i) for i in listed] for key, listed in substitutes.items()}
        lists = [by_id.get(own, []) for own in ids.flatten().tolist()]
        count = max(1, *map(len, lists))
        padded = [listed + [-1] * (count - len(listed)) for listed in lists]
        substitutes = ids.new_tensor(padded).unflatten(0, ids.shape)
    others = _as_ids(substitutes, "substitutes", table)
    if others.dim() != 3 or others.shape[:2] != ids.shape:
        raise ValueError(
            f"substitutes has shape {tuple(others.shape)}; give ({len(ids)}, {ids.shape[1]}, count)"
        )
    known = (others >= -1) & (others < len(table))
    require(known, "a substitute is outside the vocabulary", f"{remedy}, or −1 for none")
    lower = upper = table[ids]
    allowed = others >= 0
    if positions is not None:
        allowed &= _chosen(positions, lower).unsqueeze(2)
    for column in others.where(allowed, ids.unsqueeze(2)).unbind(2):
        vectors = table[column]
        lower, upper = lower.minimum(vectors), upper.maximum(vectors)
    return Box(lower, upper)


def _table(embedding: nn.Module | Tensor) -> Tensor:
    if isinstance(embedding, nn.Embedding):
        if type(embedding).forward is not nn.Embedding.forward or embedding.max_norm is not None:
            raise ValueError(
                "the embedding does more than look rows up; give the table of its results, "
                "embedding(torch.arange(vocabulary))"
            )
        embedding = embedding.weight
    if not isinstance(embedding, Tensor) or embedding.dim() != 2:
        raise ValueError("give an nn.Embedding, or its table of shape (vocabulary, width)")
    return embedding


def _as_ids(given: object, name: str, like: Tensor) -> Tensor:
    ids = torch.as_tensor(given, device=like.device)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise ValueError(f"{name} has dtype {ids.dtype}; give integers")
    return ids.long()


def _chosen(positions: Positions, x: Tensor) -> Tensor:
    """Booleans of shape (batch, tokens)."""
    batch, tokens = x.shape[:2]
    try:
        given = torch.as_tensor(positions, device=x.device)
    except ValueError:  # lists of different lengths
        given = None
    if given is not None and given.dtype == torch.bool:
        if not broadcasts(given, (batch, tokens)) or given.shape[-1:] != (tokens,):
            raise ValueError(f"positions has shape {tuple(given.shape)}; give ({batch}, {tokens})")
        return given.expand(batch, tokens)
    rows = [given] * batch if given is not None and given.dim() < 2 else list(positions)
    if len(rows) != batch:
        raise ValueError(f"positions has {len(rows)} lists; give one for each of {batch} examples")
    chosen = torch.zeros(batch, tokens, dtype=torch.bool, device=x.device)
    for example, row in enumerate(rows):
        indices = _as_ids(row, "positions", x)
        inside = (indices >= -tokens) & (indices < tokens)
        require(inside, "a position is outside the sequence", f"use 0 to {tokens - 1}")
        chosen[example, indices] = True
    return chosen
