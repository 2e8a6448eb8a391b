"""Graphs made of other graphs: networks side by side, and nodes after a network's output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastdual
from crosscheck.vnnlib import Query
from fastdual.graph import INPUT, Node, Shape, literal

SMALL = 64  # So few entries are picked by a matrix, since the CPU kernel takes no gather.


class Nodes(dict[str, Node]):
    """Nodes by name, to which more are added. Each method returns the new node's name."""

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        shape: Shape,
        name: str = "",
        weights: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> str:
        name = name or f"{op} {len(self)}"
        while name in self:
            name += "'"
        shapes = tuple(self[source].shape for source in inputs)
        constants = {key: literal(weight) for key, weight in (weights or {}).items()}
        self[name] = Node(name, op, shape, tuple(inputs), shapes, options, constants)
        return name

    def flat(self, source: str, name: str = "") -> str:
        return self.add("reshape", [source], (self[source].size,), name)

    def linear(
        self, source: str, weight: Tensor, bias: Tensor | None = None, name: str = ""
    ) -> str:
        weights = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        return self.add("linear", [source], (*self[source].shape[:-1], len(weight)), name, weights)

    def entries(self, source: str, positions: Tensor, shape: Shape, name: str = "") -> str:
        if positions.equal(torch.arange(self[source].size, device=positions.device)):
            return self.add("reshape", [source], shape, name)
        if len(self[source].shape) == 1 and self[source].size <= SMALL:
            matrix = torch.eye(self[source].size, dtype=torch.float64, device="cpu")[positions]
            return self.add("reshape", [self.linear(source, matrix)], shape, name)
        return self.add("gather", [source], shape, name, {"index": positions + 1})


class Part(NamedTuple):
    """One of a query's networks."""

    graph: fastdual.Graph
    declared: Tensor  # its hidden nodes and outputs, as positions in the graph's output


def side_by_side(parts: Sequence[Part], query: Query) -> fastdual.Graph:
    """One graph from the query's x to its y, followed by its mixed inputs."""
    sources, mixed = torch.from_numpy(query.sources).long(), torch.from_numpy(query.mixed).long()
    size, (first, declared) = int(sources.max()) + 1, parts[0]
    is_plain = len(parts) == len(first.inputs) == 1 and size == len(sources) and not len(mixed)
    if is_plain and declared.tolist() == [*range(first.output_size)]:
        return first
    nodes = Nodes()
    x = nodes.add(INPUT, (), (size,), "inputs")
    lengths = [graph.nodes[name].size for graph, _ in parts for name in graph.inputs]
    waiting = iter(sources.split(lengths))
    feeds = [[next(waiting).view(shape) for shape in graph.input_shapes] for graph, _ in parts]
    results = []
    for network, (graph, declared), feed in zip(query.networks, parts, feeds, strict=True):
        prefix = f"{network.name or 'network'}: "
        for name, positions in zip(graph.inputs, feed, strict=True):
            nodes.entries(x, positions.flatten(), tuple(positions.shape), prefix + name)
        for name, node in graph.nodes.items():
            if node.op != INPUT:
                inputs = tuple(prefix + source for source in node.inputs)
                nodes[prefix + name] = replace(node, name=prefix + name, inputs=inputs)
        results.append(nodes.entries(prefix + graph.output, declared, (len(declared),)))
    if len(mixed):
        results.append(nodes.entries(x, mixed, (len(mixed),)))
    output = nodes.add("concat", results, (sum(nodes[one].size for one in results),), outer=1)

    def original(points: Tensor) -> Tensor:
        """Each file is run by itself."""
        answers = [
            graph.original(*(points[:, own] for own in feed)).reshape(len(points), -1)[:, declared]
            for (graph, declared), feed in zip(parts, feeds, strict=True)
        ]
        return torch.cat([answer.double() for answer in (*answers, points[:, mixed])], 1)

    precisions = frozenset(one for graph, _ in parts for one in (graph.dtype, *graph.precisions))
    # A witness in the coarsest type is exact in every network.
    dtype = max(precisions, key=lambda one: torch.finfo(one).eps)
    return fastdual.Graph(nodes, (x,), output, first.lookup, original, dtype, precisions)
