"""What planes below a case's terms say about a box of inputs. Everything is rounded outward.

A plane is held as its least value in the box and its slopes: at any point of the box it is
least + Σ |slope|·(the distance from its lowest corner). Planes are (..., terms) and (..., terms,
inputs), and a case can hold only where all its planes are at most 0.
"""

import math

import torch
from torch import Tensor

from fastdual.regions.constrained import Constrained

DOUBLE = torch.finfo(torch.float64)
SWEEPS = 3  # over the terms, in search of their best mixture


def less(bound: Tensor, level: Tensor) -> Tensor:
    """At most bound − level, and of its sign."""
    difference = (bound - level).nan_to_num(-math.inf, DOUBLE.max, -math.inf)
    return difference - 2 * DOUBLE.eps * difference.abs()


def of_constraints(region: Constrained) -> tuple[Tensor, Tensor]:
    """The planes A·z − b, as (boxes, constraints)."""
    lower, upper = (end.flatten(1)[:, None] for end in region.hull())
    products = region.A * lower.where(region.A > 0, upper)
    size = products.abs().sum(2) + region.b.abs()
    rounding = (products.shape[2] + 4) * DOUBLE.eps * size + DOUBLE.tiny
    return (products.sum(2) - region.b - rounding).nan_to_num(-math.inf, -math.inf), region.A


def where_at_most_zero(
    least: Tensor, slopes: Tensor, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor]:
    """For each plane, a box outside which it is positive: Clip-and-Verify (Zhou et al., 2025)."""
    extent = -least[..., None] / slopes.abs() * (1 + 8 * DOUBLE.eps)
    extent = extent + 4 * DOUBLE.eps * lower.abs().maximum(upper.abs()) + DOUBLE.tiny
    return (
        (upper - extent).where(slopes < 0, lower).fmax(lower),
        (lower + extent).where(slopes > 0, upper).fmin(upper),
    )


def best_mixture(least: Tensor, slopes: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Weights on the terms that sum to 1, and their plane. The arguments have one leading axis.

    From the best single plane, each term in turn is mixed in as far as that raises the least value.
    """
    known = least.isfinite()
    moves = (slopes * radius[:, None]).where(known[..., None], 0.0)
    centres = least.where(known, 0.0) + moves.abs().sum(2)
    weights = torch.zeros_like(least).scatter_(1, least.argmax(1, keepdim=True), 1.0)
    count = least.shape[1]
    for turn in range(count * (1 if count == 2 else SWEEPS)):
        term, own = turn % count, (weights[:, None] @ moves)[:, 0]
        rise = centres[:, term] - (weights * centres).sum(1)
        share = _best_share(own, moves[:, term] - own, rise) * known[:, term]
        weights *= 1 - share[:, None]
        weights[:, term] += share
    mixed = (weights[:, None] @ slopes.where(known[..., None], 0.0))[:, 0]
    spread = (weights * moves.abs().sum(2)).sum(1)
    terms = weights * least.where(weights > 0, 0.0)
    size = terms.abs().sum(1) + 4 * spread
    rounding = (slopes.shape[2] + count + 8) * DOUBLE.eps * size + DOUBLE.tiny
    value = terms.sum(1) + spread - (mixed.abs() * radius).sum(1) - rounding
    return weights, value.nan_to_num(-math.inf, -math.inf, -math.inf), mixed


def _best_share(start: Tensor, change: Tensor, rise: Tensor) -> Tensor:
    """The θ in [0, 1] that maximises θ·rise − Σ |start + θ·change|: a weighted median."""
    kinks, order = (-start / change).nan_to_num(0.0).clamp(0, 1).sort(1)
    falls = 2 * change.abs().gather(1, order).cumsum(1)
    slope = rise[:, None] + falls[:, -1:] / 2
    passed = (falls < slope).sum(1, keepdim=True)
    share = torch.cat([kinks, torch.ones_like(slope)], 1).gather(1, passed)
    return share.where(slope > 0, 0.0)[:, 0]
