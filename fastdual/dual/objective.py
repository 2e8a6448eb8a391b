"""J for a problem's objectives, in chunks that keep to the memory budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget, slices
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds, join
from fastdual.graph.interval import Interval, mark_empty


@dataclass(frozen=True)
class Parameters:
    """α by nonlinear layer, β by boxed layer, γ by softmax: (examples, 1 or objectives, ...)."""

    alpha: Mapping[str, Tensor]
    beta: Mapping[str, Tensor] = field(default_factory=dict)
    gamma: Mapping[str, Tensor] = field(default_factory=dict)

    def with_alpha(self, network: DualNetwork, policy: Policy) -> Parameters:
        """These multipliers, and the policy's α."""
        for name in self.beta.keys() - network.boxes.keys():
            raise ValueError(
                f"beta names '{name}', which has no box; use {', '.join(network.boxes)}"
            )
        alpha = {
            name: policy.choose(layer, network.families[name], network.boxes_before(name)[0])
            for name, layer in network.nonlinear.items()
        }
        return replace(self, alpha=alpha)

    def pick(self, examples: slice | Tensor, rows: slice = slice(None)) -> Parameters:
        alpha, beta, gamma = (
            {k: t[examples, rows] if t.shape[1] > 1 else t[examples] for k, t in tensors.items()}
            for tensors in (self.alpha, self.beta, self.gamma)
        )
        return Parameters(alpha, beta, gamma)

    def require_rows(self, objectives: int) -> None:
        for name, tensor in (*self.alpha.items(), *self.beta.items(), *self.gamma.items()):
            if tensor.shape[1] not in (1, objectives):
                raise ValueError(
                    f"α or β of '{name}' has {tensor.shape[1]} objectives; C has {objectives}"
                )


def evaluate(
    problem: Problem,
    network: DualNetwork,
    for_lower: Parameters,
    for_upper: Parameters | None,
    budget: Budget,
    known: Interval | None = None,
) -> Bounds:
    """J for C, and −J for −C if there are parameters for it. Neither is worse than `known`."""
    capacity = budget.rows(max(node.size for node in problem.graph.nodes.values()))
    overflowed = network.overflowed

    def side(sign: int, parameters: Parameters) -> tuple[Tensor, Tensor, Tensor | None]:
        parameters.require_rows(problem.objectives)
        blocks = []
        for examples in slices(len(problem.like), max(1, capacity // problem.objectives)):
            part, rows_of, passes = network[examples], problem[examples].rows, []
            for rows in slices(problem.objectives, capacity):
                own = parameters.pick(examples, rows)
                passes.append(part.run(sign * rows_of(rows), own.alpha, own.beta, own.gamma))
            blocks.append(join([replace(one, h={}, gamma={}) for one in passes], axis=1))
        whole = join(blocks)
        value = whole.objective
        # An overflow can have either sign, so +∞ proves no more than NaN.
        value = value.masked_fill(~value.isfinite() | overflowed, -math.inf)
        return sign * value, whole.scale, whole.rounding

    lower, scale, rounding = side(1, for_lower)
    if lower.isinf().any():
        problem.require_finite_weights()
    if rounding is not None:
        rounding = rounding.masked_fill(lower.isinf(), math.inf)
    upper = torch.full_like(lower, math.inf) if for_upper is None else side(-1, for_upper)[0]
    if known is not None:
        lower, upper = known.intersect(Interval(lower, upper))
    empty = network.empty
    if for_upper is not None or known is not None:
        empty = mark_empty(empty, problem.graph.output, Interval(lower, upper), scale)
    if empty is not None:
        lower = lower.masked_fill(empty[:, None], math.inf)
        upper = upper.masked_fill(empty[:, None], -math.inf)
    return Bounds(
        lower,
        None if for_upper is None else upper,
        network.boxes,
        for_lower.alpha,
        for_lower.beta,
        gamma=for_lower.gamma,
        rounding=rounding,
        empty=empty,
    )
