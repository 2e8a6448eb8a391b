"""Keeps a fixed matrix that is mostly 0 by its nonzero entries, so that no call sees the others.

A module's weight can change, so its layer looks for the zeros on each call.
"""

from dataclasses import replace
from types import MappingProxyType

from fastdual.graph.constants import literal
from fastdual.graph.dag import Graph
from fastdual.graph.node import Node
from fastdual.layers.sparse import nonzero_entries, sparse_node


def with_sparse_weights(graph: Graph) -> Graph:
    nodes = {name: _sparse(node) or node for name, node in graph.nodes.items()}
    return replace(graph, nodes=MappingProxyType(nodes))


def _sparse(node: Node) -> Node | None:
    if node.op != "linear" or not node.weights["weight"].is_fixed:
        return None
    if (entries := nonzero_entries(node.weights["weight"].example)) is None:
        return None
    weights = {**node.weights, **{key: literal(part) for key, part in entries.items()}}
    return replace(sparse_node(node), weights=MappingProxyType(weights))
