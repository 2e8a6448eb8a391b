"""Solves a domain in which every ReLU is split, and the network is affine.

An ascent only nears such an LP's optimum. The interior-point method of the constrained regions
reaches it, and gives the minimiser too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.optimize.condensed.split_lp import Block, Objective, SplitLP
from fastdual.regions.coordinates import Cube
from fastdual.regions.cuts import Cut, farthest_inside

# The point sought is the farthest inside the splits and below the level. The distance to the level
# counts this little, so it is the one that binds, and yet an empty domain has a solution too.
OBJECTIVE_SCALE = 1e-2
SOLVES = 4  # each lowers the level to the last point's value, which gains two digits
LEAST_WEIGHT = 1e-9  # of the objective, beside the splits that show a domain to be empty


def can_solve(lp: SplitLP) -> bool:
    return isinstance(lp.region, Cube | Cut)


def solve_pieces(
    lp: SplitLP, goal: Objective, sign: Tensor, levels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """β and the weights as `SplitLP` has them, and the minimisers as (domains, coordinates)."""
    count, inputs = len(levels), len(lp.columns)
    # Every value as a function of (t, 1), laid out as (values, domains, inputs + 1).
    state = (
        torch.eye(inputs, inputs + 1, device=sign.device).to(sign)[:, None].expand(-1, count, -1)
    )
    conditions = []
    for block, own in zip(lp.blocks, sign.split(lp.block_sizes), strict=False):
        z = _applied(block, state)
        conditions.append(-own[..., None] * z)
        state = torch.cat([state, own.relu()[..., None] * z])
    terms = _applied(goal.block, state).take_along_dim(goal.terms[..., None], 0).double()
    terms[..., -1] += goal.offsets - levels
    rows = torch.cat([*conditions, terms]).transpose(0, 1)
    unit = rows.abs().sum(2).clamp(min=torch.finfo(sign.dtype).tiny)
    unit[:, lp.neurons :] = unit[:, lp.neurons :].amax(1, keepdim=True) / OBJECTIVE_SCALE
    rows = rows / unit[..., None]
    G = rows.new_zeros(*rows.shape[:2], lp.region.size).index_copy_(2, lp.columns, rows[..., :-1])
    region = lp.region[lp.columns.new_zeros(count)]
    simple, (cuts, limits) = region.simple if isinstance(region, Cut) else region, region.cuts()
    assert isinstance(simple, Cube)
    h, of_terms = -rows[..., -1], slice(lp.neurons, None)
    for _ in range(SOLVES):
        t, prices = farthest_inside(simple, torch.cat([G, cuts], 1), torch.cat([h, limits], 1))
        slacks = h - (G @ t.mT)[..., 0]
        is_inside = slacks.amin(1, keepdim=True) > 0
        if not is_inside.any():
            break
        h[:, of_terms] -= is_inside * slacks[:, of_terms].amin(1, keepdim=True)
    prices = prices[:, 0, : unit.shape[1]].T
    weights = prices[lp.neurons :] + LEAST_WEIGHT
    beta = prices[: lp.neurons] * (unit[:, -1] / weights.sum(0)) / unit.T[: lp.neurons]
    return beta.float(), (weights / weights.sum(0)).float(), t[:, 0]


def _applied(block: Block, state: Tensor) -> Tensor:
    products = (block.matrix @ state.flatten(1)).unflatten(1, state.shape[1:])
    return products + F.pad(block.bias[..., None], (state.shape[2] - 1, 0))
