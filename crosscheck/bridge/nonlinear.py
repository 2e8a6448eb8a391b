"""Describes a nonlinear node to `exact`: what it computes, and what its dual layer claims.

What it computes comes from the graph's own layer. A layer that overrides it supplies claims only.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.common.report import Array
from exact.lp.recovery import Parameters
from exact.problem.network import Layer as ExactLayer
from exact.problem.nonlinear import Sides
from exact.problem.rounding import ROUNDOFF
from fastdual.graph import Node
from fastdual.layers import (
    Elementwise,
    Entrywise,
    Layer,
    Matmul,
    Max,
    Normalise,
    PiecewiseLinear,
    Planar,
    Product,
)

# A matrix product is two layers in `exact`: its terms, under this suffix, and their sums.
TERMS = " (terms)"
# A normalisation's limit is a rounded square root, of a sum whose 1/n is rounded too.
LIMIT_ROOM = 1 + 16 * ROUNDOFF


def nonlinear_layers(reference: Layer, dual: Layer) -> dict[str, ExactLayer]:
    node = reference.node
    if node.op == "relu" and isinstance(dual, Elementwise):
        return {node.name: exact.Relu(node.inputs[0])}
    if isinstance(reference, Product) and isinstance(dual, Product):
        return _product(node, dual)
    if isinstance(dual, Planar | Elementwise) and len(node.inputs) == 1:
        return {node.name: _function(reference, dual)}
    raise fastdual.UnsupportedError(
        f"the LP has no rows for {node.op} ({node.source}): {type(dual).__name__} lists no planes"
    )


def _product(node: Node, dual: Product) -> dict[str, ExactLayer]:
    """Says only which entries are multiplied. `exact` writes the planes (McCormick, 1976)."""
    shapes = (*node.input_shapes, node.shape)
    x, y, output = (np.arange(math.prod(shape)).reshape(shape) for shape in shapes)
    if isinstance(dual, Matmul):
        x, y, output = x[..., None], y[..., None, :, :], output[..., None, :]
    x, y, output = (entries.ravel() for entries in np.broadcast_arrays(x, y, output))
    limit = node.options["limit"] * LIMIT_ROOM if isinstance(dual, Normalise) else None
    terms = exact.Product(node.inputs[0], node.inputs[1], x, y, limit)
    if not isinstance(dual, Matmul):
        return {node.name: terms}
    sums = sp.csr_array((np.ones(x.size), (output, np.arange(x.size))))
    total = exact.Affine({node.name + TERMS: sums}, np.zeros(node.size))
    return {node.name + TERMS: terms, node.name: total}


def _function(reference: Layer, dual: Planar | Elementwise) -> exact.Function:
    """The layer's methods, as functions of flat arrays."""
    node = reference.node
    (shape,) = node.input_shapes
    roundings = 2 * (dual.roundings + max(dual.fan))

    def tensor(flat: Array) -> Tensor:
        return torch.tensor(flat, device="cpu").reshape(-1, *shape)

    def spread(given: Any, shape: tuple[int, ...]) -> Array:
        full = torch.as_tensor(given, dtype=torch.float64, device="cpu").expand(1, *shape)
        return full.detach().reshape(node.size, -1).numpy()

    @torch.no_grad()
    def forward(z: Array) -> Array:
        return reference.forward(tensor(z)).numpy()

    @torch.no_grad()
    def planes(lower: Array, upper: Array) -> Sides:
        below, above = (
            [(spread(a, shape), spread(b, node.shape).ravel()) for a, b in side]
            for side in dual.listed(fastdual.Interval(tensor(lower), tensor(upper)))
        )
        return below, above

    @torch.no_grad()
    def interval(lower: Array, upper: Array) -> tuple[Array, Array]:
        box = fastdual.Interval(tensor(lower), tensor(upper))
        least, most = dual.image(box)
        # `exact` takes −0 for a negative end that has underflowed.
        least = least.where((least != 0) | dual.is_nonnegative(box), -0.0)
        return spread(least, node.shape).ravel(), spread(most, node.shape).ravel()

    @torch.no_grad()
    def absolute_error(lower: Array, upper: Array) -> Array:
        box = fastdual.Interval(tensor(lower), tensor(upper))
        hidden = spread(dual.hidden_size(dual.image(box), box), node.shape).ravel()
        return 2 * roundings * ROUNDOFF * hidden

    @torch.no_grad()
    def offsets(slopes: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        assert isinstance(dual, Entrywise)
        ends = dual.offsets_of(tensor(slopes), tensor(lower), tensor(upper))
        least, most = (end.expand(len(slopes), *shape).reshape(slopes.shape) for end in ends)
        return least.numpy(), most.numpy()

    kinks = None
    if isinstance(reference, PiecewiseLinear):
        kinks = np.sort([spread(kink, shape).ravel() for kink in reference.kinks()], 0)
    return exact.Function(
        node.inputs[0],
        node.size,
        forward,
        planes,
        width=math.prod(shape) // node.size,
        interval=interval,
        simplex=node.shape[-1] if dual.sums_to_one else None,
        kinks=kinks,
        is_max=type(reference) is Max,
        roundings=roundings,
        absolute_error=absolute_error,
        offsets=offsets if isinstance(dual, Entrywise) else None,
    )


def node_of(layer: str) -> str:
    """The graph's name for one of `exact`'s layers."""
    return layer.removesuffix(TERMS)


def to_alpha(network: exact.Network, alpha: Mapping[str, Array]) -> dict[str, Array]:
    """The dual's flat α of one objective, as `exact` takes it."""
    converted = {}
    for node, own in alpha.items():
        name = node + TERMS if node + TERMS in network.layers else node
        has_one_alpha = name in network.planars and own.size == network.sizes[name]
        # An Elementwise layer lists its lines at α = 0 and at α = 1, on each side.
        converted[name] = np.stack([1 - own, own] * 2) if has_one_alpha else own
    return converted


def from_alpha(layers: Mapping[str, Layer], recovered: Parameters) -> dict[str, Array]:
    """The reverse. An Elementwise layer has one α for both sides, so the side in use sets it."""
    converted = {}
    for name, own in recovered.alpha.items():
        node = node_of(name)
        if name in recovered.uses_upper and isinstance(layers[node], Elementwise):
            _, lower_alpha, _, upper_alpha = own
            converted[node] = np.where(recovered.uses_upper[name], upper_alpha, lower_alpha)
        else:
            converted[node] = own
    return converted


def with_terms(network: exact.Network, duals: Mapping[str, Array]) -> dict[str, Array]:
    """Add the dual of each matrix product's terms: that of their sum."""
    terms = {
        source: duals[name] @ matrix
        for name, layer in network.affines.items()
        for source, matrix in layer.terms.items()
        if source.endswith(TERMS) and name in duals
    }
    return {**duals, **terms}
