"""A query's networks: the ONNX files, at the shapes and with the types that the query declares."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import onnx
import torch

import fastdual
from crosscheck.decide.composition import Part, side_by_side
from crosscheck.vnnlib import Query
from crosscheck.vnnlib.query import Network, Tensor
from fastdual.importers.onnx import load_with, to_graph, to_whole_graph

_TYPE_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}


def load_model(paths: Sequence[Path], query: Query) -> fastdual.Graph:
    """One graph for all the query's networks, given the file of each."""
    parts = [_part(*pair) for pair in zip(paths, query.networks, strict=True)]
    return side_by_side(parts, query)


def _part(path: Path, network: Network) -> Part:
    names: list[str] = []
    graph = load_with(path, partial(_graph_for, network, names))
    for tensor, shape in zip(network.inputs, graph.input_shapes, strict=True):
        _require_shape(tensor, shape)
    positions, declared = torch.arange(graph.output_size, device="cpu"), []
    for tensor, name in zip((*network.hidden, *network.outputs), names, strict=True):
        _require_shape(tensor, graph.outputs[name].shape)
        declared.append(positions[graph.outputs[name].place])
    return Part(graph, torch.cat(declared))


def _require_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Tensors may differ in axes of length 1, or be flat."""
    declared, real = ([length for length in own if length > 1] for own in (tensor.shape, shape))
    if declared != real and (len(declared) > 1 or math.prod(declared) != math.prod(real)):
        raise ValueError(
            f"line {tensor.line} of the query declares {tensor.name!r} with the shape "
            f"{list(tensor.shape)}, but the network's is {list(shape)}; give matching files"
        )


def _graph_for(network: Network, names: list[str], model: onnx.ModelProto) -> fastdual.Graph:
    """Tensors match by position. `names` gets the file's names of the hidden ones and outputs."""
    inputs, outputs = _inputs(network, model.graph), list(model.graph.output)
    for declared, values, what in (
        (network.inputs, inputs, "input"),
        (network.outputs, outputs, "output"),
    ):
        if len(declared) != len(values):
            listed = ", ".join(repr(value.name) for value in values)
            raise ValueError(
                f"the query declares {len(declared)} {what}(s), but the network has "
                f"{len(values)} ({listed}); declare each, in this order, in VNN-LIB 2.0"
            )
        for tensor, value in zip(declared, values, strict=True):
            _require_type(tensor, value)
    names += [_expose(tensor, model.graph) for tensor in network.hidden]
    names += [value.name for value in outputs]
    axes = [value.type.tensor_type.shape.dim for value in inputs]
    shapes = [
        _fixed_by(tensor.shape, [axis.dim_value for axis in own])
        for tensor, own in zip(network.inputs, axes, strict=True)
    ]
    if None in shapes:
        return to_graph(model, [*dict.fromkeys(names)])
    for own, shape in zip(axes, shapes, strict=True):
        for axis, length in zip(own, shape or (), strict=True):
            axis.dim_value = length
    return to_whole_graph(model, [*dict.fromkeys(names)])


def _inputs(network: Network, graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """An input with a default value is a weight, unless the query declares every input."""
    if len(network.inputs) == len(graph.input):
        declared = {value.name for value in graph.input}
        for tensor in [tensor for tensor in graph.initializer if tensor.name in declared]:
            graph.initializer.remove(tensor)
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _expose(hidden: Tensor, graph: onnx.GraphProto) -> str:
    """Makes a hidden tensor an output of the file."""
    if not hidden.node or not any(hidden.node in node.output for node in graph.node):
        raise ValueError(
            f"line {hidden.line} of the query declares the hidden tensor {hidden.node!r}, which "
            "the network lacks; give the name of a node's output"
        )
    for value in *graph.value_info, *graph.output:
        if value.name == hidden.node:
            _require_type(hidden, value)
    if all(value.name != hidden.node for value in graph.output):
        graph.output.append(onnx.helper.make_empty_tensor_value_info(hidden.node))
    return hidden.node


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
