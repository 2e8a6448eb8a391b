"""The part of a graph that a target's rows pass, as the stages and edges that the kernel knows.

A stage is a map (channels, height, width) with `CentredLines`: it adds |v̂|·gap to H, and hands back
slope·v̂ + skew·|v̂|. An input is a stage whose gap is its radius, and a scale is one with no gap. A
function of short vectors, such as a max-pool, is two stages: one with its gaps, and then a deep one
with the slopes of each vector's entries.

An edge carries a dual to a later stage: as it is, moved to other places, or through a filter. A
dense layer is a filter that covers the map. A plan holds no weight, so a graph keeps it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.graph.tensors import Shape
from fastdual.layers.forms import Axis, Dense, Diagonal, Filter, Moves, Zero

NARROW = 4  # an input with so few channels is not worth gathering for
MOST_NEURONS = 2**31  # in one stage, whose places the kernel keeps in 32 bits


class Kind(IntEnum):
    COPY = 0
    MOVE = 1
    FILTER = 2
    TRANSPOSED_FILTER = 3


@dataclass(frozen=True)
class Stage:
    node: str | None  # whose lines it has; the target's own stage has none
    shape: Shape
    depth: int = 0  # the length of the vectors, if it has their entries' slopes
    scatters: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * max(1, self.depth)


@dataclass(frozen=True)
class Edge:
    start: int
    end: int
    kind: Kind = Kind.COPY
    node: str | None = None  # whose weights it has
    axes: tuple[Axis, ...] = (Axis(), Axis())
    groups: int = 1
    places: Tensor | None = None  # of a move, as in `Moves`. None keeps the flat order.


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]  # the target, then from the last layer to the first
    edges: list[Edge]


class _Key(NamedTuple):
    """Names a stage."""

    node: str | None
    depth: int = 0


class _Link(NamedTuple):
    start: _Key
    end: _Key
    through: str | None = None  # the node with a matrix
    input: int = 0  # which of its inputs


TARGET = _Key(None)


def plan_rows(network: CentredNetwork, target: str) -> Plan | None:
    """None if the rows meet a layer that the kernel does not know."""
    passed = network.graph.ancestors(target)
    if not all(_is_known(network, name) for name in passed):
        return None
    links = [_Link(TARGET, _Key(target))]
    if not _has_lines(network, target):
        links = _links_from(network, TARGET, target)
    keys = [TARGET]
    for name in passed:
        if any(link.end.node == name for link in links):
            keys.append(_Key(name))
            if name in network.planes:
                keys.append(_Key(name, network.graph.nodes[name].input_shapes[0][-1]))
                links.append(_Link(keys[-2], keys[-1]))
            links += _links_from(network, keys[-1], name)
    if (shapes := _map_shapes(network, target, keys, links)) is None:
        return None
    stages = [Stage(key.node, shapes[key.node], key.depth) for key in keys]
    if max(stage.size for stage in stages) >= MOST_NEURONS:
        return None
    number = {key: i for i, key in enumerate(keys)}
    edges = [_edge(network, link, number, stages) for link in links]
    for i, stage in enumerate(stages):
        if stage.node in network.supports and stage.shape[0] <= NARROW:
            kinds = {(edge.kind, edge.groups) for edge in edges if edge.end == i}
            stages[i] = replace(stage, scatters=kinds == {(Kind.FILTER, 1)})
    return Plan(stages, edges)


def _is_known(network: CentredNetwork, name: str) -> bool:
    if name in network.supports:
        return network.supports[name].box_radius is not None
    if isinstance(form := network.forms[name], Filter):
        return len(form.axes) <= 2
    return network.is_local(name) or isinstance(form, Dense | Diagonal | Moves | Zero)


def _has_lines(network: CentredNetwork, name: str) -> bool:
    return network.forms[name] is None or network.scale(name) is not None


def _links_from(network: CentredNetwork, start: _Key, name: str) -> list[_Link]:
    """Where a node's dual goes. A node that several read is a stage, which gathers their duals."""
    graph, forms, links = network.graph, network.forms, []

    def is_stage(source: str) -> bool:
        fits = not start.depth and graph.nodes[source].shape == graph.nodes[name].shape
        misfit = isinstance(forms[source], Dense | Filter) and not fits
        return misfit or len(graph.consumers[source]) > 1 or _has_lines(network, source)

    pending = [name]  # not recursion, since a sum of a thousand terms is as deep
    while pending:
        node = graph.nodes[pending.pop()]
        form = forms[node.name]
        for number, source in enumerate(() if isinstance(form, Zero) else node.inputs):
            if isinstance(form, Dense | Moves):  # they read a flat tensor
                while network.rescales(source) and network.scale(source) is None:
                    (source,) = graph.nodes[source].inputs
            if isinstance(form, Dense | Filter | Moves):
                links.append(_Link(start, _Key(source), node.name, number))
            elif is_stage(source):
                links.append(_Link(start, _Key(source)))
            else:
                pending.append(source)
    return links


def _map_shapes(
    network: CentredNetwork, target: str, keys: list[_Key], links: list[_Link]
) -> dict[str | None, Shape] | None:
    """Each stage's shape, or None if the matrices beside one need two different shapes."""
    nodes = network.graph.nodes
    needs: list[tuple[str | None, Shape]] = []
    flat = set()
    for start, end, through, _ in links:
        form = network.forms[through] if through else None
        if through and isinstance(form, Filter):
            needs.append((start.node, as_map(nodes[through].shape, len(form.axes))))
            needs.append((end.node, as_map(nodes[through].input_shapes[0], len(form.axes))))
        elif through and isinstance(form, Dense):
            needs.append((start.node, (nodes[through].size, 1, 1)))
            flat.add(end.node)
    shapes = dict(needs)
    if any(shapes[name] != shape for name, shape in needs):
        return None
    # A copy between two stages is fastest if they have one shape.
    copies = [{a.node, b.node} for a, b, through, _ in links if not (through or a.depth)]
    pending = list(shapes)
    while pending:
        name = pending.pop()
        for other in [own for pair in copies if name in pair for own in pair - shapes.keys()]:
            shapes[other] = shapes[name]
            pending.append(other)
    for name in {key.node for key in keys} - shapes.keys():
        node = nodes[name or target]
        shapes[name] = _natural((node.size,) if name in flat else node.shape)
    return shapes


def as_map(shape: Shape, rank: int) -> Shape:
    return (shape[-rank - 1], *[1] * (2 - rank), *shape[-rank:])


def _natural(shape: Shape) -> Shape:
    if len(shape) < 3:
        return (math.prod(shape[:1]), 1, math.prod(shape[1:]))
    return (*shape[:2], math.prod(shape[2:]))


def _edge(
    network: CentredNetwork, link: _Link, number: Mapping[_Key, int], stages: list[Stage]
) -> Edge:
    start, end = number[link.start], number[link.end]
    form, shape = network.forms[link.through] if link.through else None, stages[end].shape
    if isinstance(form, Dense):
        return Edge(start, end, Kind.FILTER, link.through, (Axis(shape[1]), Axis(shape[2])))
    if isinstance(form, Filter):
        kind = Kind.TRANSPOSED_FILTER if form.transposed else Kind.FILTER
        return Edge(start, end, kind, link.through, (Axis(), *form.axes)[-2:], form.groups)
    if link.through and isinstance(form, Moves):
        places = network.graph.planned(("places", link.through), form.places)[link.input]
        return Edge(start, end, Kind.MOVE, places=places.contiguous())
    is_copy = stages[start].shape == shape and not link.start.depth
    return Edge(start, end, Kind.COPY if is_copy else Kind.MOVE)
