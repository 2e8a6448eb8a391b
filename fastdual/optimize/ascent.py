"""Projected Adam on α, β and γ, through the dual network itself. It takes any layer.

This is α-CROWN (Xu et al., 2021), with the multipliers of β-CROWN (Wang et al., 2021) on whole
boxes. Every iterate is a sound bound. J is not concave in these parameters, so the ascent can end
below the LP, and it does not know by how much.

A backward pass has a minimiser: the input at its corner, and each neuron on the plane that the pass
chose. One forward pass finds it, and each layer's gradient follows from its own values there.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork
from fastdual.dual.parameters import Parameters
from fastdual.dual.rules import Choice, Slopes
from fastdual.layers import Entrywise
from fastdual.layers.free_lines import FreeLines
from fastdual.optimize import adam
from fastdual.optimize.solve import Method, Places, Progress, per_entry
from fastdual.optimize.tangents import Response, Tangents

# The rate of β and γ beside that of α, as a share of the mean dual at their layer.
MULTIPLIER_PACE = 1 / 6
SPLIT_PACE = 1.5  # and of a split's β, as a share of that mean plus the neuron's own dual

Key = tuple[str, str]  # a field of Parameters, and a layer
WEIGHTS = "weights", ""


class Terms(NamedTuple):
    """One objective for each example: the largest of its terms row·output + offset.

    Any weights on the simplex give a bound on that, so the ascent moves them too.
    """

    rows: Tensor  # (examples, terms, outputs)
    offsets: Tensor  # (examples, 1, terms)
    weights: Tensor  # (examples, 1, terms), to start from


class Ascent(Method[Key]):
    """γ is held as the difference to the one that its layer would pick, so that it follows α."""

    def __init__(
        self,
        network: DualNetwork,
        tables: Mapping[str, Tangents],
        objective: Tensor | Terms,
        start: Parameters,
        cutting: Collection[str],
        schedule: adam.Schedule,
        tolerance: float,
        split: Mapping[str, Tensor] | None = None,
    ) -> None:
        """A layer that `start` lacks starts as CROWN's. The `cutting` boxes get a β.

        `split` marks, as (examples, *shape), the neurons whose β has far to go.
        """
        self.split = split or {}
        self.terms = self.all_terms = objective if isinstance(objective, Terms) else None
        c = objective.weights @ objective.rows if isinstance(objective, Terms) else objective
        self.network, self.tables, self.c, self.start = network, tables, c, start
        self.schedule, self.tolerance, self.whole = schedule, tolerance, (network, tables, c)
        self.round = schedule.round
        self.adams: dict[Key, adam.Adam] = {}
        self.paces: dict[Key, Tensor] = {}
        self.first_slopes: dict[str, Tensor] = {}
        for name, node in network.graph.nodes.items():
            if name in cutting or name in start.beta:
                self._add(("beta", name), start.beta.get(name, c.new_zeros(())), node.shape)
        if self.terms is not None:
            self._add(WEIGHTS, self.terms.weights, self.terms.weights.shape[2:])
        first, self.gradients = self._evaluate()
        self.best = Progress.start(self._point, first)
        self.first, self.halvings = self.best.lower.clone(), torch.zeros_like(self.best.lower)
        # The neurons at which the minimiser has left its box, as (examples, size) by layer.
        self.cut = {name: b.flatten(2).ne(0).any(1) for name, b in _of("beta", self._point).items()}

    @property
    def _point(self) -> dict[Key, Tensor]:
        return {key: own.point for key, own in self.adams.items()}

    @property
    def weights(self) -> Tensor:
        """The best ones found, if the objective has terms."""
        return self.best.multipliers[WEIGHTS]

    def _add(self, key: Key, value: Tensor, shape: Sequence[int]) -> None:
        point = value.expand(*self.c.shape[:2], *shape).clone(memory_format=torch.contiguous_format)
        self.adams[key] = adam.Adam(point, self.schedule)

    def _add_layer(self, name: str, v: Tensor) -> None:
        """A layer's parameters are set up in the first pass, since they depend on its dual."""
        layer, choice = self.network.nonlinear[name], self.start.alpha.get(name)
        if name in self.tables:
            slopes = self._slopes(name, choice, v)
            self.first_slopes[name] = slopes.expand(*v.shape[:2], *slopes.shape[2:])
            self._add(("alpha", name), self.tables[name].position(slopes, v), layer.node.shape)
            return
        if not isinstance(choice, Tensor):
            choice = self.network.family(name).choose("crown")
        self._add(("alpha", name), choice, layer.alpha_shape(v))
        if layer.sums_to_one:
            picked = self.network.default_gamma(name, v)
            self._add(
                ("gamma", name), self.start.gamma.get(name, picked) - picked, picked.shape[2:]
            )

    def _slopes(self, name: str, choice: Choice | None, v: Tensor) -> Tensor:
        if choice is None:
            return self.tables[name].crown[:, None]
        if not isinstance(choice, Tensor):
            return choice.slopes(v)
        layer, (box,) = self.network.nonlinear[name], self.network.boxes_before(name)
        assert isinstance(layer, Entrywise)
        return FreeLines(layer, box.per_row()).slopes_of(self.network.family(name), choice)

    def _evaluate(self) -> tuple[Tensor, dict[Key, Tensor]]:
        """J and its gradient."""
        network, responses = self.network, {}

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
            if ("alpha", name) not in self.adams:
                self._add_layer(name, v)
            own = [self.adams[key].point for key in self._keys(name)]
            if name in self.tables:
                handed, h, responses[name] = self.tables[name].step(own[0], v)
            else:
                handed, h, responses[name] = _differentiated_step(network, name, v, *own)
            return handed, h

        beta, terms = _of("beta", self._point), self.terms
        if terms is not None:
            self.c = self.adams[WEIGHTS].point @ terms.rows
        backward = network.run(self.c, Parameters({}, beta), keep=True, nonlinear_step=step)
        values: dict[str, Tensor] = {}
        gradients: dict[Key, Tensor] = {}
        for name, v in reversed(list(backward.v.items())):
            inputs = [values[source] for source in network.graph.nodes[name].inputs]
            if name in network.supports:
                values[name] = network.supports[name].maximiser(v)
            elif name in responses:
                values[name], own = responses.pop(name)(inputs)
                gradients |= zip(self._keys(name), own, strict=True)
            elif name in beta or terms is not None or name != network.graph.output:
                rows = network.layers[name].forward(*(z.flatten(0, 1) for z in inputs))
                values[name] = rows.view(*v.shape[:2], *rows.shape[1:])
        for name, multiplier in beta.items():
            # At 0, min(βl, βu) has a kink, which β leaves only if the minimiser has left the box.
            (lower, upper), z = network.boxes[name].per_row(), values[name]
            end = lower.where(multiplier > 0, upper.where(multiplier < 0, z.clamp(lower, upper)))
            gradients["beta", name] = end - z
        for kind, name in gradients.keys() - self.paces.keys():
            if kind != "alpha":
                size = backward.v[name].abs().flatten(2).mean(2).nan_to_num(0, 0, 0)
                pace = per_entry(MULTIPLIER_PACE * size, gradients[kind, name])
                if kind == "beta" and name in self.split:
                    dual = backward.v[name].abs().nan_to_num(0, 0, 0) + pace / MULTIPLIER_PACE
                    pace = (SPLIT_PACE * dual).where(self.split[name][:, None], pace)
                self.paces[kind, name] = pace
        if terms is None:
            return backward.objective, gradients
        weights = self.adams[WEIGHTS].point
        heights = values[network.graph.output].flatten(2) @ terms.rows.mT + terms.offsets
        gradients[WEIGHTS] = heights - (weights * heights).sum(2, keepdim=True)
        return backward.objective + (weights * terms.offsets).sum(2), gradients

    def _keys(self, name: str) -> list[Key]:
        return [key for key in (("alpha", name), ("gamma", name)) if key in self.adams]

    def advance(self, steps: int, places: Places) -> None:
        before, pace = self.best.lower[places], 0.5 ** self.halvings[places]
        lower, point = before, {key: own[places] for key, own in self.best.multipliers.items()}
        for _ in range(steps):
            for key, gradient in self.gradients.items():
                self._step(key, gradient.nan_to_num(0, 0, 0), pace)
            objective, self.gradients = self._evaluate()
            better = (objective > lower) & objective.isfinite()
            lower = objective.where(better, lower)
            for key, kept in point.items():
                torch.where(per_entry(better, kept), self.adams[key].point, kept, out=kept)
        self.best.offer(places, point, lower)
        for name, cut in self.cut.items():
            cut[places[0][:, 0]] |= self.adams["beta", name].square.flatten(2).ne(0).any(1)
        least = self.schedule.least_gain * (lower - self.first[places])
        least = least.maximum(self.tolerance * (1 + lower.abs()))
        self.halvings[places] += ~(lower - before > least)
        self.best.stalled = self.halvings >= self.schedule.halvings

    def _step(self, key: Key, gradient: Tensor, pace: Tensor) -> None:
        (kind, _), own = key, self.adams[key]
        side = own.point.where(own.point != 0, gradient).sign() if kind == "beta" else None
        pace = per_entry(pace, gradient)
        own.step(gradient, pace * self.paces[key] if key in self.paces else pace)
        if kind == "alpha":
            own.point.nan_to_num_(0.5).clamp_(0, 1)
        elif key == WEIGHTS:
            own.point.nan_to_num_(0.0).relu_().add_(1e-12).div_(own.point.sum(2, keepdim=True))
        elif side is not None:
            # β stops at the kink on its way from one sign to the other.
            own.point.mul_(own.point.sign() == side)

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        if len(examples) < len(self.c):
            self.network = self.network[examples]
            self.terms = self.terms and Terms(*(part[examples] for part in self.terms))
            self.tables = {name: table[examples] for name, table in self.tables.items()}
        self.c = self.c[examples[:, None], rows]
        self.paces, self.gradients = (
            {key: tensor[examples[:, None], rows] for key, tensor in tensors.items()}
            for tensors in (self.paces, self.gradients)
        )
        for own in self.adams.values():
            own.select(lambda tensor: tensor[examples[:, None], rows])

    def parameters(self, rows: slice = slice(None)) -> Parameters:
        """The best ones found, for a range of the rows."""
        network, tables, c = self.whole
        if self.all_terms is not None:
            c = self.weights @ self.all_terms.rows
        best = {key: tensor[:, rows] for key, tensor in self.best.multipliers.items()}
        alpha = {
            k: tables[k].choice(a) if k in tables else a for k, a in _of("alpha", best).items()
        }
        if not self.best.step:
            # The start's own lines may lie beyond the ends of a table.
            free = (name for name, own in alpha.items() if isinstance(own, Slopes))
            alpha |= {name: Slopes(self.first_slopes[name][:, rows]) for name in free}
        found, nudges = Parameters(alpha, _of("beta", best)), _of("gamma", best)
        if not nudges:
            return found
        gamma = {}

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
            if name in nudges:
                # An example that overflowed must not spoil a warm start for the others.
                gamma[name] = (nudges[name] + network.default_gamma(name, v)).nan_to_num(0, 0, 0)
            return network.relaxed_step(name, v, alpha[name], gamma.get(name))

        network.run(c[:, rows], found, nonlinear_step=step)
        return replace(found, gamma=gamma)


def _differentiated_step(
    network: DualNetwork, name: str, v: Tensor, *own: Tensor
) -> tuple[Sequence[Tensor], Tensor, Response]:
    """The step of any layer. Its output at the minimiser is the slope of handed·z + h in v̂."""

    def step(v: Tensor, alpha: Tensor, *nudge: Tensor) -> tuple[list[Tensor], Tensor]:
        gamma = nudge[0] + network.default_gamma(name, v) if nudge else None
        handed, h = network.relaxed_step(name, v, alpha, gamma)
        return list(handed), h

    # Unlike a backward call, this also works under no_grad and inference_mode.
    (handed, h), pull_back = torch.func.vjp(step, v, *own)[:2]

    def respond(inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        y, *gradients = pull_back((list(inputs), torch.ones_like(h)))
        return y, [-gradient for gradient in gradients]

    return handed, h, respond


def _of(kind: str, point: Mapping[Key, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for (own, name), tensor in point.items() if own == kind}
