"""Backward rows by the compiled kernel, wherever it applies and pays."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.plan import Plan, plan_rows
from fastdual.dual.budget import Budget


class KernelRows:
    """Gives the same values as `DenseRows`, up to rounding."""

    def __init__(self, plan: Plan, like: Tensor, threads: int) -> None:
        self.channels, *positions = plan.stages[0].shape
        self.cells = math.prod(positions)
        self.program = native.Program(plan, like, threads)

    @staticmethod
    def of(network: CentredNetwork, target: str, budget: Budget) -> KernelRows | None:
        like = network.middle[target]
        if not (native.library and native.can_read(like) and (plan := plan_rows(network, target))):
            return None
        threads = min(native.most_threads(), budget.threads(native.bytes_per_thread(plan)))
        # Of the target's own weights, a row reads only its channel's.
        matrices = (e.weight[:, :, 0, 0] for e in plan.edges if e.start and e.weight is not None)
        pays = threads > 0 and all(map(budget.stays_in_cache, matrices))
        if not (pays and all(map(native.can_read, plan.tensors))):
            return None
        return KernelRows(plan, like, threads)

    def deviation(self, neurons: Tensor, signs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The flat indices of the true `neurons`, and H(sign·e) for each, with flat signs."""
        index, rows = self._listed(neurons)
        return index, self.program.run(rows, None if signs is None else signs[index])[0]

    def both_deviations(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """The same for H(e) and H(−e), as (2, rows)."""
        index, rows = self._listed(neurons)
        negative = self.program.like.new_full((len(rows),), -1)
        return index, torch.stack([self.program.run(rows, own)[0] for own in (None, negative)])

    def _listed(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        by_cell = neurons.reshape(-1, self.channels, self.cells).mT
        examples, cells, channels = by_cell.nonzero(as_tuple=True)
        index = (examples * self.channels + channels) * self.cells + cells
        return index, (examples * self.cells + cells) * self.channels + channels
