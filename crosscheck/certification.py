"""Certify a whole data set with one fixed policy: in float32, and in float64 where that matters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import fastdual
from fastdual.budget import slices
from fastdual.layers import Affine

EXAMPLES_AT_ONCE = 500
ELEMENTS_AT_ONCE = 1 << 23
# Rounding errors that each layer is allowed, each the size of one on its largest possible sum.
ROUNDINGS_PER_LAYER = 16


@dataclass(frozen=True)
class Certification:
    """One entry for each example."""

    misclassified: Tensor
    margin: Tensor  # a lower bound on the least margin; −∞ where misclassified

    @property
    def certified(self) -> Tensor:
        return self.margin > 0


@torch.no_grad()
def certify(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    labels: Tensor,
    method: str,
    advance: Callable[[int], None] = lambda count: None,
) -> Certification:
    """`ball` is in float64, and `method` is a policy's name or "interval"."""
    misclassified = torch.zeros_like(labels, dtype=torch.bool)
    margin = torch.full_like(labels, -torch.inf, dtype=torch.float64)
    size = sum(node.size for node in graph.nodes.values()) + graph.output_size**2
    advance(0)
    for chunk in slices(len(labels), max(1, min(EXAMPLES_AT_ONCE, ELEMENTS_AT_ONCE // size))):
        part, c = ball[chunk], fastdual.margins(labels[chunk], graph.output_size).double()
        outputs = graph(part.x).flatten(1)
        wrong = (outputs.argmax(1) != labels[chunk]) | outputs.isnan().any(1)
        clean = (c @ outputs[..., None]).amin((1, 2))
        slack = (c.abs() @ rounding_slack(graph, part)[..., None]).amax((1, 2))
        # Where float32 could not be believed even at the clean margin, it is not tried.
        quick = ~wrong & (slack < clean)
        least = _least_margin(graph, part, c, method, quick, torch.float32)
        settled = quick & least.isfinite() & (least.abs() > slack)
        precise = _least_margin(graph, part, c, method, ~wrong & ~settled, torch.float64)
        misclassified[chunk], margin[chunk] = wrong, least.where(settled, precise)
        advance(len(c))
    return Certification(misclassified, margin)


def rounding_slack(graph: fastdual.Graph, ball: fastdual.Ball) -> Tensor:
    """A generous estimate of how far float32 can move a bound on each output: (batch, outputs).

    It follows |W| and |b|, so it sees terms that cancel, as in (x + 2²⁴) − 2²⁴. It is huge if
    anything could leave float32's range.
    """
    limits = torch.finfo(torch.float32)
    sizes = {graph.inputs[0]: ball.x.abs() + ball.radius()}
    for name, layer in graph.bind(ball.x).items():
        inputs = [sizes[source] for source in layer.node.inputs]
        if not isinstance(layer, Affine):
            sizes[name] = inputs[0]
            continue
        # What underflows is lost whole, which is as if a number of this size had been rounded.
        floor = (1 + torch.cat([z.flatten(1) for z in inputs], 1).sum(1)) * limits.tiny / limits.eps
        size = layer.magnitude(*inputs) + layer.bias(ball.x).abs()
        sizes[name] = size + floor.reshape(-1, *[1] * len(layer.node.shape))
    slack = ROUNDINGS_PER_LAYER * len(sizes) * limits.eps * sizes[graph.output].flatten(1)
    largest = torch.stack([size.flatten(1).amax(1) for size in sizes.values()]).amax(0)
    return slack.where(largest[:, None] < limits.max, limits.max)


def _least_margin(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    c: Tensor,
    method: str,
    chosen: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """The bound for the chosen examples, and −∞ for the others."""
    least = c.new_full((len(c),), -torch.inf)
    if chosen.any():
        region = ball[chosen].to(dtype)
        if method == "interval":
            bounds = fastdual.interval_bound(graph, region, c[chosen])
        else:
            bounds = fastdual.bound(graph, region, c[chosen], method, upper=False)
        least[chosen] = bounds.lower.amin(1).double()
    return least
