"""Backward rows by the compiled kernel, wherever it applies and pays."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.operands import lines_of, weights_of
from fastdual.boxes.kernel.plan import Plan, plan_rows
from fastdual.boxes.rows.in_torch import TorchRows
from fastdual.dual.budget import Budget
from fastdual.layers.forms import Dense


class KernelRows:
    """Gives the same values as `TorchRows`, up to rounding."""

    def __init__(
        self, program: native.Program, budget: Budget, in_torch: Callable[[], TorchRows]
    ) -> None:
        """`in_torch` takes the rows whose windows are too large for the budget."""
        self.program, self.budget, self.in_torch = program, budget, cache(in_torch)

    @staticmethod
    def of(network: CentredNetwork, target: str, budget: Budget) -> KernelRows | None:
        like = network.middle[target]
        is_recorded = like.requires_grad and torch.is_grad_enabled()
        if not native.library or is_recorded or not native.is_plain(like):
            return None
        key = "kernel", target, network.kinds(target)
        layout = network.graph.planned(key, partial(_layout, network, target))
        if layout is None or not _pays(network, layout.plan, budget):
            return None
        lines = [lines_of(network, stage, like) for stage in layout.plan.stages]
        weights = [weights_of(network, layout.plan, edge, like) for edge in layout.plan.edges]
        if None in lines or None in weights:
            return None
        program = native.Program(layout, [*filter(None, lines)], [*filter(None, weights)], like)
        return KernelRows(program, budget, partial(TorchRows, network, target, budget))

    def deviation(self, neurons: Tensor, signs: Tensor | None) -> tuple[Tensor, Tensor]:
        """The flat indices of the true `neurons`, and H(sign·e) for each, with flat signs."""
        index, deviation = self._run(neurons, signs, sides=1)
        if deviation is not None:
            return index, deviation[0]
        return self.in_torch().deviation(neurons, signs)

    def both_deviations(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """The same for H(e) and H(−e), as (2, rows)."""
        index, deviation = self._run(neurons, None, sides=2)
        if deviation is not None:
            return index, deviation
        return self.in_torch().both_deviations(neurons)

    def _run(
        self, neurons: Tensor, signs: Tensor | None, sides: int
    ) -> tuple[Tensor, Tensor | None]:
        (index,), threads = neurons.flatten().nonzero(as_tuple=True), native.most_threads()
        memory, show = self.budget.for_rows, self.budget.meter.show
        while True:
            deviation, _ = self.program.run(index, signs, sides, threads, memory, show=show)
            if deviation is not None or threads == 1:
                return index, deviation
            threads //= 2


def _layout(network: CentredNetwork, target: str) -> native.Layout | None:
    plan = plan_rows(network, target)
    return native.Layout(plan) if plan else None


def _pays(network: CentredNetwork, plan: Plan, budget: Budget) -> bool:
    """A large dense matrix is torch's. Of the target's own, a row reads only a little."""
    stages = plan.stages
    return all(
        budget.stays_in_cache(stages[edge.start].shape[0] * stages[edge.end].shape[0])
        for edge in plan.edges
        if edge.start and edge.node and isinstance(network.forms[edge.node], Dense)
    )
