"""Check 1: the original model, the graph, the dual's layers and the LP's network all agree."""

import numpy as np
import torch
from torch import Tensor

from crosscheck.bridge import to_numpy
from crosscheck.case import Case
from crosscheck.checks.ledger import Ledger
from crosscheck.report import Array, Finding
from fastdual.precision import full_precision
from fastdual.regions import Ball

POINTS = 4  # for each example
FLOAT64_TOLERANCE = 1e-9
# The original runs in its own precision. It may differ by this many roundings of the output, or by
# this many times what the same precision does to the graph.
ROUNDINGS = 100
SENSITIVITY = 10


def check_import(case: Case, ledger: Ledger, generator: torch.Generator) -> None:
    graph, inputs = case.graph, _points(case, generator)
    values = graph.activations(*inputs)

    def compare(layer: str, what: str, other: Array, allowed: float) -> None:
        ours = to_numpy(values[layer]).reshape(len(other), -1)
        errors = np.abs(other.reshape(ours.shape) - ours).max(1) / (1 + np.abs(ours).max(1))
        example = case.first + int(errors.argmax()) // POINTS
        message = f"{what} and the graph compute different values"
        ledger.judge(Finding("import", layer, errors.max(), example, message), allowed)

    output = values[graph.output]
    # TF32 would widen the tolerance a thousandfold, or fail a sound import.
    with full_precision():
        original = graph.original(*inputs)
        drift = graph(*(x.to(original.dtype) for x in inputs)) - output
    relative = (drift.flatten(1).abs().amax(1) / (1 + output.flatten(1).abs().amax(1))).max().item()
    allowed = ROUNDINGS * torch.finfo(original.dtype).eps + SENSITIVITY * relative
    compare(graph.output, "the original model", to_numpy(original), max(allowed, FLOAT64_TOLERANCE))

    flat = {
        name: to_numpy(x).reshape(len(x), -1) for name, x in zip(graph.inputs, inputs, strict=True)
    }
    in_lp = case.network.forward(flat)
    for name in graph.nodes:
        compare(name, "the LP's network", in_lp[name], FLOAT64_TOLERANCE)
    for name, layer in graph.bind(case.like, case.layers).items():
        if layer.node.op in (case.layers or ()):
            own = layer.forward(*(values[source] for source in layer.node.inputs))
            compare(name, type(layer).__name__, to_numpy(own), FLOAT64_TOLERANCE)


def _points(case: Case, generator: torch.Generator) -> list[Tensor]:
    """Random points in the box around each region."""
    points = []
    for region in case.regions:
        hull = region.hull() if isinstance(region, Ball) else region
        lower, upper = (end.repeat_interleave(POINTS, 0) for end in hull)
        share = torch.rand(lower.shape, generator=generator, dtype=lower.dtype, device="cpu")
        points.append(torch.lerp(lower, upper, share.to(lower.device)))
    return points
