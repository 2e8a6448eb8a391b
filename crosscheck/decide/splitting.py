"""The stage that branches on the inputs, over many boxes of many regions at a time.

The dual of a box gives each row a plane below it. A case can hold only where all its planes are at
most 0 and the region's constraints hold, so the box first shrinks to that part, and is then halved.
"""

import math
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from crosscheck.common.devices import batch_factor
from crosscheck.decide.attack import Attack
from crosscheck.decide.conjunctions import cannot_all_hold, with_constraints
from crosscheck.decide.goal import Batch, Goal, at_once
from crosscheck.decide.search import Search
from fastdual.layers import Affine

FEW_INPUTS = 12
BOXES_AT_ONCE = 512
MAX_WAITING = 1 << 24  # numbers held for the boxes that wait
NARROWEST = 1e-11  # as a share of the region's width
ROUNDS_PER_ATTACK, ATTACKED_BOXES, ATTACK = 8, 64, Attack("nearest", steps=20)
DOUBLE = torch.finfo(torch.float64)
TOO_MANY = "Too many boxes are open; try a smaller input region"
TOO_NARROW = (
    "Near one point the outputs are within rounding of the bad set, and no replay reaches it; "
    "try moving the output bounds a little"
)


class Boxes(NamedTuple):
    lower: Tensor  # (boxes, inputs)
    upper: Tensor
    line: Tensor  # of the batch, which has the box's region and cases
    bounds: Tensor  # (boxes, cases), and +∞ where the case is ruled out in this box
    distance: Tensor  # the least value seen near each box; the nearest go first

    def pick(self, chosen: Tensor) -> "Boxes":
        return Boxes(*(part[chosen] for part in self))

    def joined(self, other: "Boxes") -> "Boxes":
        return Boxes(*map(torch.cat, zip(self, other, strict=True)))

    def region(self, graph: fastdual.Graph) -> fastdual.Box:
        return fastdual.Box(*(end.view(-1, *graph.input_shapes[0]) for end in self[:2]))

    def parts(self, goal: Goal, batch: Batch) -> fastdual.Box | fastdual.Constrained:
        """What each box holds of its region."""
        whole, regions = goal.region, batch.regions[self.line]
        if not isinstance(whole, fastdual.Constrained):
            return self.region(goal.graph)
        return fastdual.Constrained(self.region(goal.graph), whole.A[regions], whole.b[regions])


def has_few_inputs(goal: Goal) -> Tensor:
    """By region. An input that is fixed at a decimal lies between two floats, but is not free."""
    return (goal.inner.lower < goal.inner.upper).flatten(1).sum(1) <= FEW_INPUTS


def split_inputs(search: Search) -> None:
    """Takes the regions, boxes or parts of boxes, that have few free inputs. None stays open."""
    for batch in search.batches(has_few_inputs(search.goal)[search.goal.owner]):
        _split(search, batch)


def _split(search: Search, batch: Batch) -> None:
    goal, graph, device = search.goal, search.goal.graph, batch.cases.device
    lower, upper = (end.flatten(1) for end in goal.region[batch.regions].hull())
    bounds = search.lower[batch.cases]
    waiting = Boxes(lower, upper, torch.arange(len(lower), device=device), bounds, bounds.amin(1))
    width, influence, done = upper - lower, _influence(goal, batch.regions), 0
    constraints = goal.region.b.shape[1] if isinstance(goal.region, fastdual.Constrained) else 0
    planes = batch.cases.shape[1] * (batch.terms.shape[2] + constraints)
    fitting = at_once(graph, planes * lower.shape[1], device) // batch.rows.shape[1]
    most = max(1, min(batch_factor(device) * BOXES_AT_ONCE, fitting))
    for rounds in count(1):
        _take_bounds(search, batch, waiting)
        search.report(f"after {done:,} boxes, ")
        if sum(part.numel() for part in waiting) > MAX_WAITING:
            fullest = waiting.line.bincount().argmax()
            _give_up(search, batch.cases[fullest], TOO_MANY)
            waiting = waiting.pick(waiting.line != fullest)
        still_open = search.open[batch.cases]
        if not still_open.any() or not search.clock.left:
            return
        first = torch.zeros_like(waiting.line, dtype=torch.bool)
        first[waiting.distance.topk(min(most, len(first)), largest=False).indices] = True
        boxes, waiting, done = waiting.pick(first), waiting.pick(~first), done + int(first.sum())
        boxes = boxes._replace(bounds=boxes.bounds.where(still_open[boxes.line], math.inf))
        boxes, steepness, corners = _shrunk(goal, batch, boxes)
        if not len(boxes.line):
            continue
        boxes = _tried(search, batch, boxes, corners, attack=rounds % ROUNDS_PER_ATTACK == 0)
        sides, middle = boxes.upper - boxes.lower, (boxes.lower + boxes.upper) / 2
        wide = (sides > NARROWEST * width[boxes.line]) & (boxes.lower < middle)
        wide &= middle < boxes.upper
        stuck = ~wide.any(1, keepdim=True) & (boxes.bounds < math.inf)
        _give_up(search, batch.cases[boxes.line][stuck], TOO_NARROW)
        # How far an input moves the rows, times how far it moves the first nonlinearity.
        steepness = steepness + 1e-6 * steepness.amax(1, keepdim=True) + DOUBLE.eps
        scores = steepness * influence[boxes.line] * sides**2
        waiting = waiting.joined(_halves(boxes, scores.where(wide, -1).argmax(1)))


def _take_bounds(search: Search, batch: Batch, waiting: Boxes) -> None:
    """A case is positive outside the boxes that wait, so with none left it is ruled out."""
    least = torch.full_like(batch.offsets[:, :, 0], math.inf)
    least.scatter_reduce_(
        0, waiting.line[:, None].expand_as(waiting.bounds), waiting.bounds, "amin"
    )
    still_open = search.open[batch.cases]
    search.prove(batch.cases[still_open], least[still_open].clamp(max=0))
    search.ruled_out[batch.cases[still_open & least.isposinf()]] = True


def _give_up(search: Search, cases: Tensor, obstacle: str) -> None:
    search.given_up[cases] = True
    search.note_obstacle(cases.flatten(), obstacle)


def _tried(search: Search, batch: Batch, boxes: Boxes, corners: Tensor, attack: bool) -> Boxes:
    """Try each box's middle and its corner, given as ±1, and perhaps descend from the best."""
    goal, twice = search.goal, boxes.joined(boxes)
    unit = boxes.parts(goal, batch).support().coordinates()
    starts = unit.feasible(torch.stack([corners, torch.zeros_like(corners)], 1))
    points, starts = (one.transpose(0, 1).flatten(0, 1) for one in (unit.point(starts), starts))
    distances = search.try_points(batch.pick(twice.line), points).amin(1)
    if attack and search.open.any():
        nearest = distances.argsort()[:ATTACKED_BOXES]
        own = twice.pick(nearest)
        ATTACK.descend(
            search, batch.pick(own.line), own.parts(goal, batch), starts[nearest], nearest
        )
    return boxes._replace(distance=distances.view(2, -1).amin(0))


def _influence(goal: Goal, regions: Tensor) -> Tensor:
    """(regions, inputs): how fast each input moves what the first nonlinearities read."""
    graph = goal.graph
    lower, upper = (end.flatten(1) for end in goal.inner.pick(regions))
    is_linear = set(graph.inputs)
    names: list[str] = []
    for name, layer in graph.bind(lower).items():
        if is_linear.issuperset(layer.node.inputs):
            if isinstance(layer, Affine):
                is_linear.add(name)
            else:
                names += layer.node.inputs
    names = names or [graph.output]

    def read(points: Tensor) -> Tensor:
        values = graph.activations(points.view(-1, *graph.input_shapes[0]))
        return torch.cat([values[name].reshape(len(points), -1) for name in names], 1)

    width, at_lower, speeds = upper - lower, read(lower), torch.zeros_like(lower)
    free = (width > 0).sum(1, keepdim=True)
    for axis in width.topk(int(free.max())).indices.T[..., None]:
        moved = (read(lower.scatter(1, axis, upper.gather(1, axis))) - at_lower).abs()
        speed = moved.sum(1, keepdim=True) / width.gather(1, axis)
        speeds.scatter_(1, axis, speed.nan_to_num(0.0, 0.0))
    # An input that joins the network later still has to be halved in the end.
    floor = 0.01 * speeds.sum(1, keepdim=True) / free
    return speeds.maximum(floor.where(floor > 0, 1.0)) * (width > 0)


def _halves(boxes: Boxes, axis: Tensor) -> Boxes:
    middle = (boxes.lower + boxes.upper) / 2
    cut = torch.arange(middle.shape[1], device=axis.device) == axis[:, None]
    left = boxes._replace(upper=middle.where(cut, boxes.upper))
    return left.joined(boxes._replace(lower=middle.where(cut, boxes.lower)))


def _shrunk(goal: Goal, whole: Batch, boxes: Boxes) -> tuple[Boxes, Tensor, Tensor]:
    """The boxes that stay open, the mean slope of each one's planes, and its lowest corner."""
    graph, batch = goal.graph, whole.pick(boxes.line)
    region, every = boxes.region(graph), torch.arange(len(boxes.line), device=boxes.line.device)
    planes = fastdual.linear_bound(graph, region, batch.rows, upper=False, outward=True)
    assert isinstance(planes.lower.weight, Tensor)
    height, slopes = planes.bounds.lower, planes.lower.weight.flatten(2)
    # By (boxes, cases, terms): term ≥ least + Σ |slope|·(distance from the plane's lowest corner).
    least, slopes = batch.by_term(height), slopes[every[:, None, None], batch.terms]
    (case_bounds, term), steepness = least.max(2), slopes.abs().mean(2)
    is_joint = (batch.terms != batch.terms[..., :1]).any(2)
    if isinstance(parts := boxes.parts(goal, whole), fastdual.Constrained):
        least, slopes = with_constraints(least, slopes, parts)
        is_joint = torch.ones_like(is_joint)
    low, high = boxes.lower[:, None, None], boxes.upper[:, None, None]
    # How far from that corner the plane stays at most 0, rounded outward.
    extent = -least[..., None] / slopes.abs() * (1 + 8 * DOUBLE.eps)
    extent = extent + 4 * DOUBLE.eps * low.abs().maximum(high.abs()) + DOUBLE.tiny
    case_lower = (high - extent).where(slopes < 0, low).maximum(low).amax(2)
    case_upper = (low + extent).where(slopes > 0, high).minimum(high).amin(2)
    still = (boxes.bounds < math.inf) & ~(least > 0).any(2) & ~(case_lower > case_upper).any(2)
    if (is_joint := is_joint & still).any():
        own = region[is_joint.nonzero()[:, 0]]
        still[is_joint] = ~cannot_all_hold(least[is_joint], slopes[is_joint], own)
    case = case_bounds.where(still, math.inf).argmin(1)
    corners = 1 - 2 * (slopes[every, case, term[every, case]] > 0).double()
    shrunk = boxes._replace(
        lower=case_lower.where(still[..., None], math.inf).amin(1),
        upper=case_upper.where(still[..., None], -math.inf).amax(1),
        bounds=case_bounds.maximum(boxes.bounds).where(still, math.inf),
    )
    steepness, kept = (steepness * still[..., None]).sum(1), still.any(1)
    if isinstance(parts, fastdual.Constrained) and kept.any():
        parts = shrunk.pick(kept).parts(goal, whole)
        assert isinstance(parts, fastdual.Constrained)
        kept[kept.clone()] = ~parts.is_empty()
    return shrunk.pick(kept), steepness[kept], corners[kept]
