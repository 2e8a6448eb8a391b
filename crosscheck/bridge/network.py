"""Hands a graph to `exact`. Each matrix is read off the layer's forward function.

The dual's transposes are never used, so that a bug in one cannot reach the LP too. The planes of a
function other than a ReLU or a product are handed over, but as claims for `exact` to audit.
"""

import math
from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.nonlinear import nonlinear_layers
from crosscheck.common.report import Array
from exact.problem.errors import check_size
from exact.problem.network import Layer as ExactLayer
from exact.problem.regions import Region as ExactRegion
from exact.problem.rounding import ROUNDOFF, sum_down, sum_up
from fastdual.dual import Overrides, slices
from fastdual.graph import Shape, one_hot
from fastdual.layers import (
    Add,
    Affine,
    BatchedMatmul,
    Concat,
    Conv,
    ConvTranspose,
    Differences,
    Gather,
    Linear,
    LogShares,
    Permute,
    Reshape,
    ScaleShift,
    Sparse,
    Sum,
)
from fastdual.regions import Region, Substitutions

# Without their bias, these layers answer a unit vector with a column of W, to the last bit.
UNWEIGHTED = (Add, Concat, Differences, Gather, LogShares, Permute, Reshape, Sum)
WEIGHTED = (BatchedMatmul, Conv, ConvTranspose, Linear, ScaleShift, Sparse)
BIASES = ("bias", "shift")
# A weight may be a folded constant, such as 1/n or a normalisation's γ/σ.
FOLDING_ERROR = 8 * ROUNDOFF
# Any other layer computes its entries, as an FFT does: to this share of the largest of them.
COMPUTING_ERROR = 64 * ROUNDOFF
# Its column is f(t·e) − f(0) over t, where a power of two this large drowns the bias.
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
    """The layer's matrices, from its outputs at unit vectors. The counts are the LP's so far."""
    node = layer.node

    def forward(count: int, position: int = -1, value: Tensor = like) -> Tensor:
        """The layer's output with `value` at one input and zeros at the others."""
        inputs = [
            value.reshape(count, *shape) if i == position else like.new_zeros(count, *shape)
            for i, shape in enumerate(node.input_shapes)
        ]
        return layer.forward(*inputs).reshape(count, -1)

    bias = at_zero = forward(1)
    is_exact, scale = type(layer) in UNWEIGHTED + WEIGHTED, PROBE_SCALE
    if is_exact:
        layer = type(layer)(node, {k: w for k, w in layer.weights.items() if k not in BIASES})
        at_zero, scale = torch.zeros_like(bias), 1.0
    terms: dict[str, sp.csr_array] = {}
    for position, (source, shape) in enumerate(zip(node.inputs, node.input_shapes, strict=True)):
        size, blocks = math.prod(shape), []
        for part in slices(size, max(1, PROBE_ELEMENTS // max(size, node.size))):
            units = one_hot(torch.arange(part.start, part.stop, device="cpu"), size, like)
            columns = (forward(len(units), position, units * scale) - at_zero) / scale
            blocks.append(sp.csr_array(columns.numpy()))
            nonzeros += blocks[-1].nnz
            check_size(variables, nonzeros)
        matrix = sp.vstack(blocks).T
        terms[source] = terms[source] + matrix if source in terms else matrix
    relative = 0.0 if type(layer) in UNWEIGHTED else FOLDING_ERROR
    absolute = 0.0
    if "shift_terms" in layer.weights:  # the shift's rounding is relative to terms that may cancel
        absolute = FOLDING_ERROR * float(layer.weights["shift_terms"].max())
    if not is_exact:
        entries = [matrix.data for matrix in terms.values()] + [bias[0].numpy() / scale]
        # A NaN is left for the network to report, with the layer's name.
        absolute += COMPUTING_ERROR * np.nanmax(np.abs(np.concatenate(entries)), initial=0)
    return exact.Affine(terms, bias[0].numpy(), relative_error=relative, absolute_error=absolute)


def to_region(region: Region, example: int) -> ExactRegion:
    """One example's region, from the user's own numbers. A box is rounded outward."""
    if isinstance(region, Substitutions):
        words, options = to_numpy(region.x[example]), to_numpy(region.options[example])
        return exact.Substitutions(words, options, int(region.budget[example]))
    if isinstance(region, fastdual.Constrained):
        A, b = to_numpy(region.A[example]), to_numpy(region.b[example])
        return exact.Constrained(_box_or_ball(region.region, example), A, b)
    return _box_or_ball(region, example)


def ball_of(region: Region) -> fastdual.Ball | None:
    """The ball that a region is, or is a part of."""
    base = region.region if isinstance(region, fastdual.Constrained) else region
    return base if isinstance(base, fastdual.Ball) else None


def _box_or_ball(region: Region, example: int) -> exact.Box | exact.Ball:
    if isinstance(region, fastdual.Box):
        return exact.Box(*(to_numpy(end[example]).ravel() for end in region))
    assert isinstance(region, fastdual.Ball)
    x, eps, low, high = (
        to_numpy(tensor.expand_as(region.x)[example]).ravel()
        for tensor in (region.x, region.radius(), *region.limits())
    )
    if region.p == math.inf:
        return exact.Box(np.maximum(sum_down(x, -eps), low), np.minimum(sum_up(x, eps), high))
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
