"""How far from 0 a bound must be for its sign to be believed."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from fastdual.box_plan import only_relus
from fastdual.layers import Affine, Layer

SINGLE, DOUBLE = torch.finfo(torch.float32), torch.finfo(torch.float64)
ROUNDINGS_PER_LAYER = 8  # besides those of its sums


class Slack(NamedTuple):
    """One value for each example, for bounds computed in each precision."""

    float32: Tensor
    float64: Tensor


def rounding_slack(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    c: Tensor,
    values: Mapping[str, Tensor] | None = None,
) -> Slack:
    """Estimates from the largest numbers that each sum can hold, found through |W| and |b|.

    So they see terms that cancel, as in (x + 2²⁴) − 2²⁴. For float32 every addition is taken to
    round the wrong way, and the slack is infinite if anything could leave its range, or if
    there is any nonlinearity but the ReLU, since that may magnify an error without limit.
    `values` are the graph's activations at the centre, if the caller has them.
    """
    sizes = {graph.inputs[0]: ball.x.abs() + ball.radius()}
    layers = graph.bind(ball.x)
    curved = not only_relus(layers)
    values = values or (graph.activations(ball.x) if curved else {})
    for name, layer in layers.items():
        inputs = [sizes[source] for source in layer.node.inputs]
        if not isinstance(layer, Affine):
            sizes[name] = inputs[0]
            if curved:
                widest = torch.cat([z.flatten(1) for z in inputs], 1).amax(1)
                sizes[name] = values[name].abs() + _per_example(widest, layer)
            continue
        # What underflows is lost whole, which is as if a number of this size had been rounded.
        floor = (1 + torch.cat([z.flatten(1) for z in inputs], 1).sum(1)) * SINGLE.tiny / SINGLE.eps
        size = layer.magnitude(*inputs) + layer.bias(ball.x).abs()
        sizes[name] = size + _per_example(floor, layer)
    scale = (c.abs() @ sizes[graph.output].flatten(1)[..., None]).amax((1, 2))
    largest = torch.stack([size.flatten(1).amax(1) for size in sizes.values()]).amax(0)
    additions = sum(node.size + ROUNDINGS_PER_LAYER for node in graph.nodes.values())
    single = (additions * SINGLE.eps / 2 * scale).where(largest < SINGLE.max, torch.inf)
    if curved:
        single = torch.full_like(single, torch.inf)
    return Slack(single, len(sizes) * DOUBLE.eps * scale)


def _per_example(values: Tensor, layer: Layer) -> Tensor:
    return values.reshape(-1, *[1] * len(layer.node.shape))
