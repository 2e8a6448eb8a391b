"""Chooses what to split in each region, and shares the time among the regions."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.loop import Branching, run
from fastdual.branch.neuron_splits import NeuronSplits
from fastdual.branch.region_splits import RegionSplits, free_inputs
from fastdual.branch.relu_splits import ReluSplits
from fastdual.branch.root import Root
from fastdual.branch.task import Task
from fastdual.graph.dag import Graph
from fastdual.graph.precision import direct_convolutions, full_precision
from fastdual.importers import with_softmax_forms
from fastdual.regions.shapes import Region

# By the number of free inputs: only the region is split; it is tried first; it competes.
VERY_FEW_INPUTS, FEW_INPUTS, SOME_INPUTS = 6, 12, 64
FIRST_TRY = 2000  # domains for each region
ENTRIES_PER_INPUT = 1000  # a network with more has too many neurons for their splits to compete
ROOT_SHARE = 0.4  # of a region's time, the most that goes into its root's boxes


def has_few_inputs(region: Region) -> Tensor:
    """The examples whose region is split before any neuron is."""
    return free_inputs(region) <= FEW_INPUTS


def dwarfs_its_inputs(graph: Graph, region: Region) -> Tensor:
    """The examples in which a large network is a function of a small number of free inputs."""
    entries = sum(node.size for node in graph.nodes.values())
    return free_inputs(region) <= min(SOME_INPUTS, entries // ENTRIES_PER_INPUT - 1)


@torch.no_grad()
@full_precision()
def branch(task: Task, batch: Batch, seconds: float, each: float = math.inf) -> None:
    """Raise the bounds of the batch's open cases, and lower their best values, until they meet.

    It may take `seconds` in all, and `each` for one region.
    """
    deadline, region = time.monotonic() + seconds, task.region[batch.regions]
    task = replace(task, graph=with_softmax_forms(task.graph, task.budget.memory))
    free = free_inputs(region)
    if task.split == "auto":
        only = (free <= VERY_FEW_INPUTS) | dwarfs_its_inputs(task.graph, region)
        first, competes = ~only & (free <= FEW_INPUTS), free <= SOME_INPUTS
    else:
        first = competes = torch.zeros_like(free, dtype=torch.bool)
        only = first | (task.split == "region")
    with direct_convolutions(True):
        for chosen, most in (first, FIRST_TRY), (only, math.inf):
            if count := int(chosen.sum()):
                now = time.monotonic()
                limit = now + count * min(each, (deadline - now) / len(chosen))
                tree = Branching(RegionSplits(task, batch.pick(chosen)), limit)
                run([tree], limit, count * most)
        lines = (~only).nonzero()[:, 0].tolist()
        for line, limit in _shares(task, batch, lines, deadline, each):
            _split_neurons(task, batch.pick(slice(line, line + 1)), bool(competes[line]), limit)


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
            if now < deadline and task.needs_work(batch.cases[line]).any():
                yield line, limit
                if time.monotonic() >= limit:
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
        run(trees, limit)
        now = time.monotonic()
        if now >= deadline or not task.needs_work(line.cases).any():
            return
        trees = [over(root.tightened(task, now + ROOT_SHARE * (deadline - now)))]
    if region_too and task.needs_work(line.cases).any():
        trees.append(Branching(RegionSplits(task, line, by_bound=True), deadline))
    run(trees, deadline)
