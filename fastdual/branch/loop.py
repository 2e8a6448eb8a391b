"""The one loop of branch and bound (Bunel et al., 2018): split, bound, and drop what is done."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.frontier import STUCK, Domains, Frontier
from fastdual.branch.splitter import Splitter

LEAD = 6  # of two competitors, the one with the better bound gets this many times the other's time
ROUND_SECONDS = 2.0  # a batch is kept small enough to be bounded in about this time
# A case that cannot be proved, since it touches 0, is searched for a witness for so many rounds.
# A large batch counts as several.
GRACE_ROUNDS, DOMAINS_PER_ROUND, TOUCHING = 64, 256, 1e-14


class Branching:
    """One tree in the making. Every part of a case's region is waiting, or in the floor."""

    def __init__(self, splitter: Splitter, deadline: float) -> None:
        self.splitter, self.task = splitter, splitter.task
        self.bounded, self.seconds, self.seconds_each = 0, 0.0, 0.0
        roots = splitter.roots()
        self.cases = roots.cases.unique()
        self.unbounded = roots
        self.hopeless_rounds = torch.zeros_like(splitter.floor)
        # The cases that this tree was the first to prove, and so has a whole record of.
        self.has_proved = torch.zeros_like(splitter.floor, dtype=torch.bool)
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
    def open_share(self) -> float:
        """Of the domains so far. It falls from a half to 0 as the search goes on."""
        return self.frontier.count / self.bounded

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

    def hand_over_proofs(self) -> None:
        if self.task.trees is not None:
            self.task.trees.extend(self.splitter.recorder.trees(self.has_proved))
            self.has_proved.fill_(False)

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
        self.bounded += count
        is_done = domains.bounds > self.task.levels()[domains.cases]
        is_done |= (domains.layer == STUCK)[:, None]
        self.splitter.settle(domains.cases[is_done], domains.bounds[is_done])
        domains = replace(domains, bounds=domains.bounds.masked_fill(is_done, math.inf))
        seconds = time.monotonic() - started
        self.seconds, self.seconds_each = self.seconds + seconds, seconds / count
        return domains[~is_done.all(1)]

    def _drop_finished(self, bounded: int) -> None:
        """A better point, a witness or another tree may have made waiting domains needless."""
        levels, waiting, board = self.task.levels(), self.frontier.waiting, self.task.board
        if not board.minimum:
            is_hopeless = (self.splitter.floor <= 0) | (board.upper <= self.touching)
            self.hopeless_rounds += is_hopeless * max(1, bounded / DOMAINS_PER_ROUND)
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
        if self.task.trees is not None:
            self.has_proved[self.cases] |= (lower > 0) & self.task.needs_work(self.cases)
        self.task.board.prove(self.cases, lower)
        self._drop_finished(bounded)
        self.task.report(bounded, self.frontier.count + len(self.unbounded))


def run(
    trees: Sequence[Branching],
    deadline: float,
    most_domains: float = math.inf,
    pause: float = math.inf,
) -> None:
    """Trees over the same cases compete. A case that one of them closes is closed for all.

    The deadline may cut a step short, which gives up some domains. So trees that are to go on
    later must stop at a `pause` instead, which waits for the step to end.
    """
    end = min(deadline, pause)
    while (running := [tree for tree in trees if tree.is_open]) and time.monotonic() < end:
        leader = max(running, key=lambda tree: tree.estimate) if running[1:] else None
        tree = min(running, key=lambda tree: tree.seconds / (LEAD if tree is leader else 1))
        tree.step(deadline)
        if tree.bounded > most_domains or (not tree.is_open and tree.has_met_its_levels):
            break
    for tree in trees:
        tree.hand_over_proofs()
