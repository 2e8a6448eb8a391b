"""The one loop of branch and bound (Bunel et al., 2018), and the choice among ways to split."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.frontier import STUCK, Domains, Frontier
from fastdual.branch.neuron_splits import NeuronSplits
from fastdual.branch.region_splits import RegionSplits, free_inputs
from fastdual.branch.relu_splits import ReluSplits
from fastdual.branch.root import Root
from fastdual.branch.splitter import Splitter
from fastdual.branch.task import Task
from fastdual.graph.precision import direct_convolutions, full_precision
from fastdual.regions.shapes import Region

# With so few free inputs the region is split. Up to the second number, that competes with neurons.
FEW_INPUTS, SOME_INPUTS = 12, 64
LEAD = 4  # of two competitors, the one with the better bound gets this many times the other's time
ROUND_SECONDS = 2.0  # a batch is kept small enough to be bounded in about this time
ROOT_SHARE = 0.4  # of a region's time, the most that goes into its root's boxes
# A case that cannot be proved, since it touches 0, is searched for a witness for so many rounds.
GRACE_ROUNDS, TOUCHING = 64, 1e-14


class Branching:
    """One tree in the making. Every part of a case's region is waiting, or in the floor."""

    def __init__(self, splitter: Splitter, deadline: float) -> None:
        self.splitter, self.task = splitter, splitter.task
        self.seconds, self.seconds_each = 0.0, 0.0
        roots = splitter.roots()
        self.cases = roots.cases.unique()
        self.unbounded = roots
        self.hopeless_rounds = torch.zeros_like(splitter.floor)
        batch = splitter.batch
        self.touching = self.hopeless_rounds.clone()
        self.touching[batch.cases] = TOUCHING * (1 + batch.offsets.abs().amax(2))
        first = self._bounded_roots(deadline)
        # Two trees may compete, and a store that grows is there twice for a moment.
        self.frontier = Frontier(first, self.task.budget.memory / 8)
        self._report(len(roots) - len(self.unbounded))

    @property
    def is_open(self) -> bool:
        return self.frontier.count + len(self.unbounded) > 0

    @property
    def has_met_its_levels(self) -> bool:
        """Whether no domain was given up for want of a split."""
        levels = self.task.levels()
        return bool(((self._lower() > levels) | levels.isneginf())[self.cases].all())

    @property
    def estimate(self) -> float:
        return float(self.frontier.waiting.estimate.min()) if self.frontier.count else -math.inf

    def step(self, deadline: float) -> None:
        if len(self.unbounded):
            before = len(self.unbounded)
            self.frontier.push(self._bounded_roots(deadline))
            return self._report(before - len(self.unbounded))
        parents = self.frontier.pop(max(1, self._batch_size(deadline) // 2))
        halves = parents.mapped(lambda part: torch.cat([part, part]))
        above = torch.arange(len(halves), device=halves.line.device) >= len(parents)
        split = halves.layer, halves.index, halves.point, above
        node = self.splitter.recorder.nodes(halves.node, *split, self.splitter.sweeps)
        halves = self.splitter.narrowed(replace(halves, node=node, depth=halves.depth + 1), above)
        self.frontier.push(self._bounded(halves, deadline))
        return self._report(len(halves))

    def finish(self) -> None:
        if self.task.trees is not None:
            self.task.trees.extend(self.splitter.recorder.trees(self._lower() > 0))

    def _batch_size(self, deadline: float) -> int:
        seconds = min(ROUND_SECONDS, (deadline - time.monotonic()) / 2)
        affordable = seconds / self.seconds_each if self.seconds_each else math.inf
        return max(1, int(min(self.splitter.most, affordable)))

    def _bounded_roots(self, deadline: float) -> Domains:
        count = self._batch_size(deadline)
        first, self.unbounded = self.unbounded[:count], self.unbounded[count:]
        return self._bounded(first, deadline)

    def _bounded(self, domains: Domains, deadline: float) -> Domains:
        """Those that stay open."""
        started, count = time.monotonic(), len(domains)
        domains = self.splitter.bounded(domains, self.task.levels()[domains.cases], deadline)
        self.splitter.rounds += 1
        is_done = domains.bounds > self.task.levels()[domains.cases]
        is_done |= (domains.layer == STUCK)[:, None]
        self.splitter.settle(domains.cases[is_done], domains.bounds[is_done])
        domains = replace(domains, bounds=domains.bounds.masked_fill(is_done, math.inf))
        seconds = time.monotonic() - started
        self.seconds, self.seconds_each = self.seconds + seconds, seconds / count
        return domains[~is_done.all(1)]

    def _drop_finished(self) -> None:
        """A better point, a witness or another tree may have made waiting domains needless."""
        levels, waiting, board = self.task.levels(), self.frontier.waiting, self.task.board
        if not board.minimum:
            self.hopeless_rounds += (self.splitter.floor <= 0) | (board.upper <= self.touching)
            levels = levels.masked_fill(self.hopeless_rounds > GRACE_ROUNDS, -math.inf)
        is_done = (waiting.bounds > levels[waiting.cases]) | levels[waiting.cases].isneginf()
        is_done = (is_done | waiting.bounds.isposinf()).all(1)
        if is_done.any():
            dropped = self.frontier.take(is_done.nonzero()[:, 0])
            self.splitter.settle(dropped.cases, dropped.bounds)
        if len(self.unbounded) and levels[self.unbounded.cases].isneginf().all():
            self.splitter.settle(self.unbounded.cases, self.unbounded.bounds)
            self.unbounded = self.unbounded[:0]

    def _lower(self) -> Tensor:
        """For all cases, and −∞ for those that are not this tree's."""
        lower = self.splitter.floor.clone()
        for domains in self.frontier.waiting, self.unbounded:
            lower.scatter_reduce_(0, domains.cases.flatten(), domains.bounds.flatten(), "amin")
        return torch.full_like(lower, -math.inf).index_copy(0, self.cases, lower[self.cases])

    def _report(self, bounded: int) -> None:
        # A case whose region is empty has the bound +∞, which a scoreboard takes for an overflow.
        lower = self._lower()[self.cases].clamp(max=torch.finfo(torch.float64).max)
        self.task.board.prove(self.cases, lower)
        self._drop_finished()
        self.task.report(bounded, self.frontier.count + len(self.unbounded))


def has_few_inputs(region: Region) -> Tensor:
    """The examples whose region is split rather than their neurons."""
    return free_inputs(region) <= FEW_INPUTS


@torch.no_grad()
@full_precision()
def branch(task: Task, batch: Batch, seconds: float, each: float = math.inf) -> None:
    """Raise the bounds of the batch's open cases, and lower their best values, until they meet.

    It may take `seconds` in all, and `each` for one region.
    """
    deadline = time.monotonic() + seconds
    free = free_inputs(task.region[batch.regions])
    by_region = free <= {"auto": FEW_INPUTS, "region": math.inf, "neurons": -1}[task.split]
    by_region &= free.isfinite()
    with direct_convolutions(True):
        if by_region.any():
            share = min(each, seconds / len(by_region)) * int(by_region.sum())
            limit = time.monotonic() + share
            _run([Branching(RegionSplits(task, batch.pick(by_region)), limit)], limit)
        lines = (~by_region).nonzero()[:, 0].tolist()
        for line, limit in _shares(task, batch, lines, deadline, each):
            competes = task.split == "auto" and bool(free[line] <= SOME_INPUTS)
            _split_neurons(task, batch.pick(slice(line, line + 1)), competes, limit)


def _shares(
    task: Task, batch: Batch, lines: list[int], deadline: float, each: float
) -> Iterator[tuple[int, float]]:
    """Each open line with its deadline. Those that ran out of time start again if more is left."""
    had = 0.0
    while lines and min(each, (deadline - time.monotonic()) / len(lines)) > 2 * had:
        had, late = (deadline - time.monotonic()) / len(lines), []
        for done, line in enumerate(lines):
            now = time.monotonic()
            limit = now + min(each, (deadline - now) / (len(lines) - done))
            if now < deadline and task.board.open[batch.cases[line]].any():
                yield line, limit
                if time.monotonic() >= limit and task.board.open[batch.cases[line]].any():
                    late.append(line)
        lines = late


def _split_neurons(task: Task, line: Batch, region_too: bool, deadline: float) -> None:
    """The root's boxes are tightened only if a search as long as their sweep does not finish."""

    def over(root: Root) -> Branching:
        kind = NeuronSplits if root.lp is None else ReluSplits
        return Branching(kind(task, line, root), deadline)

    started = time.monotonic()
    root = Root.swept(task, int(line.regions))
    limit = min(deadline, 2 * time.monotonic() - started)
    trees = [over(root)]
    if root.can_tighten:
        _run(trees, limit)
        now = time.monotonic()
        if now >= deadline or not task.board.open[line.cases].any():
            return
        root = root.tightened(task, now + ROOT_SHARE * (deadline - now))
        trees = [over(root)]
    if region_too and trees[0].is_open:
        trees.append(Branching(RegionSplits(task, line, by_bound=True), deadline))
    _run(trees, deadline)


def _run(trees: Sequence[Branching], deadline: float) -> None:
    """Trees over the same cases compete. A case that one of them closes is closed for all."""
    while (running := [tree for tree in trees if tree.is_open]) and time.monotonic() < deadline:
        leader = max(running, key=lambda tree: tree.estimate) if running[1:] else None
        tree = min(running, key=lambda tree: tree.seconds / (LEAD if tree is leader else 1))
        tree.step(deadline)
        if not tree.is_open and tree.has_met_its_levels:
            break
    for tree in trees:
        tree.finish()
