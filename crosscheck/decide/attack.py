"""The attack: which cases get a descent, and from which starts.

Every region gets the same seeded starts, so what is found does not depend on the batch.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search, ranks
from fastdual.branch import Batch, Descent

MOST_TARGETS = 512  # where one witness settles many cases, only the nearest get their own descents


@dataclass(frozen=True)
class Attack:
    """A stage.

    aim: a descent lowers the "nearest" case of its region; or "all" of them, the nearer the more,
        as the cross-entropy does; or "each" case has descents of its own.
    starts: how many random points to descend from. Without any, the start is the centre.
    samples: each case's starts are the best of so many random points.
    last_step: as a share of the region's radius.
    every_region: however many cases are open, the nearest of each region is among the targets.
    share: of the time that is left, the most that it takes.
    """

    aim: Literal["nearest", "all", "each"]
    steps: int
    starts: int = 0
    samples: int = 0
    last_step: float = 0.004
    every_region: bool = False
    share: float = 1.0

    def __call__(self, search: Search) -> None:
        goal, each = search.goal, self.aim == "each"
        clock = Clock(self.share * search.clock.left)
        descent = Descent(self.steps, self.last_step, softly=self.aim == "all")
        distances = search.upper.nan_to_num().where(search.open, torch.inf)
        nearest = ranks(search.group, distances) < MOST_TARGETS
        if self.every_region:
            nearest |= ranks(goal.owner, distances) == 0
        size = goal.region[:1].support().coordinates().size
        for batch in search.batches(nearest if each else True):
            if not clock.left:
                return
            targets = batch.cases.view(-1, 1) if each else batch.cases
            pool = self._pool(size, goal.lines_at_once(batch.cases.shape[1])).to(targets.device)
            chosen = torch.arange(len(pool), device=pool.device).expand(len(targets), -1)
            if each and len(pool) > self.starts > 0:
                chosen = _best_samples(goal, batch, pool, self.starts)
            descents = torch.arange(chosen.numel(), device=pool.device)
            for part in descents.split(goal.lines_at_once(targets.shape[1])):
                turns, lines = part // len(targets), part % len(targets)
                if clock.left and search.open[targets[lines]].any():
                    own, start = goal.batch(targets[lines]), pool[chosen[lines, turns]]
                    region, deadline = goal.region[own.regions], clock.deadline
                    search.try_points(own, descent(goal.graph, own, region, start, turns, deadline))

    def _pool(self, size: int, most: int) -> Tensor:
        """Points of the unit box, drawn on the CPU so that every device gets the same."""
        if not self.starts:
            return torch.zeros(1, size, dtype=torch.float32, device="cpu")
        count = max(self.starts, min(self.samples, most))
        generator = torch.Generator().manual_seed(self.starts)
        draws = torch.rand(count, 1 + size, generator=generator, device="cpu").float()
        # Up to two thirds of the coordinates land on the box's faces, where witnesses often are.
        spread = 1 + 2 * draws[:, :1]
        return (spread * (2 * draws[:, 1:] - 1)).clamp(-1, 1)


def _best_samples(goal: Goal, batch: Batch, pool: Tensor, count: int) -> Tensor:
    """For each case of the batch, the positions of the pool's best points."""
    most, best = max(1, goal.lines_at_once(batch.cases.shape[1]) // len(pool)), []
    for lines in torch.arange(len(batch.cases), device=pool.device).split(most):
        own = batch.pick(lines.repeat_interleave(len(pool)))
        unit = goal.region[batch.regions[lines]].support().coordinates()
        points = unit.point(unit.member(unit.feasible(pool.repeat(len(lines), 1, 1)))).flatten(0, 1)
        values = own.values(goal.graph(points)).view(len(lines), len(pool), -1)
        best.append(values.mT.topk(count, largest=False).indices.flatten(0, 1))
    return torch.cat(best)
