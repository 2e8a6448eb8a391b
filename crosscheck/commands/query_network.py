"""A query's network: the ONNX file, at the shape and with the types that the query declares."""

import math
from functools import partial
from pathlib import Path

import onnx

import fastdual
from crosscheck.vnnlib import Query
from crosscheck.vnnlib.query import Tensor
from fastdual.importers.onnx import load_with, to_graph, to_whole_graph

_TYPE_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}


def load_model(path: Path, query: Query) -> fastdual.Graph:
    graph = load_with(path, partial(_graph_for, query))
    _require_match(query, graph)
    return graph


def _require_match(query: Query, graph: fastdual.Graph) -> None:
    """Tensors match by position, and may differ in axes of length 1 or be flat."""
    if len(graph.inputs) != 1:
        raise ValueError(f"the network has {len(graph.inputs)} inputs, and a query takes one")
    for tensor, node in (query.input, graph.inputs[0]), (query.output, graph.output):
        shapes = tensor.shape, graph.nodes[node].shape
        declared, real = ([length for length in shape if length > 1] for shape in shapes)
        if declared != real and (len(declared) > 1 or math.prod(declared) != math.prod(real)):
            raise ValueError(
                f"line {tensor.line} of the query declares {tensor.name!r} with the shape "
                f"{list(shapes[0])}, but the network's is {list(shapes[1])}; give matching files"
            )


def _graph_for(query: Query, model: onnx.ModelProto) -> fastdual.Graph:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1 or len(model.graph.output) != 1:
        return to_graph(model)
    _require_type(query.input, inputs[0])
    _require_type(query.output, model.graph.output[0])
    axes = inputs[0].type.tensor_type.shape.dim
    shape = _fixed_by(query.input.shape, [axis.dim_value for axis in axes])
    if shape is None:
        return to_graph(model)
    for axis, length in zip(axes, shape, strict=True):
        axis.dim_value = length
    return to_whole_graph(model)


def _require_type(tensor: Tensor, value: onnx.ValueInfoProto) -> None:
    """The standard lets only `real` stand for any type."""
    number = value.type.tensor_type.elem_type
    if tensor.kind is None or tensor.kind.lower() == "real" or not number:
        return
    name = onnx.TensorProto.DataType.Name(number)
    if tensor.kind != (kind := _TYPE_NAMES.get(name, name.lower())):
        raise ValueError(
            f"line {tensor.line} of the query declares {tensor.name!r} as {tensor.kind}, but the "
            f"network's is {kind}; declare it as {kind} or as real"
        )


def _fixed_by(declared: tuple[int, ...], lengths: list[int]) -> tuple[int, ...] | None:
    """The file's input shape as the query fixes it, if it does. A dynamic length is below 1."""
    for shape in declared, (1, *declared):
        if len(shape) == len(lengths) and all(
            own < 1 or own == length for own, length in zip(lengths, shape, strict=True)
        ):
            return shape
    # A flat input, as in version 1.0, settles one dynamic axis besides the batch.
    lengths = [max(lengths[0], 1), *lengths[1:]] if lengths else []
    length, rest = divmod(math.prod(declared), math.prod(own for own in lengths if own > 0))
    if len(declared) == 1 and sum(own < 1 for own in lengths) == 1 and not rest:
        return tuple(length if own < 1 else own for own in lengths)
    return None
