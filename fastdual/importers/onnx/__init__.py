"""Reads an ONNX model."""

from fastdual.importers.onnx.graph import load_with, to_graph, to_whole_graph
from fastdual.importers.onnx.loops import LOOPS
from fastdual.importers.onnx.model import OLDEST_OPSET, read_model
from fastdual.importers.onnx.ops import LOWERINGS

__all__ = [
    "LOOPS",
    "LOWERINGS",
    "OLDEST_OPSET",
    "load_with",
    "read_model",
    "to_graph",
    "to_whole_graph",
]
