"""Narrows the root's boxes past their LP, by a small search for each end.

Tjeng et al. (2019) do so by a MILP for each end. A few splits gain much of that, and every domain
of the main search then has lower chords.
"""

import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.descent import Descent
from fastdual.branch.frontier import Domains
from fastdual.branch.loop import Branching
from fastdual.branch.recorder import as_array
from fastdual.branch.relu_splits import ReluSplits
from fastdual.branch.root import Root, SignedEnds
from fastdual.branch.task import Task
from fastdual.branch.tightening import tightened_layer
from fastdual.branch.tree import Refinement
from fastdual.dual.budget import slices
from fastdual.optimize.condensed.split_lp import Block

DESCENT = Descent(steps=8)
AIM = 0.8  # of the way from an end to the lowest value that a descent finds there
# As shares of a box's width: the least gain that is sought, and what an end gives back, so that
# its leaves also hold over a checker's boxes and with coarser multipliers.
LEAST_ROOM, MARGIN = 0.04, 0.002
SAMPLE, AT_ONCE = 8, 128  # neurons
COPIES = 16  # of its layer, that one neuron's two rows take at a time
SEARCH_SHARE = 0.5  # of the time. The outward passes at the leaves can take as long again


def refined(task: Task, root: Root, domains_each: int, deadline: float) -> Root:
    """Each end gets about so many domains."""

    def narrow(new: Root, name: str, block: Block) -> Root:
        # The LP is no tighter than last time until some box has moved.
        if root.can_tighten or new.ends != root.ends:
            new = tightened_layer(deadline, None, new, name, block)
        return _refined_layer(task, domains_each, deadline, new, name)

    return replace(root.condensed(task.budget, narrow), can_tighten=False)


def _refined_layer(task: Task, domains_each: int, deadline: float, root: Root, name: str) -> Root:
    """A few neurons go first, since splits gain next to nothing in layers such as convolutions."""
    index, size = root.unstable(name), task.graph.nodes[name].size
    if not len(index):
        return root
    most = max(1, min(AT_ONCE, task.budget.kept_entries // (COPIES * size)))
    sample = index[:: max(1, len(index) // SAMPLE)][:most]
    tried = _with_refined(task, domains_each, deadline, root, root.signed_ends(name, sample))
    before, after = (own.signed_ends(name, sample).width.sum() for own in (root, tried))
    if not after < (1 - LEAST_ROOM) * before:
        return root
    for others in index[~torch.isin(index, sample)].split(most):
        tried = _with_refined(task, domains_each, deadline, tried, tried.signed_ends(name, others))
    return tried


def _with_refined(
    task: Task, domains_each: int, deadline: float, root: Root, ends: SignedEnds
) -> Root:
    if not len(ends) or time.monotonic() >= deadline:
        return root
    network = root.network.up_to(ends.layer, with_side_branches=True)
    task = replace(task, graph=network.graph, rule=None, attack=False)
    attained = _attained(task, root.region, root.rows_of(ends), deadline)
    has_room = attained - ends.least > LEAST_ROOM * ends.width
    if not has_room.any():
        return root
    ends = ends[has_room]
    # An end that reaches 0 makes its neuron stable, and need go no further.
    aims = torch.lerp(ends.least, attained[has_room], AIM).minimum(2 * MARGIN * ends.width)
    task = replace(task, board=_Unbounded(torch.full_like(aims, -math.inf)))
    splitter = _EndSplits(
        replace(task, trees=None if task.trees is None else []),
        _line(root.region, root.rows_of(ends), -aims),
        replace(root, network=network, ends=()),
        aims - ends.least,
    )
    now = time.monotonic()
    limit = now + SEARCH_SHARE * (deadline - now)
    tree = Branching(splitter, limit)
    while tree.is_open and (len(tree.unbounded) or tree.bounded < domains_each * len(ends)):
        tree.step(limit)
        if time.monotonic() >= limit:
            break
    least = aims + splitter.closed(tree, deadline) - MARGIN * ends.width
    has_gained = least > ends.least + MARGIN * ends.width
    if not has_gained.any():
        return root
    ends = replace(ends, least=least)[has_gained]
    trees = tuple(splitter.recorder.trees(has_gained)) if splitter.recorder.wanted else ()
    return root.with_ends(ends, Refinement(*ends.where, as_array(ends.least), trees))


def _line(region: int, rows: Tensor, offsets: Tensor) -> Batch:
    """A case of one term for each row."""
    cases = torch.arange(len(rows), device=rows.device)[None]
    return Batch(
        cases.new_tensor([region]), cases, rows[None], cases[..., None], offsets[None, :, None]
    )


def _attained(task: Task, region: int, rows: Tensor, deadline: float) -> Tensor:
    """About the least value of each row. It only steers the search."""
    line, values = _line(region, rows, rows.new_zeros(len(rows))), []
    entries = sum(node.size for node in task.graph.nodes.values())
    for chunk in slices(len(rows), task.budget.rows(entries)):
        cases = line.cases[0, chunk]
        batch = line.alone(0 * cases, cases)
        own = task.region[batch.regions]
        starts = rows.new_zeros(len(cases), own.support().coordinates().size)
        points = DESCENT(task.graph, batch, own, starts, 0 * cases, deadline)
        values.append(batch.values(task.graph(points))[:, 0])
    return torch.cat(values)


@dataclass(frozen=True)
class _Unbounded:
    """A scoreboard that keeps nothing, so that every end stays open."""

    lower: Tensor
    minimum = False

    @property
    def open(self) -> Tensor:
        return torch.ones_like(self.lower, dtype=torch.bool)

    @property
    def cutoff(self) -> Tensor:
        return torch.zeros_like(self.lower)

    @property
    def upper(self) -> Tensor:
        return -self.lower

    def prove(self, cases: Tensor, lower: Tensor) -> None:
        pass

    def try_points(self, batch: Batch, points: Tensor) -> Tensor:
        return self.upper[batch.cases]


class _EndSplits(ReluSplits):
    """All ends advance by the same share of their way. Open domains are proved only at the last."""

    def __init__(self, task: Task, line: Batch, root: Root, ways: Tensor) -> None:
        super().__init__(task, line, root)
        self.ways = ways

    def bounded(self, domains: Domains, levels: Tensor, deadline: float) -> Domains:
        domains = super().bounded(domains, levels, deadline)
        return replace(domains, urgency=domains.estimate / self.ways[domains.line])

    def _is_due(self, domains: Domains) -> Tensor:
        return torch.zeros_like(domains.line, dtype=torch.bool)

    def closed(self, tree: Branching, deadline: float) -> Tensor:
        """Makes every open domain a leaf, and returns the bound that each case's leaves prove."""
        # A domain that was given up has no leaf, and one that was never bounded no multipliers.
        is_whole = (self.floor > 0).index_fill_(0, tree.unbounded.line, False)
        waiting = tree.frontier.waiting
        for places in waiting.line.argsort().split(8 * self.root.passes_at_once):
            if time.monotonic() >= deadline:
                is_whole[waiting.line[places]] = False
            elif len(leaves := waiting[places]):
                unknown = torch.full_like(leaves.bounds, -math.inf)
                leaves = self._passed(replace(leaves, bounds=unknown), unknown, leaves.line >= 0)
                self.settle(leaves.cases, leaves.bounds)
        return self.floor.clamp(max=0).where(is_whole, -math.inf)
