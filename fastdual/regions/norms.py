"""The most that v·δ can be over a ball, along the last axis. A clip leaves each δ its `room`."""

import math

import torch
from torch import Tensor


def clipped_ball(gain: Tensor, room: Tensor, eps: Tensor, p: float) -> Tensor:
    """max gain·δ over 0 ≤ δ ≤ room and ‖δ‖_p ≤ eps, for gains ≥ 0."""
    if p == 0:
        return sum_of_largest(gain * room, eps)
    return (_clipped_l2 if p == 2 else _clipped_l1)(gain, room, eps)


def sum_of_largest(gains: Tensor, count: Tensor) -> Tensor:
    """`count` holds whole numbers, and has a last axis of length 1."""
    if count.min() >= gains.shape[-1]:
        return gains.sum(-1)
    values, _, counted = largest_entries(gains, count)
    return values.where(counted, 0).sum(-1)


def largest_entries(gains: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values and the places of the largest gains, and which of them are within `count`."""
    values, places = gains.topk(int(count.max().clamp(max=gains.shape[-1])))
    return values, places, torch.arange(values.shape[-1], device=gains.device) < count


def dual_norm(v: Tensor, p: float) -> Tensor:
    largest = v.abs().amax(-1, keepdim=True)
    if p == 1:
        return largest.squeeze(-1)
    scale = largest.detach().clamp(min=torch.finfo(v.dtype).tiny)  # keeps the squares in range
    return scale.squeeze(-1) * torch.linalg.vector_norm(v / scale, dim=-1)


def _clipped_l1(gain: Tensor, room: Tensor, eps: Tensor) -> Tensor:
    """max gain·δ over 0 ≤ δ ≤ room, Σδ ≤ ε, as min over t ≥ 0 of tε + room·[gain − t]₊.

    Every t gives a valid bound. The best is the gain at which the greedy filling runs out of ε.
    """
    gain, order = gain.sort(descending=True)
    room = room.gather(-1, order)
    filled = (room.cumsum(-1) < eps).sum(-1, keepdim=True)
    t = torch.nn.functional.pad(gain, (0, 1)).gather(-1, filled)
    return (t * eps).squeeze(-1) + (room * (gain - t).relu()).sum(-1)


def _clipped_l2(gain: Tensor, room: Tensor, eps: Tensor) -> Tensor:
    """max gain·δ over 0 ≤ δ ≤ room, ‖δ‖ ≤ ε, as min over t ≥ 0 of gain·δ + t(ε² − ‖δ‖²)/2.

    There δ = min(room, gain/t), and every t gives a valid bound. Supposing that the first k entries
    by gain/room are at their limit gives a t that is never too small, so the best is the least.
    """
    tiny = torch.finfo(gain.dtype).tiny
    unit = eps.detach().clamp(min=tiny)  # this and `scale` keep the squares in range
    room, eps = room / unit, eps / unit
    with torch.no_grad():
        scale = gain.amax(-1, keepdim=True).clamp(min=tiny)
        order = (room / gain.clamp(min=tiny)).argsort()
        rooms, gains = room.gather(-1, order) ** 2, (gain / scale).gather(-1, order) ** 2
        left = eps**2 - torch.nn.functional.pad(rooms.cumsum(-1), (1, 0))
        free = torch.nn.functional.pad(gains.flip(-1).cumsum(-1).flip(-1), (0, 1))
        squares = torch.where(left > 0, free / left, math.inf).amin(-1, keepdim=True)
        t = (scale * squares.sqrt()).nan_to_num(nan=0.0, posinf=0.0)
        unclipped = gain / t.clamp(min=tiny)
    step = torch.where(unclipped < room, unclipped, room)
    slack = eps**2 - (step**2).sum(-1, keepdim=True)
    return (unit * ((gain * step).sum(-1, keepdim=True) + t * slack / 2)).squeeze(-1)
