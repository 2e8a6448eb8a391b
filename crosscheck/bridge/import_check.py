"""Compares a graph with the model that it was read from, since a verdict is about that model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.rounding_noise import Limits, Sizes, distance, explained
from fastdual.dual import slices
from fastdual.graph import full_precision
from fastdual.regions import Region

# Besides the centres: so many points in each of at most so many regions.
POINTS, SAMPLED_EXAMPLES = 16, 8
ELEMENTS_AT_ONCE = 1 << 21


class Comparison(NamedTuple):
    """Both outputs, and whether rounding explains their difference. Each is (points, outputs)."""

    graph: Tensor
    original: Tensor
    agrees: Tensor


def require_faithful(graph: fastdual.Graph, region: Region) -> None:
    """Raise ArithmeticError if the two differ at a centre, or at one of a few other points."""
    # The many centres go in the cheaper dtype, and the few other points test the graph in float64.
    centres = region.centre.to(torch.promote_types(graph.dtype, torch.float32))
    others = points_in(region[:: math.ceil(len(centres) / SAMPLED_EXAMPLES)], POINTS)
    size = sum(node.size for node in graph.nodes.values())
    for where, points in ("the centre of a region", centres), ("a point of a region", others):
        for chunk in slices(len(points), max(1, ELEMENTS_AT_ONCE // size)):
            found = compare(graph, [points[chunk]])
            if not found.agrees.all():
                point, output = (~found.agrees).nonzero()[0].tolist()
                raise ArithmeticError(
                    f"the imported graph differs from the original model at {where}: output "
                    f"{output} is {found.graph[point, output]:.9g} in the graph and "
                    f"{found.original[point, output]:.9g} in the original, so no verdict is given; "
                    "check any layer that you registered, or report this with the model"
                )


def points_in(region: Region, count: int, generator: torch.Generator | None = None) -> Tensor:
    """`count` random points in the box around each example's region. Every other is a corner."""
    generator = generator or torch.Generator().manual_seed(0)
    lower, upper = (end.repeat_interleave(count, 0) for end in region.hull())
    share = torch.rand(lower.shape, generator=generator, dtype=lower.dtype, device="cpu")
    share[1::2] = share[1::2].round()
    share = share.to(lower.device)
    return (1 - share) * lower + share * upper


@torch.no_grad()
@full_precision()  # TF32 would fail a sound import.
def compare(graph: fastdual.Graph, inputs: Sequence[Tensor]) -> Comparison:
    graph = graph.whole or graph
    try:
        original = graph.original(*inputs)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ArithmeticError(
            f"the original model does not run ({cause}), so its graph cannot be compared with it; "
            "report this with the model"
        ) from error
    precisions = {original.dtype, *graph.precisions}
    limits = Limits.of([dtype for dtype in precisions if dtype.is_floating_point])
    original = original.to(inputs[0].device, torch.float64).reshape(len(inputs[0]), -1)
    if original.shape[1] != graph.output_size:
        raise ArithmeticError(
            f"the imported graph has {graph.output_size} output(s), and the original model "
            f"{original.shape[1]}; report this with the model"
        )
    inputs = [x.to(torch.promote_types(x.dtype, limits.sums)) for x in inputs]
    values = graph.activations(*inputs)
    ours = values[graph.output].flatten(1).to(torch.float64, copy=True)
    # Nearly every point is settled by the rounding of the last layer alone.
    last = Sizes.of(graph.bind(inputs[0]).get(graph.output), values, values[graph.output])
    agrees = distance(original, ours) <= limits.rounding(last).flatten(1).nan_to_num(0.0, 0.0)
    if (doubtful := ~agrees.all(1)).any():
        exact = graph.activations(*(x[doubtful].double() for x in inputs))
        ours[doubtful] = exact[graph.output].flatten(1)
        agrees[doubtful] |= explained(graph, exact, original[doubtful], limits)
    return Comparison(ours, original, agrees)
