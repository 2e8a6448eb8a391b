"""Backward rows through attention, which touch only the queries that they reach.

From the scores QKᵀ to the product PV, each query has a *line* of its own: its scores, and its
shares. A neuron of one token reaches only that token's lines. So its row takes n numbers there,
where the whole dual takes n².
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.relaxations import CentredPlanes
from fastdual.dual.backward import walk
from fastdual.graph.dag import Graph
from fastdual.graph.tensors import in_blocks, is_differentiated, row_dot
from fastdual.layers import Vector
from fastdual.layers.matmul import MatmulPlanes
from fastdual.layers.nonlinear import HandedBack

FEWEST_QUERIES = 24  # with fewer, finding the lines costs more than it saves
LINE_OVERHEAD = 4  # how many lines of a whole dual cost as much as one that is picked


def matmul_planes(network: CentredNetwork, name: str) -> MatmulPlanes | None:
    centred = network.planes.get(name)
    if isinstance(centred, CentredPlanes) and isinstance(centred.planes, MatmulPlanes):
        return centred.planes
    return None


def unit_step(
    network: CentredNetwork, name: str, examples: Tensor, outputs: Tensor, signs: Tensor | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The duals of a matrix product's factors and its term, for sign·e at some of its outputs."""
    planes, gap = matmul_planes(network, name), _gap(network, name)
    assert planes is not None
    signs = gap.new_ones(outputs.shape) if signs is None else signs
    (x, y), (of_x, of_y) = (
        planes.layer.node.inputs,
        planes.hand_back_units(examples, outputs, signs),
    )
    duals = {x: of_x + of_y} if x == y else {x: of_x, y: of_y}
    return duals, {name: gap.flatten(1)[examples[:, None], outputs]}


def attentions_before(network: CentredNetwork, target: str) -> dict[str, Attention]:
    """By their last node. There are none under autograd, since a dual of 0 can have a gradient."""
    if not network.planes or is_differentiated(network.middle[target]):
        return {}
    passed = network.graph.ancestors(target)
    found = (Attention.ending_at(network, name, passed) for name in passed)
    return {own.last: own for own in found if own}


def joined(graph: Graph, attentions: Mapping[str, Attention]) -> Graph:
    """The graph in which each attention is one node."""
    nodes = {name: own.node for name, own in attentions.items()}
    return replace(graph, nodes={**graph.nodes, **nodes}) if nodes else graph


class Attention:
    """The nodes from one matrix product to the left factor of the next, as one backward step."""

    def __init__(self, network: CentredNetwork, names: Sequence[str]) -> None:
        """`names` go from the last product to the first."""
        nodes = network.graph.nodes
        self.network, self.names, self.last, self.first = network, names, names[0], names[-1]
        self.graph = replace(network.graph, nodes={name: nodes[name] for name in reversed(names)})
        self.lines = math.prod(nodes[self.last].shape[:-1])
        # To the walk around it, it is one node that reads V, Q and K.
        sources = nodes[self.last].inputs[1], *nodes[self.first].inputs
        self.node = replace(nodes[self.last], inputs=sources)

    @staticmethod
    def ending_at(network: CentredNetwork, last: str, passed: Collection[str]) -> Attention | None:
        """No other node among those that the rows have `passed` may read one of its own."""
        graph = network.graph
        if not matmul_planes(network, last) or graph.nodes[last].shape[-2] < FEWEST_QUERIES:
            return None
        (shares, values), lines = graph.nodes[last].inputs, math.prod(graph.nodes[last].shape[:-1])
        inner = graph.ancestors(shares, lambda name: _keeps_lines(network, name, lines))
        *between, first = inner
        is_closed = values not in inner and all(
            reader == last or reader in between or reader not in passed
            for name in inner
            for reader in graph.consumers[name]
        )
        if not (is_closed and all(_keeps_lines(network, name, lines) for name in between)):
            return None
        fits = matmul_planes(network, first) and math.prod(graph.nodes[first].shape[:-1]) == lines
        return Attention(network, [last, *inner]) if fits else None

    def step(self, examples: Tensor, v: Tensor) -> HandedBack:
        """The duals of V, Q and K, and the sum of the nodes' terms."""
        reached = v.flatten(2, -2).ne(0).any(-1)
        count = max(1, int(reached.sum(-1).max()))
        scores = self.graph.nodes[self.first]
        rows = torch.arange(v.shape[1], device=v.device)
        if count * LINE_OVERHEAD > self.lines:
            blocks = in_blocks(rows, len(v) * scores.size)
            parts = [self._whole(examples, v[:, block]) for block in blocks]
        else:
            lines = reached.byte().topk(count, sorted=False).indices
            products = scores.shape[-1] * max(v.shape[-1], scores.input_shapes[0][-1])
            blocks = in_blocks(rows, len(v) * count * max(products, self._widest_slope))
            parts = [self._on_lines(examples, lines[:, b], v[:, b]) for b in blocks]
        if len(parts) == 1:
            return parts[0]
        duals, terms = zip(*parts, strict=True)
        return [torch.cat(own, 1) for own in zip(*duals, strict=True)], torch.cat(terms, 1)

    @property
    def _widest_slope(self) -> int:
        """The most slopes that one line has in any node between the products."""
        layers = (self.network.layers[name] for name in self.names[1:-1])
        return max([1, *(math.prod(j.node.input_shapes[0]) // self.lines for j in layers)])

    def _whole(self, examples: Tensor, v: Tensor) -> HandedBack:
        def per_group(tensor: Tensor) -> Tensor:
            return (tensor if len(tensor) == 1 else tensor.index_select(0, examples)).unsqueeze(1)

        outer: list[Tensor] = []

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            handed, term = self.network.step(name, v, per_group)
            if name == self.last:
                outer.append(handed[1])
                return handed[:1], term
            if name == self.first:
                outer.extend(handed)
                return (), term
            return handed, term

        terms = walk(self.graph, {self.last: v}, step)
        return outer, torch.stack([*terms.values()]).sum(0)

    def _on_lines(self, examples: Tensor, lines: Tensor, v: Tensor) -> HandedBack:
        """Within this walk a dual is (groups, rows, lines, *the shape of one line)."""
        network, nodes = self.network, self.graph.nodes
        outer: list[Tensor] = []

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            shape = nodes[name].shape
            axes = _leading_axes(shape, self.lines)
            places = examples[:, None, None], *torch.unravel_index(lines, shape[:axes])
            v = v.reshape(*lines.shape, *shape[axes:])

            def per_line(tensor: Tensor) -> Tensor:
                return tensor[places]

            if network.rescales(name):
                scale = network.scale(name)
                return (v if scale is None else v * scale.expand(shape)[places[1:]],), None
            if not (planes := matmul_planes(network, name)):
                return network.step(name, v, per_line)
            of_x, of_y = planes.hand_back_lines(examples, lines, v.flatten(3))
            term = row_dot(v.abs(), per_line(_gap(network, name)))
            if name == self.last:
                outer.append(of_y)
                return (of_x,), term
            whole = of_x.new_zeros(*lines.shape[:2], self.lines, of_x.shape[-1])
            whole.scatter_(2, lines.unsqueeze(-1).expand_as(of_x), of_x)
            outer.extend((whole.view(*lines.shape[:2], *nodes[name].input_shapes[0]), of_y))
            return (), term

        picked = v.flatten(2, -2).take_along_dim(lines.unsqueeze(-1), 2)
        terms = walk(self.graph, {self.last: picked}, step)
        return outer, torch.stack([*terms.values()]).sum(0)


def _gap(network: CentredNetwork, name: str) -> Tensor:
    centred = network.planes[name]
    assert isinstance(centred, CentredPlanes)
    return centred.gap


def _keeps_lines(network: CentredNetwork, name: str, lines: int) -> bool:
    """Whether each line of the node depends only on the same line of its inputs."""
    node, layer = network.graph.nodes[name], network.layers.get(name)
    if isinstance(layer, Vector):
        fits = layer.is_built_in and (node.size > lines or not layer.sums_to_one)
    else:
        fits = network.rescales(name) or name in network.lines
    return fits and _leading_axes(node.shape, lines) > 0


def _leading_axes(shape: Sequence[int], lines: int) -> int:
    """How many of the first axes together count the lines, or 0 if none do."""
    counts = [*accumulate(shape, mul)]
    return counts.index(lines) + 1 if lines in counts else 0
