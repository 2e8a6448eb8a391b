"""Branch and bound on the inputs, many boxes at a time.

The dual of a box gives each row a plane below it. A case can hold only where all its planes are at
most 0, so the box first shrinks to that part, and is then halved.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from crosscheck.common.devices import batch_factor
from crosscheck.decide.falsify import batch_limit, descend
from crosscheck.decide.goal import REPLAYS, Goal
from crosscheck.decide.outcome import Clock, Outcome
from fastdual.graph import one_hot
from fastdual.layers import Affine

BATCH = 512
MAX_WAITING = 1 << 24  # numbers held for the boxes that wait
NARROWEST = 1e-11  # as a share of the region's width
ROUNDS_PER_ATTACK, ATTACKED_BOXES, ATTACK_STEPS = 8, 64, 20
STAGE = "splitting"
DOUBLE = torch.finfo(torch.float64)


class Boxes(NamedTuple):
    lower: Tensor  # (boxes, inputs)
    upper: Tensor
    open: Tensor  # (boxes, cases)
    bound: Tensor  # on the nearest open case
    distance: Tensor  # the least value seen near each box; the nearest go first

    def pick(self, chosen: Tensor) -> "Boxes":
        return Boxes(*(part[chosen] for part in self))

    def joined(self, other: "Boxes") -> "Boxes":
        return Boxes(*map(torch.cat, zip(self, other, strict=True)))


def split_inputs(goal: Goal, clock: Clock, bound: float) -> Outcome:
    """`bound` is the best one so far on the nearest open case."""
    start = goal.lower.new_full((1,), bound)
    waiting = Boxes(goal.lower[None], goal.upper[None], goal.open[None], start, start)
    batch = max(1, min(batch_factor(start.device) * BATCH, batch_limit(goal) // len(goal.rows)))
    width, done, rounds = goal.upper - goal.lower, 0, 0
    influence = _influence(goal)
    while len(waiting.bound):
        progress = (
            f"after {done:,} boxes, {len(waiting.bound):,} are open and the bound is "
            f"{waiting.bound.min():.4g}, where unsat needs more than 0"
        )
        clock.reached(STAGE, progress)
        if not clock.left:
            return clock.timed_out
        if sum(part.numel() for part in waiting) > MAX_WAITING:
            return Outcome("unknown", STAGE, reason=f"{progress}; try a smaller input region")
        first = torch.zeros_like(waiting.bound, dtype=torch.bool)
        first[waiting.distance.topk(min(batch, len(first)), largest=False).indices] = True
        boxes, steepness, corners = _shrunk(goal, waiting.pick(first))
        waiting, done, rounds = waiting.pick(~first), done + int(first.sum()), rounds + 1
        if not len(boxes.bound):
            continue
        points = torch.cat([corners, (boxes.lower + boxes.upper) / 2])
        distances, cases = goal.distances(points).min(1)
        found = goal.witness(points[distances.argsort()[:REPLAYS]])
        if not found and rounds % ROUNDS_PER_ATTACK == 0:
            near = distances.argsort()[:ATTACKED_BOXES]
            own = boxes.pick(near % len(corners))
            ends = descend(goal, clock, points[near], cases[near], *own[:2], ATTACK_STEPS)
            found = goal.witness(ends)
        if found:
            return Outcome("sat", STAGE, found)
        middle = points[len(corners) :]
        wide = (boxes.upper - boxes.lower > NARROWEST * width) & (boxes.lower < middle)
        wide &= middle < boxes.upper
        if not wide.any(1).all():
            reason = (
                f"{progress}. Near one point the outputs are within rounding of the bad set, and "
                "no replay reaches it; try moving the output bounds a little"
            )
            return Outcome("unknown", STAGE, reason=reason)
        boxes = boxes._replace(distance=distances.view(2, -1).amin(0))
        # How far an input moves the rows, times how far it moves the first nonlinearity.
        steepness = steepness + 1e-6 * steepness.amax(1, keepdim=True) + DOUBLE.eps
        scores = steepness * influence * (boxes.upper - boxes.lower) ** 2
        waiting = waiting.joined(_halves(boxes, scores.where(wide, -1).argmax(1)))
    return Outcome("unsat", STAGE)


def _influence(goal: Goal) -> Tensor:
    """How fast each input moves what the first nonlinearity reads."""
    graph, width = goal.graph, goal.upper - goal.lower
    free = goal.free.nonzero()[:, 0]
    steps = torch.cat([0 * width[None], one_hot(free, len(width), width) * width])
    values = graph.activations(goal.shaped(goal.lower + steps))
    nonlinear = (one.node for one in graph.bind(width).values() if not isinstance(one, Affine))
    names = next((node.inputs for node in nonlinear), (graph.output,))
    read = torch.cat([values[name].reshape(len(steps), -1) for name in names], 1)
    speeds = ((read[1:] - read[0]).abs().sum(1) / width[free]).nan_to_num(0.0, 0.0)
    # An input that joins the network later still has to be halved in the end.
    floor = 0.01 * float(speeds.sum()) / max(len(free), 1) or 1.0
    return torch.zeros_like(width).index_copy(0, free, speeds.clamp(min=floor))


def _halves(boxes: Boxes, axis: Tensor) -> Boxes:
    middle = (boxes.lower + boxes.upper) / 2
    cut = torch.arange(middle.shape[1], device=axis.device) == axis[:, None]
    left = boxes._replace(upper=middle.where(cut, boxes.upper))
    return left.joined(boxes._replace(lower=middle.where(cut, boxes.lower)))


def _shrunk(goal: Goal, boxes: Boxes) -> tuple[Boxes, Tensor, Tensor]:
    """The boxes that stay open, the mean slope of each one's planes, and its lowest corner."""
    region, lower, upper = goal.box(*boxes[:2]), boxes.lower, boxes.upper
    bounds = fastdual.bound(goal.graph, region, goal.rows, upper=False, outward=True)
    # A plane's height and its slopes must come from one pass, since each pass rounds its own way.
    laid_open = fastdual.dual_pass(goal.graph, region, goal.rows, bounds)
    duals, height = laid_open.v, laid_open.objective
    height = height.where(height.isfinite() & bounds.lower.isfinite(), -torch.inf)
    slopes = torch.zeros_like(goal.rows[None, :, :1] * lower[:, None])
    if goal.graph.inputs[0] in duals:
        slopes = -duals[goal.graph.inputs[0]].flatten(2).nan_to_num(0.0, 0.0, 0.0)
    # By (boxes, cases, rows): row ≥ least + Σ |slope|·(distance from the plane's lowest corner).
    least = (height + goal.least_offsets)[:, goal.cases]
    slopes = slopes[:, goal.cases]
    low, high = lower[:, None, None], upper[:, None, None]
    reach = -least[..., None] / slopes.abs() * (1 + 8 * DOUBLE.eps)
    reach = reach + 4 * DOUBLE.eps * low.abs().maximum(high.abs()) + DOUBLE.tiny
    case_lower = (high - reach).where(slopes < 0, low).maximum(low).amax(2)
    case_upper = (low + reach).where(slopes > 0, high).minimum(high).amin(2)
    case_bound, row = least.max(2)
    still = boxes.open & ~(case_bound > 0) & ~(case_lower > case_upper).any(2)
    bound, case = case_bound.where(still, torch.inf).min(1)
    every = torch.arange(len(case), device=case.device)
    slope = slopes[every, case, row[every, case]]
    lower = case_lower.where(still[..., None], torch.inf).amin(1)
    upper = case_upper.where(still[..., None], -torch.inf).amax(1)
    steepness = (slopes.abs().mean(2) * still[..., None]).sum(1)
    kept = still.any(1)
    shrunk = Boxes(lower, upper, still, bound.maximum(boxes.bound), boxes.distance)
    return shrunk.pick(kept), steepness[kept], lower.where(slope > 0, upper)[kept]
