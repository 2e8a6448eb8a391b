"""Rewrites the nodes that either importer has made, so that a network's source does not matter."""

from functools import partial

import torch

from fastdual.graph.dag import Graph
from fastdual.importers.lower import masks
from fastdual.importers.lower.builder import Rule, Value, unbound
from fastdual.importers.passes import fusion, shortcuts
from fastdual.importers.passes.softmax_forms import with_softmax_forms
from fastdual.importers.passes.sparse_weights import with_sparse_weights


def finished(output: Value, precision: torch.dtype) -> Graph:
    """The graph of `output`, which has no module yet."""
    output = simplified(output, precision)
    return with_softmax_forms(with_sparse_weights(output.builder.finish(output, unbound, unbound)))


def simplified(output: Value, precision: torch.dtype) -> Value:
    """`output` in a new builder. The constants of a formula must be right in `precision`."""
    tolerance = 2 * torch.finfo(precision).eps
    # For each op, the rules that may replace a node of it. The first that gives a value wins.
    rules: dict[str, list[Rule]] = {
        "add": [fusion.centre],
        "clamp": [fusion.fewer_limits],
        "exp": [masks.past_infinity],
        "gather": [masks.past_infinity],
        "matmul": [shortcuts.direct_factors],
        "product": [
            partial(fusion.gelu, tolerance=tolerance),
            partial(fusion.gated, tolerance=tolerance),
            fusion.normalisation,
        ],
        "reciprocal": [fusion.rsqrt],
        "scale_shift": [fusion.halved_gelu, masks.past_infinity],
    }
    return output.builder.rewritten(output, rules)
