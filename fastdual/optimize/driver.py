"""Improve a fixed policy's bounds. The dual network itself evaluates what the optimiser finds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.objective import Parameters, evaluate
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds, join
from fastdual.dual.rounding import Rounding
from fastdual.graph.errors import UnsupportedError
from fastdual.layers.relu import Relu
from fastdual.optimize.ascent import ascend
from fastdual.optimize.domains import Run, similar_examples
from fastdual.optimize.effort import Allowance, Clock
from fastdual.optimize.settings import Optimizer


@dataclass(frozen=True)
class Optimization:
    """What to optimise in one call: the objectives, the boxes, or both."""

    objectives: Allowance | None
    boxes: Allowance | None

    @staticmethod
    def of(objectives: Optimizer | None, boxes: Optimizer | None, examples: int) -> Optimization:
        if objectives is not None and objectives is boxes:
            shared = Allowance(objectives, Clock(objectives.seconds, 2 * examples))
            return Optimization(shared, shared)
        own = (Allowance(s, Clock(s.seconds, examples)) if s else None for s in (objectives, boxes))
        return Optimization(*own)

    def improve(
        self, problem: Problem, network: DualNetwork, policy: Policy, start: Bounds, budget: Budget
    ) -> Bounds:
        """`start` is `policy`'s result over the network's boxes, with a row axis in α and β."""
        if all(isinstance(layer, Relu) for layer in network.nonlinear.values()):
            return self._by_splitting(problem, network, policy, start, budget)
        return self._by_gradients(problem, network, start, budget)

    def _by_gradients(
        self, problem: Problem, network: DualNetwork, start: Bounds, budget: Budget
    ) -> Bounds:
        if self.objectives is None or (self.boxes or self.objectives) is not self.objectives:
            raise UnsupportedError(
                "boxes are optimised only where every nonlinearity is a ReLU; "
                "give a fixed policy as intermediate"
            )
        # The boxes' part of a shared clock goes to the objectives.
        whole = self.objectives.times(1 + (self.boxes is not None))
        each = whole.times(1 / (1 + (start.upper is not None)))
        for_lower, for_upper = Parameters(start.alpha, start.beta, start.gamma), None
        with torch.no_grad():
            # A copy, whose planes autograd does not record.
            fixed = replace(network, rounding=Rounding.plain(network.like), _biases={})
            for_lower = ascend(problem, fixed, 1, for_lower, each, budget)
            if start.upper is not None:
                first = Parameters(start.alpha)
                for_upper = ascend(problem, fixed, -1, first, each.undecided(), budget)
        return _no_worse(evaluate(problem, network, for_lower, for_upper, budget), start)

    def _by_splitting(
        self, problem: Problem, network: DualNetwork, policy: Policy, start: Bounds, budget: Budget
    ) -> Bounds:
        groups = similar_examples(network, problem.objectives, self.boxes is not None, budget)
        parts = []
        for examples in groups:
            part, beta = problem[examples], {k: b[examples] for k, b in start.beta.items()}
            with torch.no_grad():
                run = Run(network[examples], budget, self.boxes)
            dual = replace(run.network, boxes=run.boxes)
            for_lower = Parameters({}, beta).with_alpha(dual, policy[examples])
            for_upper = None if start.upper is None else Parameters(for_lower.alpha)
            convergence = None
            if self.objectives is not None:
                each = self.objectives.times(1 / (1 + (for_upper is not None)))
                with torch.no_grad():
                    for_lower, convergence = run.objectives(part, 1, for_lower, each)
                    if for_upper is not None:
                        for_upper = run.objectives(part, -1, for_upper, each.undecided())[0]
            found = evaluate(part, dual, for_lower, for_upper, budget)
            parts.append(replace(found, convergence=convergence))
        result = join(parts, order=torch.cat(groups).argsort())
        return result if self.objectives is None else _no_worse(result, start)


def _no_worse(result: Bounds, start: Bounds) -> Bounds:
    """Tighter boxes can mislead a policy, and few steps may not have made up for it."""
    upper = (
        None if result.upper is None or start.upper is None else result.upper.minimum(start.upper)
    )
    return replace(result, lower=result.lower.maximum(start.lower), upper=upper)
