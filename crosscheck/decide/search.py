"""The pipeline: what is known about each case, and the loop over the stages that add to it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

import fastdual
from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock, Witness
from fastdual.branch import Batch, Tree

REPLAYS = 3  # of the best candidates, where one witness is enough
NEARLY = 1e-8  # a point that misses by this share of the offsets is still worth a replay

# Its name in the results, and a function that works on the open cases.
Stage = tuple[str, Callable[["Search"], None]]


class Search:
    """For each case, `lower` ≤ its least value in its region ≤ `upper`, the value at its point.

    `scope` is what one witness settles: the whole goal, its region, or only its own case. With
    `minimum` neither a witness nor a sign settles anything: a case is open for as long as it may
    hold the least value of its scope.
    """

    def __init__(
        self,
        goal: Goal,
        scope: Literal["goal", "region", "case"] = "region",
        clock: Clock | None = None,
        minimum: bool = False,
        trees: list[Tree] | None = None,
    ) -> None:
        self.goal, self.scope, self.minimum = goal, scope, minimum
        self.clock = clock or Clock(math.inf)
        self.trees = trees  # if it is a list, branch and bound adds the record of each proof
        owner = goal.owner
        every = torch.arange(len(owner), device=owner.device)
        self.group = {"goal": 0 * owner, "region": owner, "case": every}[scope]
        self.lower = goal.rows.new_full(owner.shape, -math.inf)
        self.upper = -self.lower
        self.points: dict[int, Tensor] = {}
        self.witnesses: dict[int, Witness] = {}  # rounded, and replayed on the original model
        self.ruled_out = torch.zeros_like(owner, dtype=torch.bool)
        self.violated = self.ruled_out.clone()  # the cases that have a witness
        self.given_up = self.ruled_out.clone()
        self.obstacles: dict[int, str] = {}  # by region: why a stage stopped, and what to try
        self.stages: list[str] = []  # the names of those that have run
        self.last_stage = torch.zeros_like(owner)  # the last of them that found the case open
        # The intermediate boxes that the optimiser has found, with their regions.
        self.boxes: list[tuple[Tensor, dict[str, fastdual.Interval]]] = []

    @torch.no_grad()
    def run(self, stages: Iterable[Stage]) -> "Search":
        """A stage is not even fetched unless it has work, so a solver can be imported late."""
        waiting = iter(stages)
        while self.open.any() and self.clock.left and (stage := next(waiting, None)):
            name, work = stage
            self.last_stage[self.open] = len(self.stages)
            self.stages.append(name)
            work(self)
            self.report()
        return self

    @property
    def open(self) -> Tensor:
        if self.minimum:
            return ~self.given_up & ~(self.lower > self.cutoff)
        settled = torch.isin(self.group, self.group[self.violated])
        return ~(self.given_up | self.ruled_out | settled)

    @property
    def cutoff(self) -> Tensor:
        """For each case, the value that its lower bound has to pass."""
        if not self.minimum:
            return torch.zeros_like(self.upper)
        least = self.upper.scatter_reduce(0, self.group, self.upper, "amin", include_self=False)
        return least[self.group]

    def batches(self, among: Tensor | bool = True) -> Iterator[Batch]:
        """The open cases, a line for each region. The longest go first, so little is padded."""
        cases = (self.open & among).nonzero()[:, 0]
        counts = self.goal.owner[cases].unique_consecutive(return_counts=True)[1]
        starts = counts.cumsum(0) - counts
        waiting = counts.argsort(descending=True, stable=True)
        while len(waiting) and self.clock.left:
            longest = int(counts[waiting[0]])
            lines, waiting = waiting.tensor_split([self.goal.lines_at_once(longest)])
            columns = torch.arange(longest, device=cases.device).minimum(counts[lines, None] - 1)
            yield self.goal.batch(cases[starts[lines, None] + columns])

    def prove(self, cases: Tensor, lower: Tensor) -> None:
        """Take lower bounds on these cases, which must hold over the reals."""
        lower = lower.double().nan_to_num(-math.inf, -math.inf, -math.inf).expand(cases.shape)
        self.lower.scatter_reduce_(0, cases.flatten(), lower.flatten(), "amax")
        self.ruled_out |= self.lower > 0

    def try_points(self, batch: Batch, points: Tensor) -> Tensor:
        """Take one point of each line's region, and return the values of the line's cases there."""
        points = points.clamp(*self.goal.inner.pick(batch.regions))
        values = batch.values(self.goal.graph(points))
        lines, columns = (values < self.upper[batch.cases]).nonzero().T
        cases, better = batch.cases[lines, columns], values[lines, columns]
        best = ranks(cases, better) == 0
        self.upper[cases[best]] = better[best]
        own = points.unbind()  # views, since many cases may share one point
        pairs = zip(cases[best].tolist(), lines[best].tolist(), strict=True)
        self.points |= {case: own[line] for case, line in pairs}
        is_record = torch.zeros_like(values, dtype=torch.bool)
        is_record[lines[best], columns[best]] = True
        near = values <= NEARLY * (1 + batch.offsets.abs().amax(2))
        near &= self.open[batch.cases]
        self._replay(batch.cases[near], values[near], is_record[near], points, near.nonzero()[:, 0])
        return values

    def _replay(
        self, cases: Tensor, values: Tensor, is_record: Tensor, points: Tensor, lines: Tensor
    ) -> None:
        """The original model is slow, so each scope's candidates take turns, the best first.

        Every case's best point so far gets a last turn, or the ties of some cases could crowd out
        the witness of another.
        """
        groups = self.group[cases]
        turns = ranks(groups, values)
        turns = turns.where(turns < REPLAYS, torch.where(is_record, REPLAYS, -1))
        for turn in range(REPLAYS + 1):
            chosen = turns == turn
            if not chosen.any():
                return
            found = self.goal.replay(cases[chosen], points[lines[chosen]])
            self.witnesses |= found
            met = cases.new_tensor(list(found))
            self.violated[met] = True
            turns[torch.isin(groups, self.group[met])] = -1

    def note_obstacle(self, cases: Tensor, obstacle: str) -> None:
        self.obstacles |= dict.fromkeys(self.goal.owner[cases].tolist(), obstacle)

    def by_region(self, by_case: Tensor, reduce: Literal["amin", "amax"]) -> list:
        owner = self.goal.owner
        empty = self.lower.new_zeros(int(owner[-1]) + 1)
        # In float64, since CUDA does not reduce booleans.
        reduced = empty.scatter_reduce(0, owner, by_case.double(), reduce, include_self=False)
        return reduced.to(by_case.dtype).tolist()

    def witness_by_region(self) -> dict[int, Witness]:
        """Where a region has several, that of its lowest case."""
        owner, upper = self.goal.owner.tolist(), self.upper.tolist()
        cases = sorted(self.witnesses, key=upper.__getitem__, reverse=True)
        return {owner[case]: self.witnesses[case] for case in cases}

    def report(self, work: str = "") -> None:
        """Tell the clock how far the search has come, since a time-out may cut a stage short."""
        self.clock.stage = self.stages[-1]
        self.clock.progress = (
            f"{work}{int((~self.ruled_out).sum()):,} of {len(self.lower):,} case(s) are open and "
            f"the bound is {self.lower.min():.4g}, where unsat needs more than 0"
        )


def ranks(groups: Tensor, values: Tensor) -> Tensor:
    """The rank of each value among those of its group, from 0 for the least."""
    order = values.argsort(stable=True)
    order = order[groups[order].argsort(stable=True)]
    firsts = torch.searchsorted(groups[order], groups[order])
    return order.scatter(0, order, torch.arange(len(order), device=order.device) - firsts)
