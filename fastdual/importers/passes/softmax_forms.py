"""Gives each softmax the form that fits the memory: by its differences, or else the long one.

An importer's graph has the forms for the default budget. A call may change them, in either
direction. The softmax's own node keeps its name and its shape.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType

from torch import Tensor

from fastdual.dual.budget import DEFAULT_MEMORY
from fastdual.graph.dag import Graph
from fastdual.graph.node import Node, UsersOp
from fastdual.layers.softmax import LONGEST_SOFTMAX, Softmax

# About 20 tensors of the differences' size are alive at once. They count as float64 in any dtype,
# so that a float32 bound and a float64 one have the same layers.
BYTES_PER_DIFFERENCE = 20 * 8
# Past this many entries in all, the scores' rows would take minutes, and intervals bound them.
MOST_ROW_ENTRIES = 1 << 34

Form = tuple[Node, ...]  # the nodes from the scores to the softmax's own, which is the last


def long_softmaxes(graph: Graph) -> tuple[str, ...]:
    return graph.planned(
        "long softmaxes", lambda: tuple(n.name for n in graph.nodes.values() if _is(n, "shares"))
    )


def with_softmax_forms(
    graph: Graph,
    memory: int | None = DEFAULT_MEMORY,
    by_layer: Iterable[object] = (),
    overridden: Collection[str] | None = None,
) -> Graph:
    """The largest softmaxes take the long form, until the others fit. A `memory` of None keeps all.

    A call's other arguments come first, so that an earlier result can always be passed again:
    the layers that those `by_layer` name, and the ops that are `overridden`.
    """
    forms = graph.planned("softmax forms", lambda: _both_forms(graph))
    if not forms:
        return graph
    tables = [table for table in by_layer if isinstance(table, Mapping)]
    named = {name for table in tables for name in table}
    long, present = set(), set(long_softmaxes(graph))
    room = None if memory is None else memory // BYTES_PER_DIFFERENCE
    for name, (tight, other) in sorted(forms.items(), key=lambda item: item[1][0][0].size):
        differences = tight[0]
        if any(node.op in (overridden or ()) for node in tight):
            continue
        if any(node.name in named for node in other[:-1]):
            long.add(name)
        elif differences.name in named or any(_is_alpha(t.get(name), tight[1]) for t in tables):
            continue
        elif name in present if room is None else differences.size > room:
            long.add(name)
        elif room is not None:
            room -= differences.size
    return with_long_softmaxes(graph, long)


def with_long_softmaxes(graph: Graph, names: Collection[str]) -> Graph:
    """These softmaxes in the long form, and the others by their differences."""
    if (long := frozenset(names)) == frozenset(long_softmaxes(graph)):
        return graph
    return replace(graph, nodes=graph.planned(("nodes", long), lambda: _nodes_with(graph, long)))


def _is_alpha(given: object, softmax: Node) -> bool:
    """Whether it has a weight for each plane of the form by differences."""
    shape = (sum(Softmax.PLANES), *softmax.shape)
    return isinstance(given, Tensor) and given.shape[-len(shape) :] == shape


def _nodes_with(graph: Graph, long: Collection[str]) -> Mapping[str, Node]:
    forms = _both_forms(graph)
    inner = {node.name for both in forms.values() for form in both for node in form[:-1]}
    nodes: list[Node] = []
    for name, node in graph.nodes.items():
        if name in forms:
            nodes += forms[name][name in long]
        elif name not in inner:
            nodes.append(node)
    return MappingProxyType({node.name: node for node in nodes})


def _both_forms(graph: Graph) -> dict[str, tuple[Form, Form]]:
    """For each softmax that has a choice. A short one has none, since its differences get rows."""
    forms: dict[str, tuple[Form, Form]] = {}
    for name, node in graph.nodes.items():
        if _is(node, "shares") and "replaces" in node.options:
            inner, scores = node.options["replaces"]
        elif _is(node, "softmax") and node.shape[-1] > LONGEST_SOFTMAX:
            (inner,) = node.inputs
            (scores,) = graph.nodes[inner].inputs
        else:
            continue
        plain = replace(node, options=MappingProxyType({}))
        shape = (*node.shape, node.shape[-1])
        differences = _after(plain, inner, "differences", shape, graph.nodes[scores])
        tight = differences, _after(plain, name, "softmax", node.shape, differences)
        forms[name] = tight, _long_form(graph, plain, inner, graph.nodes[scores])
    return forms


def _long_form(graph: Graph, softmax: Node, differences: str, scores: Node) -> Form:
    name, shape = softmax.name, softmax.shape
    # The log-sum-exp of a lone vector would have no axis, and every node needs one.
    rows = scores
    if len(shape) == 1:
        rows = _after(softmax, f"{name}/scores", "reshape", (1, *shape), scores)
        rows = replace(rows, weights=MappingProxyType({}))
    total = _after(softmax, f"{name}/log_sum_exp", "log_sum_exp", rows.shape[:-1], rows)
    if scores.size * _row_width(graph, scores) > MOST_ROW_ENTRIES:
        total = replace(total, options=MappingProxyType({"reads_screen": True}))
    logs = _after(softmax, f"{name}/log_shares", "log_shares", (*shape, 1), rows, total)
    logs = replace(logs, options=MappingProxyType({"lone": rows is not scores}))
    options = MappingProxyType({"replaces": (differences, scores.name)})
    shares = replace(_after(softmax, name, "shares", shape, logs), options=options)
    return (total, logs, shares) if rows is scores else (rows, total, logs, shares)


def _row_width(graph: Graph, scores: Node) -> int:
    """About how many entries one score's row passes. It reaches few queries of the last softmax."""
    earlier = [graph.nodes[name] for name in graph.ancestors(scores.name)]
    softmaxes = [node.size for node in earlier if _is(node, "softmax") or _is(node, "shares")]
    return sum(node.size for node in earlier if node.size < scores.size) + 4 * sum(softmaxes[1:])


def _after(softmax: Node, name: str, op: str, shape: tuple[int, ...], *sources: Node) -> Node:
    inputs, shapes = zip(*((source.name, source.shape) for source in sources), strict=True)
    return replace(softmax, name=name, op=op, shape=shape, inputs=inputs, input_shapes=shapes)


def _is(node: Node, op: str) -> bool:
    return node.op == op and not isinstance(node.op, UsersOp)
