"""The part of a centred network that a target's rows pass, in the two forms that the kernel knows.

A stage is a map (channels, height, width) with `CentredLines`: it adds |v̂|·gap to H, and hands back
slope·v̂ + skew·|v̂|. An input is a stage whose gap is its radius, and a scale is one with no gap.
An edge carries a dual to a later stage, through a transposed convolution or as it is. A linear
layer is a convolution whose kernel covers the map.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.graph.tensors import Shape
from fastdual.layers import Layer
from fastdual.layers.base import Weighted
from fastdual.layers.convolution import Conv
from fastdual.layers.forms import Dense, Diagonal


class Axis(NamedTuple):
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Stage:
    shape: Shape
    slope: Tensor | None = None
    skew: Tensor | None = None
    gap: Tensor | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Edge:
    start: int
    end: int
    weight: Tensor | None = None  # (channels of start, channels of end, taps down, taps across)
    axes: tuple[Axis, Axis] = (Axis(), Axis())


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]  # the target, then from the last layer to the first
    edges: list[Edge]

    @property
    def tensors(self) -> list[Tensor]:
        parts = (part for stage in self.stages for part in (stage.slope, stage.skew, stage.gap))
        return [t for t in (*parts, *(edge.weight for edge in self.edges)) if t is not None]


class _Link(NamedTuple):
    """An edge between named stages. The target's own stage is None."""

    start: str | None
    end: str
    layer: Layer | None


def plan_rows(network: CentredNetwork, target: str) -> Plan | None:
    """None if the rows meet a layer that the kernel does not know."""
    passed = network.graph.ancestors(target)
    if not all(_is_known(network, name) for name in passed):
        return None
    links = [_Link(None, target, None)]
    if not _has_lines(network, target):
        links = _links_from(network, None, target)
    names = []
    for name in passed:
        if any(link.end == name for link in links):
            names.append(name)
            links += _links_from(network, name, name)
    if (shapes := _map_shapes(network, target, links)) is None:
        return None
    number = {name: i for i, name in enumerate([None, *names])}
    return Plan(
        [Stage(shapes[None]), *(_stage(network, name, shapes[name]) for name in names)],
        [_edge(number[start], number[end], layer, shapes[end]) for start, end, layer in links],
    )


def _is_known(network: CentredNetwork, name: str) -> bool:
    layer = network.layers.get(name)
    if layer is None:
        return network.supports[name].box_radius is not None
    if type(layer) is Conv:  # a user's subclass must go through its own transpose
        plain = layer.node.options["groups"] == 1 and layer.rank <= 2
        return plain and math.prod(layer.node.shape[: -layer.rank - 1]) == 1
    return name in network.lines or isinstance(network.forms[name], Dense | Diagonal)


def _has_lines(network: CentredNetwork, name: str) -> bool:
    return network.scale(name) is not None or name in network.lines or name in network.supports


def _links_from(network: CentredNetwork, start: str | None, name: str) -> list[_Link]:
    """Where a node's dual goes. A node that several read is a stage, which gathers their duals."""
    graph, links = network.graph, []
    pending = [name]  # not recursion, since a sum of a thousand terms is as deep
    while pending:
        node = graph.nodes[pending.pop()]
        layer = network.layers.get(node.name)
        for source in node.inputs:
            if isinstance(layer, Weighted):
                while network.rescales(source) and network.scale(source) is None:
                    (source,) = graph.nodes[source].inputs
                links.append(_Link(start, source, layer))
            elif len(graph.consumers[source]) > 1 or _has_lines(network, source):
                links.append(_Link(start, source, None))
            else:
                pending.append(source)
    return links


def _map_shapes(
    network: CentredNetwork, target: str, links: list[_Link]
) -> dict[str | None, Shape] | None:
    """Each stage's shape: what a convolution beside it needs, or flat. None if two needs differ."""
    demands: list[tuple[str | None, Shape]] = []
    for start, end, layer in links:
        if isinstance(layer, Conv):
            demands.append((start, _as_map(layer.node.shape, layer.rank)))
            demands.append((end, _as_map(layer.node.input_shapes[0], layer.rank)))
        elif layer is not None:
            demands.append((start, (layer.node.size, 1, 1)))
    copies = [{link.start, link.end} for link in links if link.layer is None]
    shapes: dict[str | None, Shape] = {}
    while demands:
        name, shape = demands.pop()
        if name not in shapes:
            demands += [(other, shape) for pair in copies if name in pair for other in pair]
        if shapes.setdefault(name, shape) != shape:
            return None
    sizes = {name: node.size for name, node in network.graph.nodes.items()}
    return {name: (sizes[name or target], 1, 1) for name in (None, *sizes)} | shapes


def _as_map(shape: Shape, rank: int) -> Shape:
    return (shape[-rank - 1], *[1] * (2 - rank), *shape[-rank:])


def _stage(network: CentredNetwork, name: str, shape: Shape) -> Stage:
    middle = network.middle[name]
    if name in network.supports:
        parts: tuple[Tensor | None, ...] = None, None, network.supports[name].box_radius
    elif lines := network.lines.get(name):
        parts = lines.slope, lines.skew, lines.gap
    elif (scale := network.scale(name)) is not None:
        parts = (scale,)
    else:
        parts = (torch.ones_like(middle),)
    return Stage(shape, *(None if part is None else part.expand_as(middle) for part in parts))


def _edge(start: int, end: int, layer: Layer | None, shape: Shape) -> Edge:
    if layer is None:
        return Edge(start, end)
    weight, options = layer.weights["weight"], layer.node.options
    if not isinstance(layer, Conv):
        return Edge(start, end, weight.unflatten(1, shape), (Axis(shape[1]), Axis(shape[2])))
    paddings = (before for before, _ in options["padding"])
    axes = [*map(Axis, weight.shape[2:], options["stride"], paddings, options["dilation"])]
    if layer.rank == 1:
        return Edge(start, end, weight.unsqueeze(2), (Axis(), axes[0]))
    return Edge(start, end, weight, (axes[0], axes[1]))
