"""Turns modules and ONNX files into graphs.

`torch/` and `onnx/` each translate one op at a time into the operations of `lower/`, which write
the nodes. `passes/` then fuses and simplifies those nodes, wherever they came from.
"""

from fastdual.importers.lower import Builder, Value, elementwise, lowering
from fastdual.importers.model import Groups, Model, graph_of
from fastdual.importers.passes.softmax_forms import long_softmaxes, with_softmax_forms
from fastdual.importers.torch.checks import BATCH_NORMS
from fastdual.importers.torch.forward import only_output

__all__ = [
    "BATCH_NORMS",
    "Builder",
    "Groups",
    "Model",
    "Value",
    "elementwise",
    "graph_of",
    "long_softmaxes",
    "lowering",
    "only_output",
    "with_softmax_forms",
]
