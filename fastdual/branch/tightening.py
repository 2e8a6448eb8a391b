"""Narrows the root's boxes towards their LP, by optimising the slopes of each end."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastdual.bounds import bound
from fastdual.branch.root import Root, swept_network
from fastdual.branch.task import Task
from fastdual.branch.tree import Ends
from fastdual.dual.budget import slices
from fastdual.dual.parameters import Parameters
from fastdual.optimize import adam
from fastdual.optimize.condensed.split_lp import Block, Objective
from fastdual.optimize.settings import AFFORDABLE_WORK, Optimizer

CURVED_BOX_STEPS = 20
# An LP that bounds this many domains at once is cheap enough for more steps on its boxes.
BOX_STEPS, SMALL_LP, SMALL_BOX_STEPS = 6, 400, 16
LEAST_GAIN = 0.003  # an end that gains less than this share of its box is not worth proving

Among = Mapping[str, Tensor]  # a flat mask of neurons for each ReLU's input


def tightened(task: Task, root: Root, deadline: float, among: Among | None = None) -> Root:
    """A root with a condensed LP can be given the only neurons to work on."""
    if root.lp is not None:
        root = root.condensed(task.budget, partial(tightened_layer, deadline, among))
        return replace(root, can_tighten=among is not None)
    seconds = max(0.0, deadline - time.monotonic())
    settings = Optimizer(CURVED_BOX_STEPS, seconds, max_work=AFFORDABLE_WORK)
    region, memory = task.region[root.region : root.region + 1], task.budget.memory
    nothing = root.network.like.new_zeros(1, task.graph.output_size)
    found = bound(task.graph, region, nothing, intermediate=settings, memory=memory, outward=True)
    old = root.network.boxes
    boxes = {name: box.intersect(old[name]) for name, box in found.intermediate.items()}
    return Root(root.region, swept_network(task, root.region, boxes), False)


def tightened_layer(
    deadline: float, among: Among | None, root: Root, name: str, block: Block
) -> Root:
    """The ascent runs on the LP of the layers before it, and the dual network proves the gains."""
    lp, index = root.lp, root.unstable(name)
    assert lp is not None
    if among is not None:
        block, index = lp.part(block, among[name][index]), index[among[name][index]]
    ends, found, alphas = root.signed_ends(name, index), [], []
    steps = SMALL_BOX_STEPS if lp.domains_at_once >= SMALL_LP else BOX_STEPS
    for chunk in slices(len(ends), lp.domains_at_once):
        if time.monotonic() >= deadline:
            break
        places = torch.arange(chunk.start, chunk.stop, device=index.device)
        own, alpha = ends[places], lp.crown(len(places))
        signs, zeros = own.sign[None].float(), alpha.new_zeros(1, len(places))
        goal, unsplit = Objective(block, places[None] % len(index), zeros), torch.zeros_like(alpha)
        best = lp.ascend(goal, unsplit, alpha, signs, zeros[0], adam.FOR_BOXES, steps)
        gains = (best.value > own.least + LEAST_GAIN * own.width) | (best.value >= 0)
        found.append(places[gains])
        alphas.append(best.parameters.T[gains])
    if not sum(map(len, found)):
        return root
    ends, alpha, network = ends[torch.cat(found)], torch.cat(alphas), root.network.up_to(name)
    passes = []
    for chunk in slices(len(ends), root.passes_at_once):
        by_relu = {k: root.spread(k, a)[None] for k, a in root.by_relu(alpha[chunk]).items()}
        passes.append(network.run(root.rows_of(ends[chunk])[None], Parameters(by_relu)).objective)
    proved = torch.cat(passes, 1)[0].nan_to_num(-math.inf, -math.inf, -math.inf)
    record = Ends(*ends.where, root.multipliers(root.by_relu(alpha), {}))
    return root.with_ends(replace(ends, least=ends.least.maximum(proved)), record)
