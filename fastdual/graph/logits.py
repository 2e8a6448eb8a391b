"""Cuts a final softmax, log-softmax or sigmoid off a graph.

Each keeps the order of the outputs, so a margin has the same sign before it. There no relaxation
loosens the margin, and no saturation rounds it to 0.
"""

from dataclasses import replace
from types import MappingProxyType

import torch

from fastdual.graph.constants import Evaluator
from fastdual.graph.dag import Graph
from fastdual.graph.node import Node


def logits_of(graph: Graph) -> Graph:
    """The graph of the scores that are ordered as the outputs are. It may be `graph` itself.

    The score of a lone sigmoid is positive where that is above 1/2.
    """
    nodes, output = dict(graph.nodes), graph.nodes[graph.output]
    scores = (
        _before_softmax(graph, output)
        or _before_log_sum_exp(graph, output)
        or _before_sigmoid(nodes, output)
    )
    if scores is None and (shares := _before_division(graph, output)):
        scores = _before_sigmoid(nodes, shares)
    if scores is None:
        return graph
    cut = replace(graph, nodes=nodes, output=scores.name, whole=graph.whole or graph)
    needed = {*cut.ancestors(scores.name), *graph.inputs}
    kept = {name: node for name, node in nodes.items() if name in needed}
    cut = replace(cut, nodes=MappingProxyType(kept))
    # The threshold of a lone output holds for its last sigmoid only.
    return logits_of(cut) if output.size > 1 else cut


def _before_softmax(graph: Graph, node: Node) -> Node | None:
    """Only a softmax over all the outputs. One over each row of them reorders different rows."""
    node = _before(graph, node, "reshape")
    if node.op == "log":
        node = _before(graph, _sources(graph, node)[0], "reshape")
    if node.op != "softmax" or not node.shape[-1] == node.size > 1:
        return None
    keep = node.weights.get("keep")
    if keep and not Evaluator(graph.lookup, torch.float64, torch.device("cpu"))(keep).all():
        return None  # A masked class has the probability 0, whatever its score.
    (differences,) = _sources(graph, node)
    return _sources(graph, differences)[0]


def _before_log_sum_exp(graph: Graph, node: Node) -> Node | None:
    """A log-softmax is z minus one number, which is made of sums and softpluses of z."""
    node = _before(graph, node, "reshape")
    if node.op != "add" or len(node.inputs) != 2 or node.size == 1:
        return None
    scores, shift = (_before(graph, source, "reshape") for source in _sources(graph, node))
    while shift.size > 1 and _keeps_entries_equal(shift):
        (shift,) = _sources(graph, shift)
    steps = graph.ancestors(shift.name, lambda name: name != scores.name)
    ops = {graph.nodes[name].op for name in steps if name != scores.name}
    # Another shift may be undefined somewhere, and the model then has no class there.
    is_defined = ops <= {"softplus", "add", "scale_shift", "concat", "gather", "permute", "reshape"}
    return scores if shift.size == 1 and "softplus" in ops and is_defined else None


def _keeps_entries_equal(node: Node) -> bool:
    if node.op == "scale_shift":
        return all(weight.example.numel() == 1 for weight in node.weights.values())
    return _only_copies(node) and len(node.inputs) == 1


def _only_copies(node: Node) -> bool:
    if node.op == "gather":  # The index 0 inserts a zero.
        return node.weights["index"].is_fixed and bool(node.weights["index"].example.all())
    return node.op in ("reshape", "permute", "concat")


def _before_sigmoid(nodes: dict[str, Node], node: Node) -> Node | None:
    """The z for which `node` is σ(z). It is added to `nodes` if it is new, as for [1 − σ, σ]."""
    if node.op == "sigmoid":
        return nodes[node.inputs[0]]
    weights = dict(node.weights)
    if node.op == "scale_shift" and weights.keys() == {"scale", "shift"}:
        passes = weights["scale"].is_always(-1) and weights.pop("shift").is_always(1)
    else:
        passes = _only_copies(node)
    if not passes:
        return None
    sources = [_before_sigmoid(nodes, nodes[name]) for name in node.inputs]
    inputs = tuple(source.name for source in sources if source)
    if len(inputs) < len(sources):
        return None
    name = f"{node.name}/logits"
    while name in nodes:
        name += "'"
    nodes[name] = replace(node, name=name, inputs=inputs, weights=weights)
    return nodes[name]


def _before_division(graph: Graph, node: Node) -> Node | None:
    """The p of p/Σp or p/Σ|p|, which is how one-versus-rest classifiers end."""
    node = _before(graph, node, "reshape")
    if node.op != "product" or node.size == 1:
        return None
    shares, factor = (_before(graph, source, "reshape") for source in _sources(graph, node))
    if factor.op != "reciprocal" or factor.size > 1:
        return None
    total = _before(graph, _sources(graph, factor)[0], "reshape")
    return shares if _before(graph, total, "reshape", "sum", "abs") is shares else None


def _before(graph: Graph, node: Node, *ops: str) -> Node:
    while node.op in ops:
        (node,) = _sources(graph, node)
    return node


def _sources(graph: Graph, node: Node) -> list[Node]:
    return [graph.nodes[name] for name in node.inputs]
