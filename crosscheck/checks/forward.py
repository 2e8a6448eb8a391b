"""Check 1: the original model, the graph, the dual's layers and the LP's network all agree."""

import numpy as np
import torch

from crosscheck.bridge.case import Case
from crosscheck.bridge.import_check import compare, points_in
from crosscheck.bridge.network import to_numpy
from crosscheck.checks.ledger import Ledger
from crosscheck.common.report import Array, Finding

POINTS = 4  # for each example
FLOAT64_TOLERANCE = 1e-9


def check_import(case: Case, ledger: Ledger, generator: torch.Generator) -> None:
    graph, inputs = case.graph, [points_in(region, POINTS, generator) for region in case.regions]
    values = graph.activations(*inputs)

    def errors_of(tensor: torch.Tensor, other: Array) -> Array:
        ours = to_numpy(tensor).reshape(len(other), -1)
        return np.abs(other.reshape(ours.shape) - ours).max(1) / (1 + np.abs(ours).max(1))

    def finding(layer: str, what: str, errors: Array) -> Finding:
        example = case.first + int(errors.argmax()) // POINTS
        message = f"{what} and the graph compute different values"
        return Finding("import", layer, errors.max(), example, message)

    def judge(layer: str, what: str, other: Array) -> None:
        ledger.judge(finding(layer, what, errors_of(values[layer], other)), FLOAT64_TOLERANCE)

    found = compare(graph, inputs)
    errors, agrees = errors_of(found.graph, to_numpy(found.original)), found.agrees.all(1).tolist()
    if all(agrees):
        # An overflow in the original's precision leaves no size to report.
        sizes = np.where(np.isfinite(errors), errors, 0)
        ledger.judge(finding(graph.output, "the original model", sizes), np.inf)
    else:
        ledger.fail(finding(graph.output, "the original model", np.where(agrees, 0, errors)))

    flat = {
        name: to_numpy(x).reshape(len(x), -1) for name, x in zip(graph.inputs, inputs, strict=True)
    }
    in_lp = case.network.forward(flat)
    for name in graph.nodes:
        judge(name, "the LP's network", in_lp[name])
    for name, layer in graph.bind(case.like, case.layers).items():
        if layer.node.op in (case.layers or ()):
            own = layer.forward(*(values[source] for source in layer.node.inputs))
            judge(name, type(layer).__name__, to_numpy(own))
