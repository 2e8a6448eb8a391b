"""Sorts the domains into groups that run together: alike in their method, and small enough."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.boxes.plan import BoxPlan
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.graph.interval import Interval
from fastdual.optimize.condensed.condenser import is_condensable

# The condensed LP's matrices are dense. With more unstable neurons the ascent runs alone.
MOST_CONDENSED = 5000
# An ascent on boxes that nobody asked for runs only if one step of it passes over no more entries.
AFFORDABLE = 1 << 25
# On a CPU, the bytes of the matrices and iterates that one step passes over.
CACHE_BYTES = 24 << 20
CONDENSED_COPIES, ASCENT_COPIES = 6, 12  # of each row, alive at once
# Setting up and evaluating a condensed LP hold this many times more, much of it in float64.
PEAK_FACTOR = 8


@dataclass(frozen=True)
class Group:
    examples: Tensor
    condensed: bool
    tightened: bool  # its boxes are optimised


def groups_of(
    network: DualNetwork, objectives: int, budget: Budget, boxes: bool, at_any_cost: bool
) -> list[Group]:
    """`boxes` says whether to optimise those too."""
    plan = BoxPlan.of(network.layers)
    neurons = {name: worth_rows(plan, name, network.boxes[name]).sum(1) for name in plan.readers}
    none = torch.zeros_like(network.overflowed[:, 0], dtype=torch.long)
    totals = sum((len(plan.readers[name]) * count for name, count in neurons.items()), none)
    most_rows, work = none + objectives, none
    for name, count in neurons.items():
        if boxes and (earlier := network.up_to(name)).nonlinear:
            most_rows = most_rows.maximum(2 * count)
            work = work + 2 * count * _entries(earlier)
    condensed = (totals <= MOST_CONDENSED) & is_condensable(network)
    tightened = (condensed | (work <= AFFORDABLE) | at_any_cost) & boxes
    shares = torch.where(
        condensed,
        (most_rows + totals / CONDENSED_COPIES) / condensed_rows(network, totals, budget),
        most_rows.where(tightened, objectives) / network_rows(network, budget),
    ).tolist()

    groups = []
    for kind in (True, boxes), (False, True), (False, False):
        (members,) = ((condensed == kind[0]) & (tightened == kind[1])).nonzero(as_tuple=True)
        members = members[totals[members].argsort(descending=True, stable=True)]
        while len(members):
            count = max(1, int(1 / shares[int(members[0])]))
            groups.append(Group(members[:count], *kind))
            members = members[count:]
    return groups


def worth_rows(plan: BoxPlan, name: str, box: Interval) -> Tensor:
    """As (examples, size). An infinite box has no relaxation, and its example no finite bound."""
    return (plan.needs_rows(name, box) & (box.upper - box.lower).isfinite()).flatten(1)


def condensed_rows(network: DualNetwork, neurons: Tensor | int, budget: Budget) -> Tensor | float:
    """How many rows fit at once, over a condensed LP of this many neurons."""
    inputs = sum(support.centre[0].numel() for support in network.supports.values())
    return _room(budget, PEAK_FACTOR) / (4 * CONDENSED_COPIES * (inputs + 2 * neurons))


def network_rows(network: DualNetwork, budget: Budget) -> float:
    """How many rows of an ascent fit at once."""
    row = ASCENT_COPIES * _entries(network) * network.like.element_size()
    return budget.memory / row


def _room(budget: Budget, peak_factor: int) -> int:
    room = max(1, int(budget.memory) // peak_factor)
    return min(room, CACHE_BYTES) if budget.like.is_cpu else room


def _entries(network: DualNetwork) -> int:
    """Those of one row's duals and its α."""
    alphas = (layer.alpha_shape(network.like) for layer in network.nonlinear.values())
    return sum(node.size for node in network.graph.nodes.values()) + sum(map(math.prod, alphas))
