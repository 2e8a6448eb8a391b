"""The checker's reading of a network beside the dual's: which neuron of one is which of the other.

A mistake here can only make a certificate fail, since the checker trusts nothing of it.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

import fastdual
from exact.proof import Model
from exact.proof.domains import Domains
from exact.proof.layers import Indices, Relu, Sum, Term
from fastdual.graph import INPUT, Node, Shape, layer_type, literal
from fastdual.layers import Affine


class Matched(NamedTuple):
    """`neurons` has the checker's numbers for the graph's input, its ReLUs and their sources."""

    graph: fastdual.Graph
    neurons: Mapping[str, Indices]

    @property
    def sources(self) -> list[str]:
        return [node.inputs[0] for node in self.graph.nodes.values() if node.op == "relu"]


def matched(graph: fastdual.Graph, model: Model) -> Matched | None:
    """None unless the graph's nonlinear layers have the values of the checker's ReLUs."""
    x = np.random.default_rng(0).normal(size=(1, model.inputs))
    domains = Domains.of(model, x, x)
    domains.sweep(lambda relu: None)
    values, neurons = (
        (domains.lower + domains.upper)[:, 0] / 2,
        {graph.inputs[0]: np.arange(x.size)},
    )
    own = graph.activations(torch.from_numpy(x).view(1, *graph.input_shapes[0]))
    waiting = [np.sort(relu.neurons) for relu in model.relus]
    for name, node in graph.nodes.items():
        if node.op == INPUT or issubclass(layer_type(node.op), Affine):
            continue
        # The graph has one box for a source, where the checker has one for each of its readers.
        if node.op != "relu" or node.inputs[0] in neurons:
            return None
        z = own[node.inputs[0]].flatten().numpy()
        alike = (k for k, one in enumerate(waiting) if _is_close(z, values[one]))
        if (found := next(alike, None)) is None:
            return None
        neurons[name] = neurons[node.inputs[0]] = waiting.pop(found)
    return Matched(graph, neurons)


def _is_close(z: np.ndarray, values: np.ndarray) -> bool:
    return len(z) == len(values) and bool(abs(z - values).max() <= 1e-4 * abs(z).max() + 1e-12)


def graph_of(model: Model) -> Matched:
    """The checker's own layers as a graph. A max-pool is made of ReLUs there."""
    nodes: dict[str, Node] = {}

    def add(op: str, sources: list[str], shape: Shape, **weights: np.ndarray) -> str:
        name, shapes = f"{op} {len(nodes)}", tuple(nodes[source].shape for source in sources)
        constants = {key: literal(torch.tensor(array)) for key, array in weights.items()}
        nodes[name] = Node(name, op, shape, tuple(sources), shapes, {}, constants)
        return name

    def of_term(term: Term, size: int) -> str:
        name, shape = names[term.source], (size,) if term.matrix is None else term.index.shape
        if not np.array_equal(term.index.ravel(), np.arange(nodes[name].size)):
            name = add("gather", [name], shape, index=term.index.ravel() + 1)
        elif term.matrix is not None:
            name = add("reshape", [name], shape)
        if term.matrix is not None:
            name = add("linear", [name], (len(term.index), len(term.matrix)), weight=term.matrix)
            name = add("reshape", [name], (size,))
        return name if term.scale is None else add("scale_shift", [name], (size,), scale=term.scale)

    names = [add(INPUT, [], (model.inputs,))]
    neurons = {names[0]: np.arange(model.inputs)}
    for layer in model.layers[1:]:
        if isinstance(layer, Relu):
            source = add("reshape", [names[layer.source]], layer.neurons.shape)
            names.append(add("relu", [source], layer.neurons.shape))
            neurons[source] = neurons[names[-1]] = layer.neurons
        elif isinstance(layer, Sum):
            shape = layer.bias.shape
            parts = [of_term(term, len(layer.bias)) for term in layer.terms]
            parts = parts or [add("gather", names[:1], shape, index=np.zeros(shape, int))]
            total = parts[0]
            for part in parts[1:]:
                total = add("add", [total, part], shape)
            names.append(add("scale_shift", [total], shape, shift=layer.bias))
    whole = fastdual.Graph(
        nodes,
        (names[0],),
        names[-1],
        dict[str, torch.Tensor]().__getitem__,
        torch.clone,
        torch.float64,
    )
    live = {name: nodes[name] for name in reversed(whole.ancestors(whole.output))}
    graph = fastdual.Graph(live, whole.inputs, whole.output, whole.lookup, whole, torch.float64)
    return Matched(graph, neurons)
