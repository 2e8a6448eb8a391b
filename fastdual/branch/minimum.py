"""The entry point of branch and bound."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.free_inputs import free_inputs
from fastdual.branch.strategy import branch
from fastdual.branch.task import TOLERANCE, Split, SplitRule, Task
from fastdual.branch.tree import Tree
from fastdual.dual.budget import Budget
from fastdual.dual.problem import Problem
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.graph.precision import full_precision
from fastdual.importers.model import Model, graph_of
from fastdual.regions.arguments import broadcasts, require_finite
from fastdual.regions.constrained import Constrained
from fastdual.regions.shapes import Region


@dataclass(frozen=True, eq=False)
class Minimum:
    """lower ≤ the least value in the region ≤ upper, each (batch, objectives) in float64.

    `lower` holds over the reals. `upper` is the value at `point` (batch, objectives, *shape).
    `domains` have been bounded, and `waiting` were open in the latest tree.
    `trees` are the record, if one was asked for. Objective j of example i is case i·objectives + j.
    """

    lower: Tensor
    upper: Tensor
    point: Tensor
    domains: int
    waiting: int
    trees: tuple[Tree, ...] = ()


@torch.no_grad()
@full_precision()
def minimise(
    model: Model,
    region: Region,
    C: Tensor | None = None,
    *,
    offsets: Tensor | float = 0.0,
    seconds: float | None = 60.0,
    decide: bool = False,
    tolerance: float = TOLERANCE,
    split: Split = "auto",
    rule: SplitRule | None = None,
    attack: bool = True,
    memory: int | None = None,
    record: bool = False,
    progress: Callable[[Minimum], object] | None = None,
) -> Minimum:
    """The least value of each row of C·model(z) + offsets in the region, by branch and bound.

    C: as for `bound`, or (batch, objectives, terms, outputs) for the least of the largest term.
    seconds: for the whole batch, or None for no limit. The result is valid whenever it stops.
    decide: stop an example once the sign of its least objective is known.
    tolerance: otherwise an objective stops once upper − lower ≤ tolerance·(1 + |upper|).
    split: "neurons", "region", or "auto" to have it chosen.
    rule: a function that scores the `Candidates` of one layer. The highest is split.
    attack: whether to look for low points. Without that, only the centre is tried.
    memory: about the most bytes that the open domains and the temporaries take.
    record: keep the `trees` of the objectives that are proved positive. It needs `decide`.
    progress: a function that is given the result so far, after each batch of domains.
    """
    if not isinstance(region, Region):
        raise ValueError("minimise takes a model with one input; give one region, such as a Ball")
    graph, whole = graph_of(model, region), region.to(torch.float64)
    _check_settings(whole, seconds, tolerance, split, decide, record)
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    batch = _cases(graph, whole, C, offsets)
    board = _Best(graph, whole, batch, region.anchor.dtype, not decide)
    board.try_points(batch, whole.centre)

    def report(bounded: int, waiting: int) -> None:
        board.domains, board.waiting = board.domains + bounded, waiting
        if progress is not None:
            progress(board.result())

    trees: list[Tree] | None = [] if record else None
    budget = Budget.of(memory, whole.anchor)
    task = Task(graph, whole, board, budget, report, split, rule, tolerance, attack, trees)
    # Examples that ran out of their share start again, with the time that the others have left.
    while (left := deadline - time.monotonic()) > 0:
        unfinished = task.needs_work(batch.cases).any(1)
        if not (unfinished.any() and branch(task, batch.pick(unfinished), left)):
            break
    return board.result(tuple(trees or ()))


def _check_settings(
    region: Region, seconds: float | None, tolerance: float, split: str, decide: bool, record: bool
) -> None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"seconds is {seconds}; give a positive number, or None for no limit")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance is {tolerance}; give a number in [0, 1)")
    if split not in get_args(Split):
        raise ValueError(f"split is {split!r}; give one of {', '.join(get_args(Split))}")
    if split == "region" and free_inputs(region).isinf().any():
        raise ValueError('only a box or an l-inf ball can be split; use split="neurons"')
    if record and not decide:
        raise ValueError("a record is a proof of a sign; give decide=True with record=True")
    if record and isinstance(region, Constrained):
        raise ValueError("a record has no multipliers for A·z ≤ b; give a Box or a Ball")


def _cases(graph: Graph, region: Region, C: Tensor | None, offsets: Tensor | float) -> Batch:
    has_terms = C is not None and torch.as_tensor(C).dim() == 4
    flat = torch.as_tensor(C).flatten(1, 2) if has_terms else C
    problem = Problem.of(graph, region, flat, None)
    problem.require_finite_numbers()
    rows, like = problem.rows(slice(0, problem.objectives)), problem.like
    count = torch.as_tensor(C).shape[2] if has_terms else 1
    terms = (
        torch.arange(rows.shape[1], device=like.device).view(-1, count).expand(len(like), -1, -1)
    )
    shape = terms.shape if has_terms else terms.shape[:2]
    offsets = torch.as_tensor(offsets, dtype=like.dtype, device=like.device)
    if not broadcasts(offsets, shape):
        raise ValueError(f"offsets has shape {(*offsets.shape,)}; give {(*shape,)}")
    require_finite(offsets, "offsets")
    cases = torch.arange(terms.shape[:2].numel(), device=like.device).view(terms.shape[:2])
    lines = torch.arange(len(like), device=like.device)
    return Batch(lines, cases, rows, terms, offsets.expand(shape).reshape(terms.shape))


class _Best:
    """The scoreboard. Its points are in the region, and in the caller's dtype where one is."""

    def __init__(
        self, graph: Graph, region: Region, batch: Batch, dtype: torch.dtype, minimum: bool
    ) -> None:
        self.graph, self.region, self.batch, self.dtype = graph, region, batch, dtype
        self.minimum, self.domains, self.waiting = minimum, 0, 0
        self.proved = torch.full_like(batch.offsets[..., 0], -math.inf)
        self.least = -self.proved
        self.point = region.centre[:, None].repeat_interleave(batch.cases.shape[1], 1)

    @property
    def open(self) -> Tensor:
        if self.minimum:
            return torch.ones_like(self.proved, dtype=torch.bool).flatten()
        return ((self.proved <= 0) & (self.least > 0).all(1, keepdim=True)).flatten()

    @property
    def cutoff(self) -> Tensor:
        return (self.least if self.minimum else torch.zeros_like(self.least)).flatten()

    @property
    def lower(self) -> Tensor:
        return self.proved.flatten()

    @property
    def upper(self) -> Tensor:
        return self.least.flatten()

    def prove(self, cases: Tensor, lower: Tensor) -> None:
        self.proved.view(-1).scatter_reduce_(0, cases, lower, "amax")

    def try_points(self, batch: Batch, points: Tensor) -> Tensor:
        values = batch.values(self.graph(points))
        gains = self.upper[batch.cases] - values
        if (gains > 0).any():
            # Only each case's lowest is worth rounding.
            least = self.upper.scatter_reduce(0, batch.cases.flatten(), values.flatten(), "amin")
            lines = ((values <= least[batch.cases]) & (gains > 0)).any(1)
            self._take(batch.regions[lines], points[lines])
        return values

    def _take(self, examples: Tensor, points: Tensor) -> None:
        region = self.region[examples]
        points = region.rounded(points, self.dtype, Interval(*region.hull()))
        values = self.batch.pick(examples).values(self.graph(points))
        values = values.where(region.contains(points)[:, None], math.inf)
        least = self.least.scatter_reduce(0, examples[:, None].expand_as(values), values, "amin")
        lines, columns = ((values == least[examples]) & (values < self.least[examples])).nonzero().T
        # Of the lines that tie, one must give the whole point.
        winner = torch.full_like(self.batch.cases, -1)
        winner[examples[lines], columns] = lines
        self.least, self.point[winner >= 0] = least, points[winner[winner >= 0]]

    def result(self, trees: tuple[Tree, ...] = ()) -> Minimum:
        tensors = self.proved.clone(), self.least.clone(), self.point.clone()
        return Minimum(*tensors, self.domains, self.waiting, trees)
