"""The tightest boxes at hand, and the MILP over them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import require_finite, uncrossed
from crosscheck.bridge.network import to_boxes
from fastdual.graph import TooManyUnstableError
from fastdual.layers import Affine, Max, PiecewiseLinear
from fastdual.regions import Regions

STEPS = 100


def tight_bounds(graph: fastdual.Graph, region: Regions, c: Tensor) -> fastdual.Bounds:
    """Optimised boxes and lower bounds, or CROWN's for a problem past the optimiser's limit.

    Both hold over the reals.
    """
    bound = partial(fastdual.bound, graph, region, c, upper=False, outward=True)
    try:
        return bound(fastdual.Optimizer(steps=STEPS))
    except TooManyUnstableError:
        return bound()


def require_piecewise_linear(graph: fastdual.Graph) -> None:
    """Names the node as the user's file does, and needs no LP to be built."""
    for layer in graph.bind(torch.zeros((), device="cpu")).values():
        if not (isinstance(layer, Affine | PiecewiseLinear | Max) or layer.node.op == "relu"):
            raise fastdual.UnsupportedError(
                f"the MILP takes only piecewise-linear layers, and {layer.node.source} has the op "
                f"{layer.node.op!r}; use the optimiser or an LP"
            )


def milp_of(case: Case, boxes: Mapping[str, fastdual.Interval]) -> exact.MILP:
    """For a case of one example. Its bounds hold over the reals if the boxes do."""
    require_finite(boxes)
    return exact.MILP(case.network, case.exact_regions(0), to_boxes(uncrossed(boxes), 0))
