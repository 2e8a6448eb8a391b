"""Projected Adam on α, β and γ, through the dual network itself. It takes any layer.

This is α-CROWN (Xu et al., 2021), with the multipliers of β-CROWN (Wang et al., 2021) on whole
boxes. Every iterate is a sound bound. J is not concave in these parameters, so the ascent can end
below the LP, and it does not know by how much.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork, DualPass
from fastdual.dual.objective import Parameters
from fastdual.optimize import adam
from fastdual.optimize.solve import Method, Places, Progress, per_entry

# The rate of β and γ beside that of α, as a share of the mean dual at their layer.
MULTIPLIER_PACE = 1 / 6

Key = tuple[str, str]  # a field of Parameters, and a layer


class Ascent(Method[Key]):
    """γ is held as the difference to the one that its layer would pick, so that it follows α."""

    def __init__(
        self,
        network: DualNetwork,
        c: Tensor,
        start: Parameters,
        cutting: Collection[str],
        schedule: adam.Schedule,
        tolerance: float,
    ) -> None:
        """The `cutting` boxes get a β."""
        self.network, self.c, self.schedule, self.tolerance = network, c, schedule, tolerance
        first = network.run(c, start.alpha, start.beta, start.gamma, keep=True)
        self.adams: dict[Key, adam.Adam] = {}
        self.paces: dict[Key, Tensor] = {}
        for name, layer in network.nonlinear.items():
            self._add(("alpha", name), start.alpha[name], layer.alpha_shape(c))
        for name in first.v:
            if name in cutting or name in start.beta:
                beta = start.beta.get(name, c.new_zeros(()))
                self._add(("beta", name), beta, network.graph.nodes[name].shape, first.v[name])
        for name, gamma in first.gamma.items():
            own = gamma - network.default_gamma(name, first.v[name])
            self._add(("gamma", name), own, gamma.shape[2:], first.v[name])
        self.best = Progress.start(self._point, first.objective)
        self.first, self.halvings = self.best.lower.clone(), torch.zeros_like(self.best.lower)
        self.whole = network, c
        # The neurons at which the minimiser has left its box, as (examples, size) by layer.
        self.cut = {
            name: beta.flatten(2).ne(0).any(1) for name, beta in _by_kind(self._point).beta.items()
        }

    def _add(
        self, key: Key, value: Tensor, shape: tuple[int, ...], v: Tensor | None = None
    ) -> None:
        point = value.expand(*self.c.shape[:2], *shape).clone(memory_format=torch.contiguous_format)
        self.adams[key] = adam.Adam(point, self.schedule)
        if v is not None:
            self.paces[key] = MULTIPLIER_PACE * v.abs().flatten(2).mean(2).nan_to_num(0, 0, 0)

    @property
    def _point(self) -> dict[Key, Tensor]:
        return {key: own.point for key, own in self.adams.items()}

    def parameters(self) -> Parameters:
        """The best ones found."""
        best = _by_kind(self.best.multipliers)
        if not best.gamma:
            return best
        # An example that overflowed has no γ, and must not spoil a warm start for the others.
        used = _run(*self.whole, self.best.multipliers).gamma
        return replace(best, gamma={name: g.nan_to_num(0, 0, 0) for name, g in used.items()})

    def advance(self, steps: int, places: Places) -> None:
        def total(point: dict[Key, Tensor]) -> tuple[Tensor, Tensor]:
            objective = _run(self.network, self.c, point).objective
            return objective.sum(), objective

        before, pace = self.best.lower[places], 0.5 ** self.halvings[places]
        for _ in range(steps):
            # Unlike a backward call, this also works under no_grad and inference_mode.
            gradients, objective = torch.func.grad(total, has_aux=True)(self._point)
            self.best.offer(places, self._point, objective)
            for key, gradient in gradients.items():
                self._step(key, gradient.nan_to_num(0, 0, 0), pace)
        self.best.offer(places, self._point, _run(self.network, self.c, self._point).objective)
        for name, cut in self.cut.items():
            cut[places[0][:, 0]] |= self.adams["beta", name].square.flatten(2).ne(0).any(1)
        after = self.best.lower[places]
        least = self.schedule.least_gain * (after - self.first[places])
        least = least.maximum(self.tolerance * (1 + after.abs()))
        self.halvings[places] += ~(after - before > least)
        self.best.stalled = self.halvings >= self.schedule.halvings

    def _step(self, key: Key, gradient: Tensor, pace: Tensor) -> None:
        (kind, name), own = key, self.adams[key]
        pace = per_entry(pace * self.paces.get(key, 1.0), gradient)
        if kind != "beta":
            own.step(gradient, pace)
            if kind == "alpha":
                own.point.clamp_(0, 1)
            return
        # At 0, min(βl, βu) has a kink: β leaves it only if the minimiser has left the box, and
        # stops there on its way from one sign to the other.
        width = 2 * self.network.boxes[name].radius.unsqueeze(1)
        at_kink = own.point == 0
        gradient = gradient - gradient.relu().minimum(width) * at_kink
        side = torch.where(at_kink, gradient, own.point).sign()
        own.step(gradient, pace)
        own.point.mul_(own.point.sign() == side)

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        if len(examples) < len(self.c):
            self.network = self.network[examples]
        self.c = self.c[examples[:, None], rows]
        self.paces = {key: pace[examples[:, None], rows] for key, pace in self.paces.items()}
        for own in self.adams.values():
            own.keep(examples, rows)


def _run(network: DualNetwork, c: Tensor, point: Mapping[Key, Tensor]) -> DualPass:
    held = _by_kind(point)
    return network.run(c, held.alpha, held.beta, held.gamma, nudge=True)


def _by_kind(point: Mapping[Key, Tensor]) -> Parameters:
    def of(kind: str) -> dict[str, Tensor]:
        return {name: tensor for (own, name), tensor in point.items() if own == kind}

    return Parameters(of("alpha"), of("beta"), of("gamma"))
