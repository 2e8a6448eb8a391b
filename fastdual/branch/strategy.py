"""Chooses what to split in each region, and shares the time among the regions."""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.free_inputs import free_inputs
from fastdual.branch.loop import Branching, run
from fastdual.branch.neuron_splits import NeuronSplits
from fastdual.branch.refinement import refined
from fastdual.branch.region_splits import RegionSplits
from fastdual.branch.relu_splits import ReluSplits
from fastdual.branch.root import Root
from fastdual.branch.task import Task
from fastdual.branch.tightening import tightened
from fastdual.graph.dag import Graph
from fastdual.graph.precision import direct_convolutions, full_precision
from fastdual.importers import with_softmax_forms
from fastdual.regions.shapes import Region

# By the number of free inputs: only the region is split; it is tried first; it competes.
VERY_FEW_INPUTS, FEW_INPUTS, SOME_INPUTS = 6, 12, 64
FIRST_TRY = 2000  # domains for each region
ENTRIES_PER_INPUT = 1000  # a network with more has too many neurons for their splits to compete
ROOT_SHARE = 0.4  # of a region's time, the most that goes into its root's boxes
COSTLIEST = 0.95  # the first tightening is of the neurons with this share of the chords' cost
PATIENCE = 4  # the second waits until the region's time has grown by this factor
REFINEMENT_SHARE = 0.7  # and of the time that is left, into one refinement
FIRST_REFINEMENT, GROWTH = 16, 4  # domains for each end
NEARLY_DONE = 0.15  # a tree with a smaller share of open domains is not given up


def has_few_inputs(region: Region) -> Tensor:
    """The examples whose region is split before any neuron is."""
    return free_inputs(region) <= FEW_INPUTS


def dwarfs_its_inputs(graph: Graph, region: Region) -> Tensor:
    """The examples in which a large network is a function of a small number of free inputs."""
    entries = sum(node.size for node in graph.nodes.values())
    return free_inputs(region) <= min(SOME_INPUTS, entries // ENTRIES_PER_INPUT - 1)


@torch.no_grad()
@full_precision()
def branch(task: Task, batch: Batch, seconds: float, each: float = math.inf) -> bool:
    """Raise the bounds of the batch's open cases, and lower their best values, until they meet.

    It may take `seconds` in all, and `each` for one region. It returns whether some region ran
    out of its time.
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
    is_late, waiting = False, int(first.sum()) + len(free)

    def limit_for(regions: int) -> float:
        """Time that some regions leave goes to the rest."""
        now = time.monotonic()
        return now + regions * min(each, (deadline - now) / waiting)

    with direct_convolutions(True):
        if count := int(first.sum()):
            limit = limit_for(count)
            run([Branching(RegionSplits(task, batch.pick(first)), limit)], limit, count * FIRST_TRY)
            waiting -= count
        if count := int(only.sum()):
            limit = limit_for(count)
            run([Branching(RegionSplits(task, batch.pick(only)), limit)], limit)
            is_late, waiting = time.monotonic() >= limit, waiting - count
        for line in (~only).nonzero()[:, 0].tolist():
            own, limit = batch.pick(slice(line, line + 1)), limit_for(1)
            if time.monotonic() < deadline and task.needs_work(own.cases).any():
                _split_neurons(task, own, bool(competes[line]), limit)
            is_late, waiting = is_late or time.monotonic() >= limit, waiting - 1
    return is_late


def _split_neurons(task: Task, line: Batch, region_too: bool, deadline: float) -> None:
    """The root gets only the effort that pays, and the search starts again each time.

    The costliest boxes are tightened if a search as long as their sweep does not finish, and all
    if a longer one does not. After that, ever longer searches take turns with ever finer
    refinements, for as long as those gain anything.
    """

    def over(root: Root) -> Branching:
        kind = NeuronSplits if root.lp is None else ReluSplits
        return Branching(kind(task, line, root), deadline)

    started = time.monotonic()
    root, is_first = Root.swept(task, int(line.regions)), True
    limit = min(deadline, 2 * time.monotonic() - started)
    tree = over(root)
    while root.can_tighten:
        run([tree], limit if is_first else deadline, pause=limit)
        now = time.monotonic()
        if now >= deadline or not task.needs_work(line.cases).any():
            return
        among = None
        if is_first and isinstance(tree.splitter, ReluSplits):
            among = tree.splitter.costliest(COSTLIEST)
        elif not is_first and tree.is_open and tree.open_share <= NEARLY_DONE:
            break
        root, is_first = tightened(task, root, now + ROOT_SHARE * (deadline - now), among), False
        limit = min(deadline, started + PATIENCE * (time.monotonic() - started))
        tree = over(root)
    trees = [tree]
    if region_too and task.needs_work(line.cases).any():
        trees.append(Branching(RegionSplits(task, line, by_bound=True), deadline))
    each = FIRST_REFINEMENT
    while task.refine and root.refinable_ends:
        run(trees, deadline, each * root.refinable_ends / 2)
        now = time.monotonic()
        if now >= deadline or not (trees[0].is_open and task.needs_work(line.cases).any()):
            break
        if trees[0].open_share > NEARLY_DONE:
            limit = now + REFINEMENT_SHARE * (deadline - now)
            old, root = root, refined(task, root, each, limit)
            if root.ends == old.ends:
                break
            trees[0] = over(root)
        each *= GROWTH
    run(trees, deadline)
