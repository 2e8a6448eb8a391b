"""Each end of a claim as a case for `decide` to rule out, on the output or on an inner node."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

import fastdual
from crosscheck.audits.curves import OUR_ROUNDING, Curve, Lines
from crosscheck.audits.network import Network
from crosscheck.bridge.tolerance import pulled_into
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import optimize
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.goal import ELEMENTS_AT_ONCE, Goal, at_once
from crosscheck.decide.outcome import Clock, Witness
from crosscheck.decide.search import Search, Stage
from fastdual.branch import Batch
from fastdual.graph import Interval, one_hot
from fastdual.layers import Entrywise
from fastdual.optimize import AFFORDABLE_WORK

BEST_STEPS, BEST_SHARE = 30, 0.25  # of the optimiser that every claim is compared with
QUICK = partial(optimize, rows=fastdual.Optimizer(30), boxes=fastdual.Optimizer(10))
# A claim may be the LP's own value, so this optimiser does not stop short of that.
CONVERGING = fastdual.Optimizer(300, tolerance=1e-7)
THOROUGH = partial(optimize, rows=CONVERGING, boxes=CONVERGING, share=0.5)
BRANCHING_SHARE = 0.7  # A claim that is the true optimum takes the MILP to tell.
DOUBLE = torch.finfo(torch.float64)


@dataclass(eq=False)
class Ends:
    """Claims that row·node ≥ limit, each tensor (examples, ends). An upper end has a negated row.

    Without `rows` (examples, ends, node's size), they are the node's entries and their negatives.
    A witness must be below `ceiling`, which is at most the limit.
    """

    node: str
    rows: Tensor | None
    limit: Tensor
    ceiling: Tensor
    proved: Tensor = field(init=False)  # proved ≤ the least value ≤ reached
    reached: Tensor = field(init=False)
    refuted: Tensor = field(init=False)
    witnesses: dict[int, Tensor] = field(default_factory=dict)  # by flat position

    def __post_init__(self) -> None:
        self.proved = torch.full_like(self.limit, -math.inf)
        self.reached, self.refuted = -self.proved, torch.zeros_like(self.limit, dtype=torch.bool)

    @property
    def open(self) -> Tensor:
        """Those that a witness may still refute. A NaN leaves nothing to search for."""
        return (self.proved < self.ceiling) & ~self.refuted

    def values(self, node: Tensor) -> Tensor:
        flat = node.reshape(len(node), -1)
        return (
            torch.cat([flat, -flat], 1)
            if self.rows is None
            else (self.rows @ flat[..., None])[..., 0]
        )

    def rows_of(self, cases: Tensor) -> Tensor:
        if self.rows is not None:
            return self.rows.flatten(0, 1)[cases]
        size = self.limit.shape[1] // 2
        return one_hot(cases % size, size, self.limit) * (1 - 2 * (cases // size % 2))[:, None]


@dataclass(frozen=True, eq=False)
class ClaimGoal(Goal):
    """A witness must lie in the model's own regions, and break its claim over the reals too."""

    network: Network
    ceilings: Tensor  # (cases,)

    @cached_property
    def inner(self) -> Interval:
        return self.network.inner

    def replay(self, cases: Tensor, points: Tensor) -> dict[int, Witness]:
        return super().replay(cases, self.network.inside(self.owner[cases], points))

    def is_met(self, batch: Batch, points: Tensor, outputs: list[Tensor]) -> Tensor:
        point = fastdual.Box(points, points)
        highest = fastdual.interval_bound(self.graph, point, batch.rows, outward=True).upper
        assert highest is not None
        is_below = highest[:, 0] < self.ceilings[batch.cases[:, 0]]
        return is_below & super().is_met(batch, points, outputs)


def settle(network: Network, claims: Sequence[Ends], clock: Clock) -> None:
    """Bound every node at once, and then search for what that leaves open, first layers first."""
    graph, order = network.graph, list(network.graph.nodes)
    claims = sorted(claims, key=lambda ends: order.index(ends.node))
    values = graph.activations(*map(pulled_into, network.regions, network.centres))
    boxes = _best_boxes(network, [ends for ends in claims if ends.node == graph.output], clock)
    for ends in claims:
        ends.reached = ends.values(values[ends.node]).nan_to_num(math.inf, math.inf, -math.inf)
        _share_boxes(ends, boxes)
    for stages in _quick_stages, _thorough_stages:
        for turn, ends in enumerate(claims):
            _share_boxes(ends, boxes)
            waiting = sum(bool(later.open.any()) for later in claims[turn:])
            own = Clock(clock.left / max(waiting, 1))
            if (ends.proved < ends.limit).any() and ends.rows is None and own.left:
                _tighten(network, ends, boxes, own)
            search(network, ends, stages, own)
            _share_boxes(ends, boxes)
    for ends in claims:
        _share_boxes(ends, boxes)


def search(
    network: Network, ends: Ends, stages: Callable[[Goal], Iterator[Stage]], clock: Clock
) -> None:
    graph, per_example = network.up_to(ends.node), ends.limit.shape[1]
    most = max(1, ELEMENTS_AT_ONCE // graph.output_size)
    for cases in ends.open.flatten().nonzero()[:, 0].split(most):
        if not (len(cases) and clock.left):
            return
        limit = ends.limit.flatten()[cases].clamp(max=DOUBLE.max / 4)
        terms = torch.arange(len(cases), device=cases.device)[:, None]
        problem = graph, network.region, ends.rows_of(cases), cases // per_example
        goal = ClaimGoal(*problem, terms, -limit[:, None], network, ends.ceiling.flatten()[cases])
        found = Search(goal, "case", clock).run(stages(goal))
        # The offset was added and is now taken off again, and each of the two steps rounds.
        lower = found.lower + limit - 2 * DOUBLE.eps * (found.lower.abs() + limit.abs())
        lower = lower.fmax(limit.where(found.ruled_out, -math.inf))
        ends.proved.view(-1)[cases] = lower.fmax(ends.proved.view(-1)[cases])
        ends.refuted.view(-1)[cases] = found.violated
        _take_points(ends, cases, goal, found)


def every_stage(goal: Goal) -> Iterator[Stage]:
    yield from _quick_stages(goal)
    yield from _thorough_stages(goal)


def _quick_stages(goal: Goal) -> Iterator[Stage]:
    yield "attack", Attack("each", steps=20)
    yield "optimized", QUICK


def _thorough_stages(goal: Goal) -> Iterator[Stage]:
    yield "attack", Attack("each", steps=50, starts=3, samples=200)
    yield "optimized", THOROUGH
    yield "splitting", partial(branch_and_bound, share=BRANCHING_SHARE)
    yield "attack", Attack("each", steps=100, starts=12, samples=2000)
    region = goal.region
    if isinstance(region, fastdual.Box) or (isinstance(region, fastdual.Ball) and region.p == 1):
        from crosscheck.decide.solvers import solve_milps

        yield "milp", solve_milps


def _take_points(ends: Ends, cases: Tensor, goal: ClaimGoal, found: Search) -> None:
    """The value at each case's witness, or else at its best point."""
    shape = goal.graph.input_shapes[0]
    points = {
        k: goal.network.inside(goal.owner[k, None], x[None])[0] for k, x in found.points.items()
    }
    points |= {k: goal.rows.new_tensor(one.x).view(shape) for k, one in found.witnesses.items()}
    for own in cases.new_tensor(list(points)).split(at_once(goal.graph, 0, cases.device)):
        if len(own):
            outputs = goal.graph(torch.stack([points[k] for k in own.tolist()]))
            values = (goal.rows[own] * outputs.reshape(len(own), -1)).sum(1)
            least = values.fmin(ends.reached.view(-1)[cases[own]])
            ends.reached.view(-1)[cases[own]] = values.where(found.violated[own], least)
    ends.witnesses |= {int(cases[k]): points[k] for k in found.witnesses}


def _best_boxes(network: Network, outputs: Sequence[Ends], clock: Clock) -> dict[str, Interval]:
    """A box for every node, by CROWN and then by the optimiser. It bounds `outputs` on the way."""
    graph = network.graph
    bound = partial(fastdual.bound, graph, network.regions, upper=False, outward=True)
    nothing = network.inner.lower.new_zeros(1, graph.output_size)
    boxes = dict(bound(nothing, all_boxes=True, with_intervals=True).intermediate)
    for ends in outputs:
        if ends.rows is not None:
            ends.proved = bound(ends.rows, intermediate=boxes).lower.contiguous()
    if not clock.left:
        return boxes
    # All of the claims on the output take one run, so that its boxes are optimised only once.
    every = [torch.arange(ends.limit.numel(), device=nothing.device) for ends in outputs]
    rows = [
        ends.rows_of(cases).unflatten(0, ends.limit.shape)
        for ends, cases in zip(outputs, every, strict=True)
        if len(cases) * graph.output_size <= ELEMENTS_AT_ONCE
    ]
    fits = len(rows) == len(outputs) > 0
    seconds = BEST_SHARE * clock.left / 2
    optimizer = fastdual.Optimizer(BEST_STEPS, seconds, max_work=AFFORDABLE_WORK)
    found = bound(torch.cat(rows, 1) if fits else nothing, optimizer, intermediate=optimizer)
    if fits:
        parts = found.lower.split([own.shape[1] for own in rows], 1)
        for ends, lower in zip(outputs, parts, strict=True):
            ends.proved = ends.proved.fmax(lower)
    given = {name: _meet(boxes[name], box) for name, box in found.intermediate.items()}
    again = bound(nothing, intermediate=given, all_boxes=True, with_intervals=True).intermediate
    return {name: _meet(box, again[name]) for name, box in boxes.items()}


def _tighten(network: Network, ends: Ends, boxes: dict[str, Interval], clock: Clock) -> None:
    """Bound a node again, over all that has been proved about the nodes before it."""
    name, graph = ends.node, network.up_to(ends.node)
    given = {own: boxes[own] for own in graph.nodes if own != name and own in boxes}
    nothing = network.inner.lower.new_zeros(1, graph.output_size)
    bound = partial(fastdual.bound, upper=False, all_boxes=True, with_intervals=True, outward=True)
    found = bound(graph, network.region, nothing, intermediate=given)
    boxes[name] = _meet(boxes[name], found.intermediate[name])
    _share_boxes(ends, boxes)
    if isinstance(layer := graph.bind(nothing).get(name), Entrywise):
        _take_image(layer, boxes[layer.node.inputs[0]], ends, clock)


def _take_image(layer: Entrywise, box: Interval, ends: Ends, clock: Clock) -> None:
    """An end is a level line. The layer's own image may come from a grid, and be looser."""
    lower, upper = (end.reshape(len(end), -1).repeat(1, 2) for end in box)
    chosen = (ends.proved < ends.limit) & ~ends.refuted & (upper - lower).isfinite()
    if chosen.any():
        columns, size, limit = chosen.nonzero()[:, 1], layer.node.size, ends.limit[chosen]
        lower, upper, sign = lower[chosen, None], upper[chosen, None], 1.0 - 2 * (columns // size)
        curve, lines = Curve(layer, columns % size), Lines(lower, upper, 0 * lower, limit, sign)
        proved, *_ = curve.least(lines, limit, OUR_ROUNDING * curve.size(lines), clock)
        ends.proved[chosen] = ends.proved[chosen].fmax(proved)


def _share_boxes(ends: Ends, boxes: dict[str, Interval]) -> None:
    """The claim's bounds and its node's box each take what the other knows."""
    if ends.rows is None:
        lower, negated = (end.reshape_as(boxes[ends.node].lower) for end in ends.proved.chunk(2, 1))
        box = boxes[ends.node] = _meet(boxes[ends.node], Interval(lower, -negated))
        ends.proved = torch.stack([box.lower, -box.upper], 1).reshape(ends.limit.shape).contiguous()


def _meet(box: Interval, other: Interval) -> Interval:
    return Interval(box.lower.fmax(other.lower), box.upper.fmin(other.upper))
