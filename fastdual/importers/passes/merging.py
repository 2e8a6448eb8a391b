"""Merges chains of affine layers for one bound, where one matrix costs less than the chain.

A chain's last node keeps its name. The others have no box, so a result lacks nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod
from types import MappingProxyType

import torch

from fastdual.dual.budget import MATRIX_BYTES
from fastdual.dual.problem import Problem
from fastdual.graph.dag import Graph
from fastdual.graph.node import Layer, Node
from fastdual.graph.precision import direct_convolutions
from fastdual.importers.lower.builder import unbound
from fastdual.layers import Affine, Nonlinear, Reshape
from fastdual.layers.base import SumOfProducts, Weighted
from fastdual.layers.merged import Merged

ENTRY_COST = 16  # of passing one entry through memory, in multiply-adds
LEAST_SAVING = 1 << 16  # for each row; below it, multiplying out takes longer than the rows
GREATEST_SHARE = 2 / 3  # of the chain's cost
MOST_ENTRIES = 1 << 21
ROW_SHARE = 1 / 8  # about how many of the later neurons get a row


@dataclass(frozen=True)
class Chain:
    names: tuple[str, ...]
    least_batch: float  # from which more rows will pass it than multiplying it out takes


def with_merged_chains(problem: Problem, named: Collection[str]) -> Problem:
    """No layer that is `named` is merged away."""
    graph, layers, like = problem.graph, problem.layers, problem.like
    # One long sum rounds more than several short ones, which an outward float32 bound would show.
    if problem.outward and like.dtype != torch.float64:
        return problem
    chains = graph.planned((Chain, *map(type, layers.values())), lambda: _chains(graph, layers))
    chosen = tuple(
        chain.names
        for chain in chains
        if len(like) >= chain.least_batch and not any(name in named for name in chain.names[:-1])
    )
    if not chosen:
        return problem
    merged = graph.planned((Merged, chosen), lambda: _merged_graph(graph, chosen))
    own: dict[str, Layer] = {}
    for name, node in merged.nodes.items():
        if node is graph.nodes.get(name):
            own |= {name: layers[name]} if node.inputs else {}
        elif node.op == "reshape":
            own[name] = Reshape(node, {})
        else:
            links = (layers[link] for link in node.options["chain"])
            with direct_convolutions(problem.outward):
                own[name] = Merged(node, [j for j in links if isinstance(j, Affine)], like)
    return replace(problem, graph=replace(merged, lookup=graph.lookup), layers=own)


def _chains(graph: Graph, layers: Mapping[str, Layer]) -> list[Chain]:
    chains = []
    for run in _runs(graph, layers):
        weighted = [i for i, layer in enumerate(run) if isinstance(layer, Weighted)]
        parts = [run[first : last + 1] for first, last in combinations(weighted, 2)]
        if parts and _saving(best := max(parts, key=_saving)) >= LEAST_SAVING:
            last = best[-1].node
            rows = ROW_SHARE * _neurons_after(graph, layers, last.name)
            if rows and not _is_repeated(graph, layers, last.name):
                passes = min(prod(best[0].node.input_shapes[0]), last.size)
                chains.append(Chain(tuple(layer.node.name for layer in best), passes / rows))
    return chains


def _runs(graph: Graph, layers: Mapping[str, Layer]) -> Iterator[list[Layer]]:
    """The longest paths of built-in affine layers from which nothing else reads."""
    runs: dict[str, list[Layer]] = {}  # by their last node
    for name, layer in layers.items():
        if isinstance(layer, SumOfProducts) and layer.is_built_in and len(layer.node.inputs) == 1:
            (source,) = layer.node.inputs
            follows = graph.consumers[source] == [name] and source != graph.output
            runs[name] = [*(runs.pop(source, []) if follows else []), layer]
    return iter(runs.values())


def _saving(chain: Sequence[Layer]) -> float:
    """The multiply-adds that one row saves, or 0 if that is too small a share."""
    cost = sum(j.node.size * (ENTRY_COST + j.fan[0] * isinstance(j, Weighted)) for j in chain)
    inputs, outputs = prod(chain[0].node.input_shapes[0]), chain[-1].node.size
    own = outputs * (ENTRY_COST + inputs)
    # The kernel takes no rows through a matrix that is too large for the cache.
    weights = (j.weights["weight"].numel() for j in chain if isinstance(j, Weighted))
    fits = inputs * outputs <= min(MOST_ENTRIES, max(MATRIX_BYTES // 8, *weights))
    return cost - own if fits and own <= GREATEST_SHARE * cost else 0


def _neurons_after(graph: Graph, layers: Mapping[str, Layer], start: str) -> int:
    reached = {start}
    for name, node in graph.nodes.items():
        if not reached.isdisjoint(node.inputs):
            reached.add(name)
    return sum(graph.nodes[name].size for name in reached if isinstance(layers[name], Nonlinear))


def _is_repeated(graph: Graph, layers: Mapping[str, Layer], name: str) -> bool:
    """Whether its entries are copied. The box of the copies' source would change its name."""
    return any(
        isinstance(j, Affine)
        and (j.repeats_entries or (j.one_to_one and _is_repeated(graph, layers, j.node.name)))
        for j in map(layers.get, graph.consumers[name])
    )


def _merged_graph(graph: Graph, chains: Sequence[tuple[str, ...]]) -> Graph:
    """It is kept with the graph's plans, so it must not hold the module."""
    by_last = {chain[-1]: [graph.nodes[name] for name in chain] for chain in chains}
    inner = {name for chain in chains for name in chain[:-1]}
    nodes: list[Node] = []
    for name, node in graph.nodes.items():
        if name not in inner:
            nodes += _merged_nodes(by_last[name]) if name in by_last else [node]
    by_name = MappingProxyType({node.name: node for node in nodes})
    return Graph(by_name, graph.inputs, graph.output, unbound, unbound)


def _merged_nodes(chain: Sequence[Node]) -> list[Node]:
    """The matrix, between reshapes where the chain's ends are not flat."""
    first, last = chain[0], chain[-1]
    nodes, (source,), (shape,) = [], first.inputs, first.input_shapes
    if len(shape) > 1:
        nodes.append(Node(f"{last.name}/flat", "reshape", (prod(shape),), (source,), (shape,)))
        source, shape = nodes[0].name, nodes[0].shape
    name = last.name if len(last.shape) == 1 else f"{last.name}/merged"
    # With the chain's weights, so that one which is not finite is still reported.
    weights = {f"{key} of '{n.name}', a part": w for n in chain for key, w in n.weights.items()}
    options = {"chain": tuple(node.name for node in chain)}
    nodes.append(Node(name, "linear", (last.size,), (source,), (shape,), options, weights))
    if name != last.name:
        nodes.append(Node(last.name, "reshape", last.shape, (name,), ((last.size,),)))
    return nodes
