"""How far rounding may have moved a bound that somebody else computed. No proof rests on it.

The error of a neuron depends on the terms of its sum, which may cancel, and on what the layers
before it pass on. So it is measured, by running the graph with a small error in every node.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import points_in
from crosscheck.bridge.rounding_noise import Sizes
from fastdual.layers import Entrywise, Jumps
from fastdual.regions import Region

ROUNDINGS = 8
# Our own bounds are rounded outward, so they could not prove a tight claim to the last bit.
LEAST_SHARE = 1e-9
RUNS, NOISE = 4, 1e-9
BISECTIONS = 10


def precision_of(claim: object) -> torch.finfo:
    """That of a floating-point tensor or array. Anything else counts as float64."""
    dtype = getattr(claim, "dtype", None)
    if isinstance(dtype, np.dtype):
        dtype = getattr(torch, dtype.name, None)
    is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    return torch.finfo(dtype if is_float else torch.float64)  # type: ignore[arg-type]


def rounding_of(claim: Tensor, size: Tensor, eps: float) -> Tensor:
    """The error that a claim of this precision may have, on a neuron of this size."""
    return max(ROUNDINGS * eps, LEAST_SHARE) * (claim.abs().nan_to_num(0.0, 0.0) + size)


def largest_rounding(claim: Tensor, eps: float) -> Tensor:
    """The most that a claim may be off and still count as true: half of its digits.

    A size is the largest over the region, and may be far beyond that at the claim's own end.
    """
    return max(ROUNDINGS * eps, LEAST_SHARE) ** 0.5 * (claim.abs().nan_to_num(0.0, 0.0) + 1)


def neuron_sizes(graph: fastdual.Graph, regions: Sequence[Region]) -> dict[str, Tensor]:
    """For each node (batch, *shape), the size of the numbers to which its rounding is relative."""
    generator, sizes = torch.Generator().manual_seed(0), dict[str, Tensor]()
    for _ in range(RUNS):
        # Two points of each region: a corner, and one inside.
        points = [points_in(region, 2, generator).unflatten(0, (-1, 2)) for region in regions]
        for inputs in zip(*(x.unbind(1) for x in points), strict=True):
            inside = [pulled_into(*pair) for pair in zip(regions, inputs, strict=True)]
            for name, size in _sizes_at(graph, inside, generator).items():
                sizes[name] = size.maximum(sizes.get(name, size))
    return sizes


def pulled_into(region: Region, points: Tensor) -> Tensor:
    """One point for each example, moved towards the middle of its region until it is inside."""
    outer = points.clamp(*region.hull())
    if (fits := region.contains(outer)).all():
        return outer
    shape = (-1, *[1] * (points.dim() - 1))
    inner = outer.where(fits.view(shape), region.deepest().clamp(*region.hull()))
    for _ in range(BISECTIONS):
        middle = inner / 2 + outer / 2
        fits = region.contains(middle).view(shape)
        inner, outer = middle.where(fits, inner), outer.where(fits, middle)
    return inner


def _sizes_at(
    graph: fastdual.Graph, inputs: Sequence[Tensor], generator: torch.Generator
) -> dict[str, Tensor]:
    values, layers = graph.activations(*inputs), graph.bind(inputs[0])
    noisy: dict[str, Tensor] = {}
    terms, sizes = noisy.copy(), noisy.copy()
    for name, y in values.items():
        layer, sources = layers.get(name), graph.nodes[name].inputs
        terms[name] = least = Sizes.of(layer, values, y).terms
        if isinstance(layer, Entrywise) and not layer.has_free_tangents:
            # A neuron that is off at this point has its input's error wherever it is on.
            terms[name], least = least.maximum(terms[sources[0]]), least.maximum(sizes[sources[0]])
        moved = y
        # A jump is as high however small the noise, so dividing it by the noise measures nothing.
        if layer and not isinstance(layer, Jumps):
            moved = layer.forward(*(noisy[source] for source in sources))
        normal = torch.randn(y.shape, generator=generator, device="cpu").to(y)
        noisy[name] = moved + NOISE * terms[name] * normal
        sizes[name] = least.maximum((noisy[name] - y).abs() / NOISE).nan_to_num(0.0, 0.0)
    return sizes
