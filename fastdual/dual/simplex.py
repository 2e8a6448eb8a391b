"""The choice of γ, the multiplier of Σp = 1, for a layer whose outputs p sum to 1.

Each p_j costs |v̂_j − γ| times the gap between its planes, which grows with its range. So an
objective takes a median of v̂, weighted by the ranges, and a box's rows take the cheaper mean.
"""

import torch
from torch import Tensor

from fastdual.graph.interval import Interval

MIDDLE = 0.1  # the share of the weight that `central_value` averages over


def range_weights(image: Interval) -> Tensor:
    """Weights along the last axis that sum to 1, each in proportion to its output's range."""
    width = (image.upper - image.lower).relu()
    total = width.sum(-1, keepdim=True)
    return width / (total + (total < torch.finfo(total.dtype).eps))


def central_value(v: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of v's middle quantiles: a median that does not jump at a tie."""
    ordered, order = v.sort(-1)
    quantiles = weights.expand_as(v).gather(-1, order).cumsum(-1)
    inside = ((quantiles - 0.5) / MIDDLE + 0.5).clamp(0, 1)
    shares = inside.diff(dim=-1, prepend=torch.zeros_like(inside[..., :1]))
    return (ordered * shares).sum(-1, keepdim=True)
