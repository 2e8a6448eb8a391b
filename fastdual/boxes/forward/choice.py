"""Decides, node by node, whether columns forward cost less than rows backward.

Costs are in multiply-adds. They come from shapes and counts alone, so a call always decides alike.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.forward.columns import Columns
from fastdual.boxes.forward.rows import ForwardRows
from fastdual.boxes.kernel import native
from fastdual.boxes.rows.dense import rows_are_shared
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.dual.budget import Budget
from fastdual.dual.progress import Meter
from fastdual.dual.rounding import Outward
from fastdual.graph.interval import Interval
from fastdual.layers import Affine, Entrywise

ENTRY_COST = 16  # of passing one entry through memory
BLOCK_COST = 1 << 21  # of the calls that take one block through one node
LEAST_SAVING = 1 << 25  # below this, looking for the cheaper way costs more than it can save
# Of its nominal cost, what a row in the kernel takes. It skips the neurons that are off, at both
# ends of each product, and stays in the cache.
KERNEL_SHARE = 1 / 7
# A card has to wait for each count, so there the inputs must be this much smaller than a layer.
CARD_NARROWING = 16
# Columns are used only if their rest is at most this share of the node's deviations.
MOST_REST = 1e-5


class Direction:
    """Lives for one sweep."""

    def __init__(
        self, network: CentredNetwork, boxes: Mapping[str, Interval], budget: Budget
    ) -> None:
        self.network, self.boxes, self.budget = network, boxes, budget
        self._recording: bool | None = None  # whether autograd followed the columns so far
        self._previous = 0.0  # the cost of a pass up to the last node that was asked for
        self._spent = 0.0  # on backward rows since the columns last moved
        self._row_cost = 0.0
        self._with_inflows = True
        self._given_up = False

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.network, self.boxes, self.budget)

    @cached_property
    def _own_costs(self) -> dict[str, float]:
        layers = self.network.layers
        return {
            name: node.size * (ENTRY_COST + layers[name].fan[0]) if name in layers else 0
            for name, node in self.network.graph.nodes.items()
        }

    @cached_property
    def _costs(self) -> list[float]:
        """Of one pass from the inputs to each position."""
        return list(accumulate(self._own_costs.values()))

    def forward(self, name: str, neurons: Tensor, meter: Meter) -> ForwardRows | None:
        """The node's columns, if they cost less than backward rows for these neurons."""
        if self._given_up or not self._may_pay(name, neurons):
            return None
        columns, batch = self.columns, len(neurons)
        reached = self._costs[columns.position[name]]
        step, self._previous = reached - self._previous, reached
        rows = int(neurons.count_nonzero()) * (1 if self.network.symmetric else 2)
        most = rows * reached * _backward_share(neurons)
        if most < LEAST_SAVING or batch * self._free_inputs * step > most:
            return None
        if not self._can_reach(name):
            return None
        # Sources that are listed without autograd would give later columns no gradient.
        self._recording = torch.is_grad_enabled()
        columns.list_up_to(name)
        self._row_cost = self._backward_row(name)
        backward = rows * self._row_cost
        self._spent += backward
        # Catching up pays only over the layers to come, so it waits until rows have cost as much.
        if batch * columns.count * step > backward or self._cost_to(name, batch) > self._spent:
            return None
        self._with_inflows &= self._fits(batch * columns.count**2 / 2)
        self._spent = 0.0
        return ForwardRows(columns, name, self._with_inflows, meter)

    def gives_rows(self, forward: ForwardRows, neurons: Tensor) -> bool:
        """Whether the rows that its screen has left should come from the columns too."""
        if not forward.rest.sum() <= MOST_REST * forward.radius.sum():
            return False
        if forward.radius_is_exact:
            return True
        count, most = self.columns.count, int(neurons.flatten(1).sum(1).max())
        others = [s for s in self.network.supports.values() if s.box_radius is None]
        entries = count + sum(support.centre[0].numel() for support in others)
        has_room = forward.with_inflows and self._fits(4 * len(neurons) * most * entries)
        return has_room and count**2 / 2 < self._row_cost

    def _may_pay(self, name: str, neurons: Tensor) -> bool:
        """What can be told from shapes alone."""
        graph = self.network.graph
        if not neurons.is_cpu:
            inputs = sum(graph.nodes[own].size for own in graph.inputs)
            if inputs * CARD_NARROWING > max(node.size for node in graph.nodes.values()):
                return False
        return self._costs[-1] * neurons.numel() >= LEAST_SAVING

    @cached_property
    def _free_inputs(self) -> int:
        deviations = (support.sizes().deviation for support in self.network.supports.values())
        return sum(int(own.flatten(1).count_nonzero(1).max()) for own in deviations)

    def _can_reach(self, name: str) -> bool:
        network, outward = self.network, isinstance(self.network.rounding, Outward)
        for own in self.columns.order[: self.columns.position[name] + 1]:
            layer = network.layers.get(own)
            known = own in network.lines and isinstance(layer, Entrywise)
            if isinstance(layer, Affine):
                known = layer.is_built_in or not outward
            if layer and not known:
                self._given_up = True
                return False
        same_mode = self._recording in (None, torch.is_grad_enabled())
        return same_mode and not (rows_are_shared(network, name) and self._has_many_inputs(name))

    def _has_many_inputs(self, name: str) -> bool:
        """Shared rows run once for the whole batch, and columns once for each example."""
        middle = self.network.middle[name]
        return len(middle) * self._free_inputs > middle[0].numel()

    def _backward_row(self, name: str) -> float:
        graph, (target, _) = self.network.graph, self.network.source_of_rows(name)
        plan, whole = WindowPlan.of(self.network, target), 0.0
        for own in graph.ancestors(target):
            window, node = plan and plan.windows.get(own), graph.nodes[own]
            share = math.prod(window.of_dual(node.shape)) / node.size if window else 1
            # Of the target's own weights, a row reads only one neuron's.
            whole += self._own_costs[own] * (1 / node.size if own == target else share)
        return whole * _backward_share(self.network.middle[name])

    def _cost_to(self, name: str, batch: int) -> float:
        position, cost = self.columns.position, 0.0
        for block in self.columns.blocks:
            done = position[block.source.name] if block.kept is None else block.furthest
            count = batch * (block.part.stop - block.part.start)
            cost += count * (self._costs[position[name]] - self._costs[done])
            cost += BLOCK_COST * (position[name] - done)
        return cost

    def _fits(self, entries: float) -> bool:
        return entries <= self.budget.kept_entries


def _backward_share(like: Tensor) -> float:
    return KERNEL_SHARE if native.library and like.is_cpu else 1.0
