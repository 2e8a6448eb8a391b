"""Hands a graph to `exact`, by probing forward functions. No transpose crosses.

The planes of a function other than a ReLU or a product do, as claims for `exact` to audit.
"""

import math
from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge_nonlinear import nonlinear_layers
from crosscheck.report import Array
from exact.errors import check_size
from exact.network import Layer as ExactLayer
from exact.regions import Region as ExactRegion
from fastdual.budget import slices
from fastdual.graph import Shape, one_hot
from fastdual.layers import Affine
from fastdual.problem import Overrides
from fastdual.regions import Region

# f(t·e) − f(0) over t is a column of W to the last bit: a power of two this large drowns the bias.
PROBE_SCALE = 2.0**400
PROBE_ELEMENTS = 1 << 22


def to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def count_variables(graph: fastdual.Graph) -> int:
    """The size of the graph's LP. Raises `exact.TooLarge` before anything is built."""
    variables = sum(node.size for node in graph.nodes.values())
    products = (node for node in graph.nodes.values() if node.op == "matmul")
    variables += sum(node.size * node.input_shapes[0][-1] for node in products)
    check_size(variables, nonzeros=variables)
    return variables


@torch.no_grad()
def to_network(graph: fastdual.Graph, overrides: Overrides | None = None) -> exact.Network:
    """One layer for each node, under the same name, and one for each matrix product's terms."""
    variables = count_variables(graph)
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    bound = graph.bind(like)
    duals = graph.bind(like, overrides) if overrides else bound
    layers: dict[str, ExactLayer] = {}
    nonzeros = 0
    for name, node in graph.nodes.items():
        layer = bound.get(name)
        if layer is None:
            layers[name] = exact.Input(node.size)
        elif isinstance(layer, Affine) and isinstance(duals[name], Affine):
            layers[name] = affine = _probe(layer, like, variables, nonzeros)
            nonzeros += sum(matrix.nnz for matrix in affine.terms.values())
        else:
            layers |= nonlinear_layers(layer, duals[name])
    return exact.Network(layers, graph.output)


def _probe(layer: Affine, like: Tensor, variables: int, nonzeros: int) -> exact.Affine:
    node = layer.node

    def forward(count: int, position: int = -1, value: Tensor = like) -> Tensor:
        """The layer's output with `value` at one input and zeros at the others."""
        inputs = [
            value.reshape(count, *shape) if i == position else like.new_zeros(count, *shape)
            for i, shape in enumerate(node.input_shapes)
        ]
        return layer.forward(*inputs).reshape(count, -1)

    bias = forward(1)
    terms: dict[str, sp.csr_array] = {}
    for position, (source, shape) in enumerate(zip(node.inputs, node.input_shapes, strict=True)):
        size, blocks = math.prod(shape), []
        for part in slices(size, max(1, PROBE_ELEMENTS // max(size, node.size))):
            units = one_hot(torch.arange(part.start, part.stop, device="cpu"), size, like)
            columns = (forward(len(units), position, units * PROBE_SCALE) - bias) / PROBE_SCALE
            blocks.append(sp.csr_array(columns.numpy()))
            nonzeros += blocks[-1].nnz
            check_size(variables, nonzeros)
        matrix = sp.vstack(blocks).T
        terms[source] = terms[source] + matrix if source in terms else matrix
    return exact.Affine(terms, bias[0].numpy())


def to_region(region: Region, example: int) -> ExactRegion:
    """One example's region, from the user's own numbers."""
    if isinstance(region, fastdual.Box):
        return exact.Box(*(to_numpy(end[example]).ravel() for end in region))
    x, eps, low, high = (
        to_numpy(tensor.expand_as(region.x)[example]).ravel()
        for tensor in (region.x, region.radius(), *region.limits())
    )
    if region.p == math.inf:
        return exact.Box(np.maximum(x - eps, low), np.minimum(x + eps, high))
    return exact.Ball(x, eps[0], region.p, None if region.clip is None else (low, high))


def to_boxes(boxes: Mapping[str, fastdual.Interval], example: int) -> dict[str, exact.Box]:
    return {
        name: exact.Box(*(to_numpy(end[example]).ravel() for end in box))
        for name, box in boxes.items()
    }


def from_boxes(
    graph: fastdual.Graph, examples: list[dict[str, exact.Box]], like: Tensor
) -> dict[str, fastdual.Interval]:
    shapes = {name: node.shape for name, node in graph.nodes.items()}
    lower = from_vectors(shapes, [{k: b.lower for k, b in e.items()} for e in examples], like)
    upper = from_vectors(shapes, [{k: b.upper for k, b in e.items()} for e in examples], like)
    return {name: fastdual.Interval(lower[name], upper[name]) for name in lower}


def from_vectors(
    shapes: Mapping[str, Shape], rows: list[dict[str, Array]], like: Tensor
) -> dict[str, Tensor]:
    """Arrays by layer name, one set for each row, as (rows, *shape) tensors."""
    return {
        name: like.new_tensor(np.stack([row[name] for row in rows])).reshape(-1, *shapes[name])
        for name in rows[0]
    }
