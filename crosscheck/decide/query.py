"""A VNN-LIB query's verdict: all its boxes and cases as one goal, and the stages of `verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import fixed_policy, layer_kinds, optimize
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.composition import Nodes
from crosscheck.decide.exact_points import exact_point
from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock, Outcome, Witness
from crosscheck.decide.search import NEARLY, Search, Stage
from crosscheck.vnnlib import Query, Region
from crosscheck.vnnlib.query import Condition
from fastdual.branch import Batch, Tree, dwarfs_its_inputs, has_few_inputs
from fastdual.graph import logits_of
from fastdual.layers import Jumps

QUICK = partial(optimize, rows=fastdual.Optimizer(30), boxes=fastdual.Optimizer(5), share=0.2)
ATTACK_SHARE = 0.2
EPS = torch.finfo(torch.float64).eps
TIE = "The minimum is within rounding of 0; try moving the output bounds a little"


@dataclass(frozen=True, eq=False)
class QueryGoal(Goal):
    """Bounds hold on a set around each of the query's. Witnesses are tested in exact numbers."""

    boxes: Sequence[Region]
    conditions: Tensor  # (cases, terms), as positions among the query's own

    @cached_property
    def inner(self) -> fastdual.Interval:
        ends = self.rows.new_tensor(np.stack([box.inner for box in self.boxes], 1))
        return fastdual.Interval(*ends.reshape(2, -1, *self.graph.input_shapes[0]))

    def replay(self, cases: Tensor, points: Tensor) -> dict[int, Witness]:
        if isinstance(self.region, fastdual.Constrained):
            regions, dtype = self.owner[cases], self.graph.dtype
            region = self.region[regions]
            points = region.rounded(points, dtype, self.inner.pick(regions))
            pairs = torch.stack([points, region.deepest()], 1).flatten(2).cpu().numpy()
            moved = [
                exact_point(self.boxes[number], point, deepest, dtype)
                for number, (point, deepest) in zip(regions.tolist(), pairs, strict=True)
            ]
            points = points.new_tensor(np.stack(moved)).view_as(points)
        return super().replay(cases, points)

    def is_met(self, batch: Batch, points: Tensor, outputs: list[Tensor]) -> Tensor:
        cases = batch.cases[:, 0] - torch.searchsorted(self.owner, batch.regions)
        met = []
        for line, (region, case) in enumerate(torch.stack([batch.regions, cases], 1).tolist()):
            box = self.boxes[region]
            is_bad = all(box.is_bad(y[line].tolist(), case) for y in outputs)
            met.append(is_bad and box.contains(points[line].flatten().tolist()))
        return torch.tensor(met, device=points.device)


def query_goal(
    graph: fastdual.Graph, boxes: Sequence[Region], device: torch.device | str
) -> QueryGoal:
    """Raises ArithmeticError if the graph differs from the original model in these boxes."""
    tensor = partial(torch.tensor, device=device)
    region = _region(graph, boxes, device)
    require_faithful(graph, fastdual.Box(*region.hull()))
    cases = [case for box in boxes for case in box.conjunctions]
    owner = tensor([number for number, box in enumerate(boxes) for _ in box.conjunctions])
    longest, table = max(map(len, cases)), boxes[0].on_outputs
    conditions = tensor([case + case[:1] * (longest - len(case)) for case in cases])
    used, terms = tensor(table.row)[conditions].unique(return_inverse=True)
    rows, offsets = tensor(table.rows)[used], tensor(table.offsets)[conditions]
    if all(_compares(table[k]) for k in conditions.unique().tolist()):
        pairs = [[position for position, _ in table.terms[row]] for row in used.tolist()]
        graph = logits_of(graph, tensor(pairs))
    # The query's own offsets are decimals, and none of them is below these.
    offsets = offsets - EPS * offsets.abs()
    return QueryGoal(graph, region, rows, owner, terms, offsets, boxes, conditions)


def _region(
    graph: fastdual.Graph, boxes: Sequence[Region], device: torch.device | str
) -> fastdual.Box | fastdual.Constrained:
    ends = torch.tensor(np.stack([box.outer for box in boxes], 1), device=device)
    region = fastdual.Box(*ends.reshape(2, -1, *graph.input_shapes[0]))
    most, table = max(len(box.constraints) for box in boxes), boxes[0].on_inputs
    if not (most and table.are_few):
        return region
    A, b = np.zeros((len(boxes), most, ends.shape[2])), np.ones((len(boxes), most))
    for number, box in enumerate(boxes):
        own = list(box.constraints)
        rows, limits = table.rows[table.row[own]], -table.offsets[own]
        # There is room for the query's decimals to have been rounded.
        room = EPS * (abs(limits) + abs(rows) @ abs(box.outer).max(0))
        A[number, : len(own)], b[number, : len(own)] = rows, limits + 2 * room
    return fastdual.Constrained(region, ends.new_tensor(A), ends.new_tensor(b))


def _compares(condition: Condition) -> bool:
    """Whether it only says which of two outputs is the larger."""
    factors = [factor for _, factor in condition.terms]
    return len(factors) == 2 and sum(factors) == condition.constant == 0


def verify(
    graph: fastdual.Graph,
    query: Query,
    clock: Clock,
    device: torch.device | str = "cpu",
    trees: list[Tree] | None = None,
) -> Outcome:
    """`graph` maps the query's x to its y, followed by its mixed inputs.

    If `trees` is a list, branch and bound adds its record of each case that it proves, and takes
    the place of the optimiser, which keeps none.
    """
    boxes = query.regions
    if boxes and isinstance(region := _region(graph, boxes, device), fastdual.Constrained):
        boxes = tuple(compress(boxes, (~region.is_empty()).tolist()))
    if not boxes:
        return Outcome("unsat", "reading", reason="no input satisfies the query's own bounds")
    goal = query_goal(graph, boxes, device)
    stages = _stages(goal)
    if trees is not None:
        stages = (stage for stage in stages if stage[0] != "optimized")
    search = Search(goal, "goal", clock, trees=trees).run(stages)
    for found in search.witnesses.values():
        x, y = np.array(found.x)[query.sources], found.y[: len(found.y) - len(query.mixed)]
        return Outcome("sat", clock.stage, Witness(x.tolist(), y))
    if search.ruled_out.all():
        return Outcome("unsat", clock.stage)
    if not clock.left:
        return clock.timed_out
    obstacle = next(iter(search.obstacles.values()), TIE)
    return Outcome("unknown", clock.stage, reason=f"{clock.progress}. {obstacle}")


def rule_out_ties(search: Search) -> None:
    """A strict term cannot hold where its least value is exactly 0.

    The dual makes room for rounding, so it never shows that. Interval arithmetic keeps an end that
    no step has rounded, such as a ReLU's 0, and the term is then bounded in exact numbers.
    """
    goal = search.goal
    assert isinstance(goal, QueryGoal)
    table, nodes = goal.boxes[0].on_outputs, Nodes(goal.graph.nodes)
    is_strict = torch.tensor(table.strict, device=goal.rows.device)[goal.conditions]
    # Only what a nonlinearity reads gets a box.
    outputs = nodes.flat(goal.graph.output)
    last = nodes.add("relu", [outputs], nodes[outputs].shape)
    graph = replace(goal.graph, nodes=nodes, output=last)
    for batch in search.batches(is_strict.any(1)):
        region = fastdual.Box(*goal.region[batch.regions].hull())
        found = fastdual.interval_bound(graph, region, batch.rows[:, :1], outward=True)
        lower, upper = (end[:, None] for end in found.intermediate[outputs])
        ends = lower.where(batch.rows > 0, upper).where(batch.rows != 0, 0.0)
        least = batch.by_term((batch.rows * ends).sum(2))
        is_near = least.isfinite() & (least >= -NEARLY * (1 + batch.offsets.abs()))
        for line, column, term in (is_near & is_strict[batch.cases]).nonzero().tolist():
            case, values = batch.cases[line, column], ends[line, batch.terms[line, column, term]]
            if not table[int(goal.conditions[case, term])].holds(values.tolist()):
                search.ruled_out[case] = True


def _stages(goal: Goal) -> Iterator[Stage]:
    few_inputs = bool(has_few_inputs(goal.region).all())
    yield "attack", Attack("nearest", steps=10)
    if any(issubclass(kind, Jumps) for kind in layer_kinds(goal.graph)):
        # Bounds across many jumps are slow and loose, and a descent among them needs more steps.
        yield "attack", Attack("nearest", 60, 6, last_step=0.05)
    yield "crown", fixed_policy
    yield "interval", rule_out_ties
    # With few inputs, random points cover a box well.
    yield "attack", Attack("each", 20, 8, samples=1000) if few_inputs else Attack("each", 20, 2)
    if dwarfs_its_inputs(goal.graph, goal.region).all():
        # A longer attack would cost more than the splits, which try points too.
        yield "splitting", branch_and_bound
    elif few_inputs:
        yield "attack", Attack("each", 60, 64, samples=8000, share=ATTACK_SHARE)
        yield "splitting", branch_and_bound
    else:
        # The optimiser takes all boxes at once, where their neurons are split one box at a time.
        if goal.owner[-1] > 0:
            yield "optimized", QUICK
        # This attack costs more than most proofs, so it waits until one turns out to be long.
        last = Attack("each", 60, 16, every_region=True)
        # Under constraints each step of the search solves an LP, so the MILP gets its turn too.
        share = 0.5 if isinstance(goal.region, fastdual.Constrained) else 1.0
        interlude = replace(last, share=ATTACK_SHARE)
        yield "splitting", partial(branch_and_bound, share=share, interlude=interlude)
        yield "attack", last
    from crosscheck.decide.solvers import solve_milps

    yield "milp", solve_milps
