"""Cuts a final softmax, log-softmax or sigmoid off a graph.

Each keeps the order of the outputs, so a margin has the same sign before it. There no relaxation
loosens the margin, and no saturation rounds it to 0.
"""

from dataclasses import dataclass, replace
from types import MappingProxyType

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, Evaluator
from fastdual.graph.dag import Graph
from fastdual.graph.node import LAYER_TYPES, Node, UsersOp

_LOG_SUM_EXPS = {"softplus", "log_sum_exp"}
_IN_LOG_SUM_EXP = {*_LOG_SUM_EXPS, "add", "scale_shift", "concat", "gather", "permute", "reshape"}


def logits_of(graph: Graph, pairs: Tensor | None = None) -> Graph:
    """The graph of the scores that are ordered as the outputs are. It may be `graph` itself.

    pairs: (pairs, 2), the flat positions of the outputs that will be compared. By default any two.

    The score of a lone sigmoid is positive where that is above 1/2.
    """
    if pairs is None:
        # A softmax that has each of these pairs in one row has all the outputs in it.
        others = torch.arange(1, graph.output_size, device="cpu")
        pairs = torch.stack([torch.zeros_like(others), others], 1)
    cutter, output = _Cutter(graph, dict(graph.nodes)), graph.nodes[graph.output]
    if output.size == 1 and graph.whole is None:
        scores = cutter.before_sigmoid(output) or output
    else:
        scores = cutter.scores(output, pairs.cpu())
    if scores is output:
        return graph
    output = cutter.before(scores, "reshape")
    cut = replace(graph, nodes=cutter.nodes, output=output.name, whole=graph.whole or graph)
    needed = {*cut.ancestors(output.name), *graph.inputs}
    kept = {name: node for name, node in cutter.nodes.items() if name in needed}
    return replace(cut, nodes=MappingProxyType(kept))


def class_scores(logits: Tensor) -> Tensor:
    """(batch, classes). A lone logit is the score of class 1, and that of class 0 is 0."""
    logits = logits.reshape(len(logits), -1)
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


@dataclass(frozen=True)
class _Cutter:
    graph: Graph
    nodes: dict[str, Node]  # the graph's, and after them those that are added

    def scores(self, node: Node, pairs: Tensor) -> Node:
        """The earliest node of the same shape that orders each pair as `node` does."""
        if not len(pairs):
            return node
        found = (
            self._before_softmax(node, pairs)
            or self._before_log_sum_exp(node)
            or self._before_division(node)
            or self.before_sigmoid(node)
        )
        if found is None:
            return self._part_by_part(node, pairs) if _only_copies(node) else node
        found = self.scores(found, pairs)
        if found.shape == node.shape:
            return found
        return self._added(Node(node.name, "reshape", node.shape), [found])

    def before_sigmoid(self, node: Node) -> Node | None:
        """The z for which `node` is σ(z). For [1 − σ(t), σ(t)] that is [−t, t]."""
        if node.op == "sigmoid":
            return self._sources(node)[0]
        if node.op == "scale_shift" and node.weights.keys() == {"scale", "shift"}:
            if not (node.weights["scale"].is_always(-1) and node.weights["shift"].is_always(1)):
                return None
            node = replace(node, weights={"scale": node.weights["scale"]})
        elif not _only_copies(node):
            return None
        sources = [*filter(None, map(self.before_sigmoid, self._sources(node)))]
        return self._added(node, sources) if len(sources) == len(node.inputs) else None

    def before(self, node: Node, *ops: str) -> Node:
        while node.op in ops:
            (node,) = self._sources(node)
        return node

    def _part_by_part(self, node: Node, pairs: Tensor) -> Node:
        """Follow the pairs through a node that copies entries, if each comes from one source."""
        sources = self._sources(node)
        sizes = [source.size for source in sources]
        numbers = torch.arange(sum(sizes), device="cpu").split(sizes)
        layer = LAYER_TYPES[node.op](
            node, {key: w.example.cpu() for key, w in node.weights.items()}
        )
        numbered = (own.reshape(1, *s.shape) for own, s in zip(numbers, sources, strict=True))
        read, parts = layer.forward(*numbered).flatten()[pairs], []
        for source, own in zip(sources, numbers, strict=True):
            inside = (own[0] <= read) & (read <= own[-1])
            if (inside[:, 0] != inside[:, 1]).any():
                return node
            parts.append(self.scores(source, read[inside[:, 0]] - own[0]))
        return node if parts == sources else self._added(node, parts)

    def _before_softmax(self, node: Node, pairs: Tensor) -> Node | None:
        """A softmax keeps the order within each of its rows, and not between them."""
        if node.op == "log" and not isinstance(node.op, UsersOp):
            node = self.before(self._sources(node)[0], "reshape")
        if not _is_softmax(node) or (pairs // node.shape[-1]).diff().any():
            return None
        keep = node.weights.get("keep")
        if keep and not self._now(keep).all():
            return None  # A masked class has the probability 0, whatever its score.
        (exponents,) = self._sources(node)
        return self._sources(exponents)[0]

    def _before_log_sum_exp(self, node: Node) -> Node | None:
        """A log-softmax is z minus one number, which is made of sums and softpluses of z."""
        if node.op == "scale_shift" and node.weights.keys() == {"shift"}:
            if self._now(node.weights["shift"]).any():
                return None  # A mask hides a class.
            node = self.before(self._sources(node)[0], "reshape")
        if node.op != "add" or len(node.inputs) != 2:
            return None
        scores, shift = (self.before(source, "reshape") for source in self._sources(node))
        while shift.size > 1 and _keeps_entries_equal(shift):
            (shift,) = self._sources(shift)
        if shift.size > 1 or shift.name not in self.graph.nodes:
            return None
        steps = self.graph.ancestors(shift.name, lambda name: name != scores.name)
        ops = {self.nodes[name].op for name in steps if name != scores.name}
        # Another shift may be undefined somewhere, and the model then has no class there.
        return scores if ops & _LOG_SUM_EXPS and ops <= _IN_LOG_SUM_EXP else None

    def _before_division(self, node: Node) -> Node | None:
        """The z of σ(z)/Σσ(z), which is how one-versus-rest classifiers end."""
        if node.op != "product":
            return None
        shares, factor = (self.before(source, "reshape") for source in self._sources(node))
        if factor.op != "reciprocal" or factor.size > 1:
            return None
        is_sum = self.before(self._sources(factor)[0], "reshape", "sum", "abs") is shares
        return self.before_sigmoid(shares) if is_sum else None

    def _now(self, constant: Constant) -> Tensor:
        return Evaluator(self.graph.lookup, torch.float64, torch.device("cpu"))(constant)

    def _sources(self, node: Node) -> list[Node]:
        return [self.nodes[name] for name in node.inputs]

    def _added(self, node: Node, sources: list[Node]) -> Node:
        """A copy of `node` that reads other sources."""
        name = f"{node.name}/logits"
        while name in self.nodes:
            name += "'"
        inputs, shapes = zip(*((source.name, source.shape) for source in sources), strict=True)
        self.nodes[name] = replace(node, name=name, inputs=inputs, input_shapes=shapes)
        return self.nodes[name]


def _is_softmax(node: Node) -> bool:
    return node.op in ("softmax", "shares") and not isinstance(node.op, UsersOp)


def _only_copies(node: Node) -> bool:
    if node.op == "gather":  # The index 0 inserts a zero.
        return node.weights["index"].is_fixed and bool(node.weights["index"].example.all())
    return node.op in ("reshape", "permute", "concat")


def _keeps_entries_equal(node: Node) -> bool:
    if node.op == "scale_shift":
        return all(weight.example.numel() == 1 for weight in node.weights.values())
    return _only_copies(node) and len(node.inputs) == 1
