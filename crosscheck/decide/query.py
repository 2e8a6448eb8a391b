"""A VNN-LIB query's verdict: all its boxes and cases as one goal, and the stages of `verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.decide.attack import Attack
from crosscheck.decide.bounds import fixed_policy, optimize
from crosscheck.decide.goal import Batch, Goal
from crosscheck.decide.outcome import Clock, Outcome
from crosscheck.decide.search import Search, Stage
from crosscheck.decide.splitting import has_few_inputs, split_inputs
from crosscheck.vnnlib import Query, Region
from fastdual.graph import logits_of

QUICK = partial(optimize, rows=fastdual.Optimizer(30), boxes=fastdual.Optimizer(5), share=0.2)
THOROUGH = partial(optimize, rows=fastdual.Optimizer(300), boxes=fastdual.Optimizer(60), share=0.4)
TIE = "The minimum is within rounding of 0; try moving the output bounds a little"


@dataclass(frozen=True, eq=False)
class QueryGoal(Goal):
    """Bounds hold on a box around each of the query's. Witnesses are tested in exact numbers."""

    boxes: Sequence[Region]

    @cached_property
    def inner(self) -> fastdual.Interval:
        ends = self.rows.new_tensor(np.stack([box.inner for box in self.boxes], 1))
        return fastdual.Interval(*ends.reshape(2, -1, *self.graph.input_shapes[0]))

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
    ends = tensor(np.stack([box.outer for box in boxes], 1))
    region = fastdual.Box(*ends.reshape(2, -1, *graph.input_shapes[0]))
    require_faithful(graph, region)
    longest = max(len(case) for box in boxes for case in box.cases)
    owner, conditions, first = [], [], 0
    for number, box in enumerate(boxes):
        owner += [number] * len(box.cases)
        conditions += [[first + k for k in c + c[:1] * (longest - len(c))] for c in box.cases]
        first += len(box.rows)
    every_row = tensor(np.concatenate([box.rows for box in boxes]))
    rows, numbers = every_row.unique(dim=0, return_inverse=True)
    offsets = tensor(np.concatenate([box.offsets for box in boxes]))[tensor(conditions)]
    if _only_compare(rows) and not offsets.any():
        graph = logits_of(graph)
    # The query's own offsets are decimals, and none of them is below these.
    offsets = offsets - torch.finfo(offsets.dtype).eps * offsets.abs()
    terms = numbers[tensor(conditions)]
    return QueryGoal(graph, region, rows, tensor(owner), terms, offsets, boxes)


def _only_compare(rows: Tensor) -> bool:
    """Whether each row is a multiple of one output minus another."""
    return bool((((rows != 0).sum(1) == 2) & (rows.sum(1) == 0)).all())


def verify(
    graph: fastdual.Graph, query: Query, clock: Clock, device: torch.device | str = "cpu"
) -> Outcome:
    if not query.regions:
        return Outcome("unsat", "reading", reason="no input satisfies the query's own bounds")
    goal = query_goal(graph, query.regions, device)
    search = Search(goal, "goal", clock).run(_stages(bool(has_few_inputs(goal).all())))
    if search.witnesses:
        return Outcome("sat", clock.stage, next(iter(search.witnesses.values())))
    if search.ruled_out.all():
        return Outcome("unsat", clock.stage)
    if not clock.left:
        return clock.timed_out
    obstacle = next(iter(search.obstacles.values()), TIE)
    return Outcome("unknown", clock.stage, reason=f"{clock.progress}. {obstacle}")


def _stages(few_inputs: bool) -> Iterator[Stage]:
    yield "attack", Attack("nearest", steps=10)
    yield "crown", fixed_policy
    # With few inputs, random points cover a box well.
    yield "attack", Attack("each", 20, 8, samples=1000) if few_inputs else Attack("each", 20, 2)
    yield "optimized", QUICK
    # With many inputs this may be the last stage that can find a witness.
    last = Attack("each", 60, 16, every_region=True)
    yield "attack", Attack("each", 60, 64, samples=8000) if few_inputs else last
    yield "splitting", split_inputs
    yield "optimized", THOROUGH
    from crosscheck.decide.solvers import solve_milps

    yield "milp", solve_milps
