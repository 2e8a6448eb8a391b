"""Regions for text, in embedding space: (batch, tokens, width)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import in_blocks
from fastdual.layers.nonlinear import PerGroup
from fastdual.regions.arguments import broadcasts, require, require_batch, require_finite
from fastdual.regions.coordinates import Mixture
from fastdual.regions.norms import sum_of_largest
from fastdual.regions.shapes import Ball, Box, Region
from fastdual.regions.support import BoxSupport, Sizes, Support, box_support, examples_of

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
    ids, others = _candidates(table, ids, substitutes, positions)
    lower = upper = table[ids]
    for column in others.unbind(2):
        vectors = table[column]
        lower, upper = lower.minimum(vectors), upper.maximum(vectors)
    return Box(lower, upper)


def substitutions(
    embedding: nn.Module | Tensor,
    ids: Tensor,
    substitutes: Mapping[int, Iterable[int]] | Tensor,
    budget: int | Sequence[int] | Tensor | None = None,
    positions: Positions | None = None,
) -> Substitutions:
    """The sentences in which at most `budget` tokens are replaced (Huang et al. 2019).

    budget: one number, or one for each example. Without it, any number of tokens may change.
    The other arguments are those of `substitution_box`, which holds this region.
    """
    table = _table(embedding)
    ids, others = _candidates(table, ids, substitutes, positions)
    count = _as_ids(ids.shape[1] if budget is None else budget, "budget", table)
    if count.shape not in ((), (1,), (len(ids),)):
        raise ValueError(f"budget has shape {tuple(count.shape)}; give one number, or {len(ids)}")
    require(count >= 0, "the budget is negative", "give a number of tokens, or None for any")
    # As in the module's own look-up, the padding's row gets no gradient.
    padding = getattr(embedding, "padding_idx", None)
    x, options = (F.embedding(own, table, padding) for own in (ids, others))
    require_batch(x, "the embedding")
    require_finite(options, "the embedding")
    return Substitutions(x, options, count.expand(len(ids)))


@dataclass(frozen=True, eq=False)
class Substitutions(Region):
    """A finite set. A bound holds on its convex hull too."""

    x: Tensor  # (batch, tokens, width)
    options: Tensor  # (batch, tokens, count, width), filled up with each token's own embedding
    budget: Tensor  # (batch,)

    def __getitem__(self, examples: slice | Tensor) -> Substitutions:
        return Substitutions(self.x[examples], self.options[examples], self.budget[examples])

    def to(self, dtype: torch.dtype) -> Substitutions:
        return Substitutions(self.x.to(dtype), self.options.to(dtype), self.budget)

    @property
    def anchor(self) -> Tensor:
        return self.x

    def hull(self) -> tuple[Tensor, Tensor]:
        changes = self.budget[:, None, None] > 0
        lower, upper = self.x.minimum(self.options.amin(2)), self.x.maximum(self.options.amax(2))
        return lower.where(changes, self.x), upper.where(changes, self.x)

    def support(self, outward: bool = False) -> Support:
        mixture = Mixture(self.x, self.options - self.x[:, :, None], self.budget[:, None, None])
        return SubstitutionSupport(self.x, mixture, box_support(*self.hull()))

    def contains(self, points: Tensor) -> Tensor:
        is_word = (points == self.rounding_box(points).lower).flatten(1).all(1)
        return is_word & ((points != self.x).any(2).sum(1) <= self.budget)

    def rounding_box(self, points: Tensor) -> Interval:
        """Each token's nearest word, and nothing around it."""
        words = torch.cat([self.x[:, :, None], self.options], 2)
        nearest = (words - points[:, :, None]).abs().amax(3, keepdim=True).argmin(2, keepdim=True)
        chosen = words.take_along_dim(nearest, 2)[:, :, 0].to(points.dtype)
        return Interval(chosen, chosen)


@dataclass(frozen=True, eq=False)
class SubstitutionSupport(Support):
    """σ is the sum of the largest gains, where a token's gain is that of its best substitute."""

    centre: Tensor
    mixture: Mixture
    box: BoxSupport

    takes_shared_rows = True

    def __call__(self, v: Tensor, per_group: PerGroup, overwrite: bool = False) -> Tensor:
        own = self.mixture[examples_of(per_group, self.centre)]
        return -own.least(-own.cost(v))

    def of_shared_rows(self, v: Tensor) -> Tensor:
        """Each token meets only the rows that read it, which in a convolution are few."""
        moves, budget = self.mixture.moves, self.mixture.budget
        reads = v.detach().ne(0).any(2).T
        rows = reads.byte().topk(max(1, int(reads.sum(1).max()))).indices
        readers = v.transpose(0, 1).take_along_dim(rows[..., None], 1)

        def of_block(examples: Tensor) -> Tensor:
            gains = torch.einsum("epmw,prw->epmr", moves[examples], readers).max(2).values.relu()
            every = gains.new_zeros(len(examples), *reads.shape)
            every = every.scatter(2, rows.expand_as(gains), gains)
            return sum_of_largest(every.mT, budget[examples])

        examples = torch.arange(len(moves), device=v.device)
        width = rows.numel() * moves.shape[2] + reads.numel()
        return torch.cat([of_block(block) for block in in_blocks(examples, width)])

    def __getitem__(self, examples: slice | Tensor) -> SubstitutionSupport:
        return SubstitutionSupport(
            self.centre[examples], self.mixture[examples], self.box[examples]
        )

    def enclosure(self) -> BoxSupport:
        return self.box

    def sizes(self) -> Sizes:
        """A gain is a sum over the width, whose terms may cancel."""
        deviation = (self.box.centre - self.centre).abs() + self.box.radius
        return Sizes(deviation, deviation, terms=1, cancelling=self.centre.shape[2] + 2)

    def coordinates(self) -> Mixture:
        return self.mixture


def _candidates(
    table: Tensor,
    ids: Tensor,
    substitutes: Mapping[int, Iterable[int]] | Tensor,
    positions: Positions | None,
) -> tuple[Tensor, Tensor]:
    """The ids, and (batch, tokens, count) of their substitutes, filled up with their own."""
    ids = _as_ids(ids, "ids", table)
    if ids.dim() != 2 or ids.numel() == 0:
        raise ValueError(f"ids has shape {tuple(ids.shape)}; give (batch, tokens)")
    remedy = f"use 0 to {len(table) - 1}"
    require((ids >= 0) & (ids < len(table)), "an id is outside the vocabulary", remedy)
    if isinstance(substitutes, Mapping):
        present, places = ids.unique(return_inverse=True)
        by_id = {int(key): listed for key, listed in substitutes.items()}
        lists = [[int(i) for i in by_id.get(own, ())] for own in present.tolist()]
        count = max(1, *map(len, lists))
        padded = [listed + [-1] * (count - len(listed)) for listed in lists]
        substitutes = ids.new_tensor(padded)[places]
    others = _as_ids(substitutes, "substitutes", table)
    if others.dim() != 3 or others.shape[:2] != ids.shape:
        raise ValueError(
            f"substitutes has shape {tuple(others.shape)}; give ({len(ids)}, {ids.shape[1]}, count)"
        )
    known = (others >= -1) & (others < len(table))
    require(known, "a substitute is outside the vocabulary", f"{remedy}, or −1 for none")
    others = F.pad(others, (0, 1), value=-1) if others.shape[2] == 0 else others
    allowed = others >= 0
    if positions is not None:
        allowed &= _chosen(positions, ids).unsqueeze(2)
    return ids, others.where(allowed, ids.unsqueeze(2))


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
