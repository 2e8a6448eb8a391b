"""What the loop asks of a way to split: its roots, the halves of a domain, and their bounds."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.frontier import Domains
from fastdual.branch.recorder import Recorder
from fastdual.branch.task import Task

NARROWEST = 1e-11  # no box is cut below this share of its width at the root


class Splitter(ABC):
    sweeps = False  # whether it finds every domain's boxes afresh
    most: int  # the domains that it bounds well at once

    def __init__(self, task: Task, batch: Batch) -> None:
        self.task, self.batch = task, batch
        self.recorder = Recorder(list(task.graph.nodes), task.trees is not None)
        # For each case, the least bound of the parts that need no more work.
        self.floor = torch.full_like(task.board.cutoff, math.inf)
        self.rounds = 0

    @abstractmethod
    def roots(self) -> Domains: ...

    @abstractmethod
    def narrowed(self, domains: Domains, above: Tensor) -> Domains:
        """Each domain's part above its planned split, or below."""

    @abstractmethod
    def bounded(self, domains: Domains, levels: Tensor, deadline: float) -> Domains:
        """With better bounds, and a planned split wherever a bound is not above its level.

        It records the passes that exceed their levels, and hands good points to the scoreboard.
        """

    def settle(self, cases: Tensor, bounds: Tensor) -> None:
        """These cases need no more work in some part of their region, where these bounds hold."""
        self.floor.scatter_reduce_(0, cases.flatten(), bounds.flatten(), "amin")


def halving_points(lower: Tensor, upper: Tensor, root_width: Tensor) -> tuple[Tensor, Tensor]:
    """The middles, and whether the boxes are wide enough to be cut there."""
    middle = lower / 2 + upper / 2
    return middle, (upper - lower > NARROWEST * root_width) & (lower < middle) & (middle < upper)


def cut_at(lower: Tensor, upper: Tensor, column: Tensor, point: Tensor, above: Tensor) -> None:
    """Move one end of each line of (domains, entries), in place."""
    lines = torch.arange(len(column), device=column.device)
    lower[lines, column] = point.where(above, lower[lines, column])
    upper[lines, column] = point.where(~above, upper[lines, column])
