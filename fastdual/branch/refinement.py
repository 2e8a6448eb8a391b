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
from fastdual.branch.root import Root, is_unstable
from fastdual.branch.task import Task
from fastdual.branch.tree import Refinement
from fastdual.dual.budget import slices
from fastdual.graph.tensors import one_hot

DESCENT = Descent(steps=8)
AIM = 0.8  # of the way from an end to the lowest value that a descent finds there
# As shares of a box's width: the least gain that is sought, and what an end gives back, so that
# its leaves also hold over a checker's boxes and with coarser multipliers.
LEAST_ROOM, MARGIN = 0.04, 0.002
SAMPLE, AT_ONCE = 8, 128  # neurons
COPIES = 16  # of its layer, that one neuron's two rows take at a time
SEARCH_SHARE = 0.5  # of the time. The outward passes at the leaves can take as long again


def refined(task: Task, domains_each: int, deadline: float, root: Root, name: str) -> Root:
    """`root`'s LP holds the layers before this one. Each end gets about so many domains.

    A few neurons go first, since splits gain next to nothing in some layers, such as convolutions.
    """
    box = root.network.boxes[name]
    (index,) = is_unstable(box)[0].nonzero().T
    if not len(index):
        return root
    most = max(1, min(AT_ONCE, task.budget.kept_entries // (COPIES * box.lower.numel())))
    sample = index[:: max(1, len(index) // SAMPLE)][:most]
    tried = _with_refined(task, domains_each, deadline, root, name, sample)
    before, after = (
        own.network.boxes[name].radius.flatten()[sample].sum() for own in (root, tried)
    )
    if not after < (1 - LEAST_ROOM) * before:
        return root
    for others in index[~torch.isin(index, sample)].split(most):
        tried = _with_refined(task, domains_each, deadline, tried, name, others)
    return tried


def _with_refined(
    task: Task, domains_each: int, deadline: float, root: Root, name: str, index: Tensor
) -> Root:
    if not len(index) or time.monotonic() >= deadline:
        return root
    network, box = root.network.up_to(name, with_side_branches=True), root.network.boxes[name]
    ends = torch.cat([box.lower.flatten()[index], -box.upper.flatten()[index]])
    width, signs = -(ends + ends.roll(len(index))), torch.ones_like(ends)
    signs[len(index) :] = -1
    rows = one_hot(index.repeat(2), box.lower.numel(), ends) * signs[:, None]
    task = replace(task, graph=network.graph, rule=None, attack=False)
    attained = _attained(task, root.region, rows, deadline)
    (chosen,) = (attained - ends > LEAST_ROOM * width).nonzero().T
    if not len(chosen):
        return root
    # An end that reaches 0 makes its neuron stable, and need go no further.
    aims = torch.lerp(ends, attained, AIM).minimum(2 * MARGIN * width)[chosen]
    task = replace(task, board=_Unbounded(torch.full_like(aims, -math.inf)))
    splitter = _EndSplits(
        replace(task, trees=None if task.trees is None else []),
        _line(root.region, rows[chosen], -aims),
        replace(root, network=network, ends=()),
        aims - ends[chosen],
    )
    now = time.monotonic()
    limit = now + SEARCH_SHARE * (deadline - now)
    tree = Branching(splitter, limit)
    while tree.is_open and (len(tree.unbounded) or tree.bounded < domains_each * len(chosen)):
        tree.step(limit)
        if time.monotonic() >= limit:
            break
    least = aims + splitter.closed(tree, deadline) - MARGIN * width[chosen]
    has_gained = least > ends[chosen] + MARGIN * width[chosen]
    if not has_gained.any():
        return root
    chosen, least = chosen[has_gained], least[has_gained]
    trees = tuple(splitter.recorder.trees(has_gained)) if splitter.recorder.wanted else ()
    where = as_array(index[chosen % len(index)]), as_array(signs[chosen].long())
    record = Refinement(name, *where, as_array(least), trees)
    return root.with_ends(index, ends.index_copy(0, chosen, least), record)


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
