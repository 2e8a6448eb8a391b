"""Certify a whole data set with one fixed policy: in float32, and in float64 where that matters."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import fastdual
from crosscheck.rounding import rounding_slack
from fastdual.budget import slices

EXAMPLES_AT_ONCE = 500
ELEMENTS_AT_ONCE = 1 << 23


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
        slack = rounding_slack(graph, part, c)
        # Where float32 could not be believed even at the clean margin, it is not tried.
        quick = ~wrong & (slack.float32 < clean)
        least = _least_margin(graph, part, c, method, quick, torch.float32)
        settled = quick & least.isfinite() & (least.abs() > slack.float32)
        precise = _least_margin(graph, part, c, method, ~wrong & ~settled, torch.float64)
        misclassified[chunk] = wrong
        margin[chunk] = least.where(
            settled, (precise - slack.float64).nan_to_num(-torch.inf, neginf=-torch.inf)
        )
        advance(len(c))
    return Certification(misclassified, margin)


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
