"""What one search works on, and where it reports."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.descent import Descent
from fastdual.branch.tree import Tree
from fastdual.dual.budget import Budget
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.regions.shapes import Region

Split = Literal["auto", "neurons", "region"]
TOLERANCE = 1e-4
DESCENT = Descent(steps=20)


class Scoreboard(Protocol):
    """What is known about each case. Its tensors are by the cases' numbers."""

    @property
    def minimum(self) -> bool:
        """Whether values count, and not only their signs."""

    @property
    def open(self) -> Tensor: ...

    @property
    def cutoff(self) -> Tensor:
        """The value that a lower bound has to pass."""

    @property
    def lower(self) -> Tensor: ...

    @property
    def upper(self) -> Tensor:
        """The least value that has been seen."""

    def prove(self, cases: Tensor, lower: Tensor) -> None:
        """Take lower bounds, which hold over the reals."""

    def try_points(self, batch: Batch, points: Tensor) -> Tensor:
        """Take one point of each line's region, and return the values of the line's cases there."""


@dataclass(frozen=True, eq=False)
class Candidates:
    """The entries of one layer at which domains could be split. Tensors are (domains, entries).

    name: the layer whose box would be cut. For a split of the region it is the input.
    index: (entries,), their flat places in that layer.
    point: where each would be cut, between `lower` and `upper`.
    score: the built-in estimate of what that gains.
    """

    name: str
    index: Tensor
    lower: Tensor
    upper: Tensor
    point: Tensor
    score: Tensor


# It scores the candidates. The highest of all layers is split.
SplitRule = Callable[[Candidates], Tensor]


@dataclass(frozen=True, eq=False)
class Task:
    """`region` is in float64, and holds all the regions that a batch's numbers refer to."""

    graph: Graph
    region: Region
    board: Scoreboard
    budget: Budget
    # It is told how many domains were just bounded, and how many are open.
    report: Callable[[int, int], None]
    split: Split = "auto"
    rule: SplitRule | None = None
    tolerance: float = TOLERANCE
    attack: bool = True
    trees: list[Tree] | None = None  # if it is a list, the record of each proof is added
    # Outward boxes that are known already, with the regions that they are for.
    boxes: Sequence[tuple[Tensor, Mapping[str, Interval]]] = ()
    refine: bool = True  # the root's boxes, in a long search

    def levels(self) -> Tensor:
        """For each case, the bound above which a domain needs no more work."""
        cutoff = self.board.cutoff
        if self.board.minimum:
            cutoff = cutoff - self.tolerance * (1 + cutoff.abs().nan_to_num(0, 0))
        return cutoff.where(self.board.open & ~(self.board.lower > cutoff), -math.inf)

    def needs_work(self, cases: Tensor) -> Tensor:
        return self.levels()[cases] > -math.inf

    def descend(self, batch: Batch, region: Region, starts: Tensor, deadline: float) -> None:
        """Look for low points from these starts, which are in the regions' coordinates."""
        if self.attack and time.monotonic() < deadline:
            turns = torch.arange(len(starts), device=starts.device) + 2
            points = DESCENT(self.graph, batch, region, starts, turns, deadline)
            self.board.try_points(batch, points)

    def scores(self, candidates: Candidates, allowed: Tensor) -> Tensor:
        """The rule's scores, finite where a split is `allowed` and −∞ elsewhere."""
        scores = candidates.score
        if self.rule is not None:
            scores = self.rule(candidates)
            if not isinstance(scores, Tensor) or scores.shape != allowed.shape:
                raise ValueError(
                    f"the split rule must return a tensor of shape {(*allowed.shape,)}"
                )
        return scores.to(candidates.score).nan_to_num(0.0).where(allowed, -math.inf)
