"""Sorts the domains into groups that run together: alike in their method, and small enough."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.boxes.plan import BoxPlan
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import ITERATES_PER_ROW, Budget
from fastdual.optimize.condensed.condenser import is_condensable
from fastdual.optimize.tangents import has_table

# The condensed LP's matrices are dense. With more unstable neurons the ascent runs alone.
MOST_CONDENSED = 5000


@dataclass(frozen=True)
class Group:
    examples: Tensor
    condensed: bool
    tightened: bool  # its boxes are optimised


def groups_of(
    network: DualNetwork, plan: BoxPlan, objectives: int, budget: Budget, max_work: float | None
) -> list[Group]:
    """`max_work` limits the ascent on an example's boxes. It is None if they stay as they are."""
    totals = torch.zeros_like(network.overflowed[:, 0], dtype=torch.long)
    most_rows, work = totals + objectives, totals
    for name in (name for name, node in plan.nodes.items() if node.readers):
        count = worth_rows(network, plan, name).sum(1)
        totals = totals + len(plan.nodes[name].readers) * count
        if max_work is not None and (earlier := network.up_to(name)).nonlinear:
            most_rows = most_rows.maximum(2 * count)
            work = work + 2 * count * ascent_width(earlier)

    kinds: dict[tuple[bool, bool], list[tuple[int, float]]] = {}
    condensable, width = is_condensable(network), ascent_width(network)
    sizes = torch.stack([totals, most_rows, work], 1).tolist()
    for example in totals.argsort(descending=True, stable=True).tolist():
        neurons, rows, own_work = sizes[example]
        condensed = condensable and neurons <= MOST_CONDENSED
        tightened = max_work is not None and (condensed or own_work <= max_work)
        if condensed:
            # Its matrix takes as much room as some rows.
            rows += neurons / ITERATES_PER_ROW
            fitting = budget.iterated_rows(condensed_width(network, neurons)) / rows
        else:
            fitting = budget.iterated_rows(width) / (rows if tightened else objectives)
        kinds.setdefault((condensed, tightened), []).append((example, fitting))

    groups = []
    for kind, members in kinds.items():
        while members:
            most = max(1, int(members[0][1]))  # the first is the largest
            groups.append(Group(totals.new_tensor([own for own, _ in members[:most]]), *kind))
            members = members[most:]
    return groups


def worth_rows(network: DualNetwork, plan: BoxPlan, name: str) -> Tensor:
    """As (examples, size). An infinite box has no relaxation, and its example no finite bound."""
    box = network.boxes[name]
    return (plan.relaxed(name, box, network.layers) & (box.upper - box.lower).isfinite()).flatten(1)


def condensed_width(network: DualNetwork, neurons: int) -> int:
    """The entries of one row over a condensed LP of this many neurons."""
    return 2 * neurons + sum(support.coordinates().size for support in network.supports.values())


def ascent_width(network: DualNetwork) -> int:
    """The entries of one row's duals and its α."""
    alphas = (
        layer.node.shape if has_table(layer) else layer.alpha_shape(network.like)
        for layer in network.nonlinear.values()
    )
    return sum(node.size for node in network.graph.nodes.values()) + sum(map(math.prod, alphas))
