"""Backward rows by torch: on any device, through any layer, and with gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.rows.dense import DenseRows, rows_are_shared
from fastdual.boxes.rows.pruning import without_dead_channels
from fastdual.boxes.rows.ragged import map_rows
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.boxes.rows.windows import WindowRows
from fastdual.dual.budget import Budget


class TorchRows:
    def __init__(self, network: CentredNetwork, target: str, budget: Budget) -> None:
        plan = WindowPlan.of(network, target)
        if network.middle[target].is_cpu:  # on a GPU, waiting for the count costs too much
            network = without_dead_channels(network, target)
        self.like = network.middle[target]
        self.shape = network.graph.nodes[target].shape
        self.shared = rows_are_shared(network, target)
        if plan and self.shared and len(network.middle[target]) > 1:
            # Windows that end before the input are spread to its full size for every example.
            plan = plan if any(map(plan.windows.get, network.supports)) else None
        self.rows = WindowRows(network, target, plan) if plan else DenseRows(network, target)
        self.capacity = budget.rows(self.rows.width)

    def deviation(self, neurons: Tensor, signs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The flat indices of the true `neurons`, and H(sign·e) for each, with flat signs."""
        rows, neurons = self.rows, neurons.reshape(-1, *self.shape)
        if isinstance(rows, DenseRows) and self.shared and len(neurons) > 1:
            return rows.shared_deviation(neurons.flatten(1), signs, self.capacity)

        def run(groups: Tensor, columns: Tensor) -> Tensor:
            own = None if signs is None else signs[rows.flat_index(groups[:, None], columns)]
            return rows.deviation(groups, columns, own)

        return self._mapped(neurons, self.capacity, run) or self._none()

    def both_deviations(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """The same for H(e) and H(−e), as (2, rows). The two share their packing and launches."""
        rows, neurons = self.rows, neurons.reshape(-1, *self.shape)
        if isinstance(rows, DenseRows) and self.shared and len(neurons) > 1:
            ones = self.like.new_ones(rows.node.size)
            (index, above), (_, below) = (self.deviation(neurons, own) for own in (ones, -ones))
            return index, torch.stack([above, below])

        def run(groups: Tensor, columns: Tensor) -> Tensor:
            count = columns.shape[1]
            signs = self.like.new_ones(len(groups), 2 * count)
            signs[:, count:].neg_()
            both = rows.deviation(groups, torch.cat([columns, columns], 1), signs)
            return both.unflatten(1, (2, count)).movedim(1, 0)

        return self._mapped(neurons, max(1, self.capacity // 2), run) or self._none(2)

    def _mapped(
        self, neurons: Tensor, capacity: int, run: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor] | None:
        found = map_rows(self.rows.by_group(neurons), capacity, run)
        return found and (self.rows.flat_index(*found[:2]), found[2])

    def _none(self, *leading: int) -> tuple[Tensor, Tensor]:
        return self.like.new_zeros(0, dtype=torch.long), self.like.new_zeros(*leading, 0)
