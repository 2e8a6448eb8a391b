"""Finds the layer that a claim is about: by its values, or else by our name for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from crosscheck.audits.claims import Claim
from crosscheck.audits.network import Network, in_order
from crosscheck.bridge.tolerance import neuron_sizes, rounding_of
from fastdual.layers import Layer, Nonlinear, Permute, Reshape

# Values agree within half of float32's tolerance. With more, a node that differs from ours by a
# small bias would pass for it, and its tight box would be refuted.
AGREEMENT = torch.finfo(torch.float32).eps / 2
MOST_AXES = 5  # to put in every order
TELL_APART = "give probe and at_probe, or our name for the layer and no at_centre"


class Match(NamedTuple):
    """`positions` has the claim's shape, and each entry's flat place in the node's batch."""

    node: str
    positions: Tensor


class Unmatched(Exception):
    """Its text says why, and what to give instead."""


@dataclass(frozen=True, eq=False)
class Matcher:
    """`points` has the whole batch's inputs at the centre, and then at any probe."""

    networks: Sequence[Network]
    points: Sequence[Sequence[Tensor]]
    tolerance: float

    @property
    def graph(self) -> fastdual.Graph:
        return self.networks[0].graph

    @cached_property
    def values(self) -> dict[str, Tensor]:
        """For each node, as (points, batch, *shape)."""
        return self._at_points(lambda graph, inputs: graph.activations(*inputs))

    @cached_property
    def _sizes(self) -> dict[str, Tensor]:
        return self._at_points(
            lambda graph, inputs: neuron_sizes(graph, [fastdual.Box(x, x) for x in inputs])
        )

    def _at_points(
        self, run: Callable[[fastdual.Graph, list[Tensor]], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        runs = [
            [run(own.graph, [x[own.examples] for x in inputs]) for own in self.networks]
            for inputs in self.points
        ]
        return {
            name: torch.stack([in_order(self.networks, [own[name] for own in one]) for one in runs])
            for name in self.graph.nodes
        }

    def match(self, claim: Claim, nonlinear: bool = False) -> Match:
        """With `nonlinear`, only such layers are candidates."""
        if "at_centre" not in claim.fields:
            if claim.name not in self.graph.nodes:
                raise Unmatched("no layer has this name; give at_centre, its value at the centre")
            return Match(claim.name, _positions(self.values[claim.name][0]))
        theirs = torch.stack([v for k, v in sorted(claim.fields.items()) if k.startswith("at_")])
        if len(theirs) > len(self.points):
            raise ValueError(f"at_probe of {claim.label} needs the argument probe; give that too")
        if not theirs.any():
            raise Unmatched(f"ambiguous: a value of 0 could be that of any node; {TELL_APART}")
        if self._may_be_constant(claim, theirs):
            raise Unmatched(f"ambiguous: its ends are equal, as a constant's are; {TELL_APART}")
        eps = max(AGREEMENT, claim.precision.eps / 2)
        nodes = [
            k for k in self._views if not nonlinear or isinstance(self.layers.get(k), Nonlinear)
        ]
        # The user's tolerance only serves where rounding explains nothing, since it makes ties.
        for slack in sorted({0.0, self.tolerance}):
            matches = [Match(k, one) for k in nodes for one in self._layouts(k, theirs, eps, slack)]
            if matches:
                break
        names = list(dict.fromkeys(match.node for match in matches))
        if len(names) > 1:
            raise Unmatched(
                f"ambiguous: {', '.join(map(repr, names))} take this value; {TELL_APART}"
            )
        if len(matches) > 1:
            raise Unmatched(f"ambiguous: {names[0]!r} fits in several orders of axes; {TELL_APART}")
        if not matches:
            raise Unmatched("no layer takes this value; ours may be fused, or the model another")
        return matches[0]

    def _layouts(self, name: str, theirs: Tensor, eps: float, slack: float) -> list[Tensor]:
        """The distinct ways to lay the node's entries out as their values. Two show a tie."""
        ours, flat = self.values[name][: len(theirs)].flatten(1), theirs.flatten(1)
        if ours.shape != flat.shape:
            return []
        allowed = rounding_of(ours, self._sizes[name][: len(theirs)].flatten(1), eps)
        allowed = allowed.clamp(min=slack)
        if not _agree(ours.sort().values, flat.sort().values, allowed.amax()):
            return []
        found: list[Tensor] = []
        for view in self._views[name]:
            for index in _arrangements(view, theirs.shape[1:]):
                order, is_new = index.flatten(), not any(map(index.equal, found))
                if len(found) < 2 and is_new and _agree(ours[:, order], flat, allowed[:, order]):
                    found.append(index)
        return found

    def _may_be_constant(self, claim: Claim, theirs: Tensor) -> bool:
        """A bias equals its layer where the input is 0, but the layer does not stay there."""
        lower, upper = claim.fields.get("lower"), claim.fields.get("upper")
        has_no_width = lower is not None and upper is not None and lower.equal(upper)
        return has_no_width and theirs[0].equal(theirs[-1])

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        return self.graph.bind(self.values[self.graph.output])

    @cached_property
    def _views(self) -> dict[str, list[Tensor]]:
        """For each node that computes something, its positions as each reshape of it has them."""
        views: dict[str, list[Tensor]] = {}
        found: dict[str, Match] = {}
        for name, node in self.graph.nodes.items():
            layer = self.layers.get(name)
            if isinstance(layer, Reshape | Permute):
                source, index = found[node.inputs[0]]
                found[name] = Match(source, layer.forward(index))
            else:
                found[name] = Match(name, _positions(self.values[name][0]))
            views.setdefault(found[name].node, []).append(found[name].positions)
        return views


def _agree(ours: Tensor, theirs: Tensor, allowed: Tensor) -> bool:
    return bool(((ours == theirs) | ((ours - theirs).abs() <= allowed)).all())


def _arrangements(view: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """The view in this shape, with its own axes or those of the shape in any order."""
    view, lengths = view.squeeze(), [length for length in shape if length != 1]
    for order in _orders(view.dim()):
        yield view.permute(order).reshape(tuple(shape))
    for order in _orders(len(lengths)):
        back = [order.index(axis) for axis in range(len(order))]
        yield view.reshape([lengths[axis] for axis in order]).permute(back).reshape(tuple(shape))


def _orders(axes: int) -> list[tuple[int, ...]]:
    return list(permutations(range(axes))) if axes <= MOST_AXES else [tuple(range(axes))]


def _positions(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)
