"""Projected Adam on α, β and γ, through the dual network itself. It takes any layer.

Every iterate is a sound bound, and each objective keeps its best. J is not concave in these
parameters, so this can end below the LP, and it does not know by how much.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork, DualPass
from fastdual.dual.budget import Budget, slices
from fastdual.dual.objective import Parameters
from fastdual.dual.problem import Problem
from fastdual.dual.results import join
from fastdual.optimize.effort import Allowance
from fastdual.optimize.settings import Optimizer

# The first step: for α as it stands, for β and γ as a share of the dual at their layer.
RATES = {"alpha": 0.3, "beta": 0.05, "gamma": 0.05}
MOMENTUM, MEMORY = 0.7, 0.98
# An objective's rate is halved when a round gains less than this share of all that it has gained.
ROUND, STALLED, HALVINGS = 8, 0.02, 6
COPIES_PER_ROW = 12

Key = tuple[str, str]  # a field of Parameters, and a layer


def ascend(
    problem: Problem,
    network: DualNetwork,
    sign: int,
    start: Parameters,
    allowance: Allowance,
    budget: Budget,
) -> Parameters:
    """Maximise J for each row of sign·C."""
    like, count = problem.like, problem.objectives
    sizes = [node.size for node in problem.graph.nodes.values()]
    sizes += [math.prod(layer.alpha_shape(like)) for layer in network.nonlinear.values()]
    capacity = max(1, int(budget.memory) // (COPIES_PER_ROW * sum(sizes) * like.element_size()))
    blocks = []
    for examples in slices(len(like), max(1, capacity // count)):
        part, parts = problem[examples], []
        for rows, deadline in allowance.deadlines(len(part.like), slices(count, capacity)):
            adam = _Adam(network[examples], sign * part.rows(rows), start.pick(examples, rows))
            parts.append(adam.run(allowance.settings, deadline))
        blocks.append(join(parts, axis=1))
    return join(blocks)


class _Adam:
    """γ is held as the difference to the one that the softmax would pick, so that it follows α."""

    def __init__(self, network: DualNetwork, c: Tensor, start: Parameters) -> None:
        self.network, self.c = network, c
        first = network.run(c, start.alpha, start.beta, start.gamma, keep=True)
        self.point: dict[Key, Tensor] = {}
        self.rate: dict[Key, Tensor | float] = {}
        for name, layer in network.nonlinear.items():
            self._add("alpha", name, start.alpha[name], layer.alpha_shape(c))
        for name in network.boxes.keys() & first.v.keys() | start.beta.keys():
            shape = network.graph.nodes[name].shape
            self._add("beta", name, start.beta.get(name, c.new_zeros(())), shape, first.v[name])
        for name, gamma in first.gamma.items():
            own = gamma - network.default_gamma(name, first.v[name])
            self._add("gamma", name, own, gamma.shape[2:], first.v[name])
        self.mean = {key: torch.zeros_like(x) for key, x in self.point.items()}
        self.square = {key: torch.zeros_like(x) for key, x in self.point.items()}

    def _add(
        self, kind: str, name: str, value: Tensor, shape: tuple[int, ...], v: Tensor | None = None
    ) -> None:
        self.point[kind, name] = value.expand(*self.c.shape[:2], *shape).clone()
        self.rate[kind, name] = RATES[kind]
        if v is not None:
            size = v.abs().flatten(2).mean(2).nan_to_num(0, 0, 0)
            self.rate[kind, name] = RATES[kind] * _per_entry(size, v)

    def _pass(self, point: Mapping[Key, Tensor], keep: bool = False) -> DualPass:
        held = _parameters(point)
        return self.network.run(self.c, held.alpha, held.beta, held.gamma, keep, nudge=True)

    def run(self, settings: Optimizer, deadline: float) -> Parameters:
        best, value = dict(self.point), _finite(self._pass(self.point).objective)
        first, earlier, halvings = value, value, torch.zeros_like(value)
        for step in range(1, settings.steps + 2):
            done = (halvings >= HALVINGS) | ((value > 0) & settings.decide)
            if done.all() or time.monotonic() >= deadline:
                break
            objective, gradients = self._gradients()
            better = _finite(objective) > value
            value = objective.where(better, value)
            best = {k: x.where(_per_entry(better, x), best[k]) for k, x in self.point.items()}
            self._step(step, gradients, 0.5**halvings)
            if step % ROUND == 0:
                little = (STALLED * (value - first)).maximum(settings.tolerance * (1 + value.abs()))
                halvings, earlier = halvings + ~(value - earlier > little), value
        # An example that overflowed has no γ, and must not spoil a warm start for the others.
        gamma = {k: g.nan_to_num(0, 0, 0) for k, g in self._pass(best, keep=True).gamma.items()}
        return replace(_parameters(best), gamma=gamma)

    def _gradients(self) -> tuple[Tensor, dict[Key, Tensor]]:
        def total(point: dict[Key, Tensor]) -> tuple[Tensor, Tensor]:
            objective = self._pass(point).objective
            return objective.sum(), objective

        # Unlike a backward call, this also works under no_grad and inference_mode.
        gradients, objective = torch.func.grad(total, has_aux=True)(self.point)
        return objective, gradients

    def _step(self, step: int, gradients: Mapping[Key, Tensor], pace: Tensor) -> None:
        pace = pace * math.sqrt(1 - MEMORY**step) / (1 - MOMENTUM**step)
        for key, x in self.point.items():
            (kind, name), gradient = key, gradients[key].nan_to_num(0, 0, 0)
            if kind == "beta":
                # At 0, min(βl, βu) has a kink: β moves only if the minimiser has left the box.
                width = 2 * self.network.boxes[name].radius.unsqueeze(1)
                gradient = gradient.where(x != 0, gradient - gradient.relu().minimum(width))
            mean = self.mean[key].lerp_(gradient, 1 - MOMENTUM)
            square = self.square[key].lerp_(gradient.square(), 1 - MEMORY)
            direction = (mean / square.sqrt()).nan_to_num_(0, 0, 0)
            moved = torch.addcmul(x, direction, self.rate[key] * _per_entry(pace, x))
            if kind == "alpha":
                moved = moved.clamp_(0, 1)
            elif kind == "beta":
                moved = moved.masked_fill_(
                    (moved * x < 0) | ((x == 0) & (moved * gradient <= 0)), 0
                )
            self.point[key] = moved


def _parameters(point: Mapping[Key, Tensor]) -> Parameters:
    return Parameters(
        **{kind: {k[1]: x for k, x in point.items() if k[0] == kind} for kind in RATES}
    )


def _per_entry(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(*rows.shape, *[1] * (like.dim() - 2))


def _finite(objective: Tensor) -> Tensor:
    return objective.nan_to_num(-math.inf, -math.inf, -math.inf)
