"""Cuts an ONNX model down to the outputs that are to be bounded."""

import onnx

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower.builder import reachable
from fastdual.importers.lower.outputs import Choice, Place, choose
from fastdual.importers.onnx.model import reads
from fastdual.importers.onnx.ops import FLOAT_TYPES
from fastdual.importers.onnx.ops_ml import CLASSIFIERS, DOMAIN


def keep_outputs(model: onnx.ModelProto, choice: Choice) -> tuple[str, ...]:
    """Delete the other outputs, and all that only they need. Gives notes for the user."""
    graph = model.graph
    _unzip(graph)
    declared: dict[Place, onnx.ValueInfoProto] = {(value.name,): value for value in graph.output}
    if len(declared) < len(graph.output):
        raise ValueError("the model lists an output twice; export it with each output once")
    places, notes = choose({place: _obstacle(value) for place, value in declared.items()}, choice)
    graph.ClearField("output")
    graph.output.extend(declared[place] for place in places)
    sources = {name: reads(node) for node in graph.node for name in node.output if name}
    needed = reachable((value.name for value in graph.output), lambda name: sources.get(name, ()))
    needed.discard("")  # It stands for an optional tensor that is left out.
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    unused = {tensor.name for tensor in graph.initializer} - needed
    for entries in graph.initializer, graph.input:  # Old files list their weights as inputs too.
        for index in reversed(range(len(entries))):
            if entries[index].name in unused:
                del entries[index]
    for node in graph.node:
        if f"{node.domain}.{node.op_type}" in CLASSIFIERS and node.output[0] in needed:
            raise UnsupportedError(
                f"the label of the {node.op_type} node '{node.name or node.output[0]}' is used, "
                "and a graph holds only real numbers; export the model so that it uses the scores"
            )
    return notes


def _unzip(graph: onnx.GraphProto) -> None:
    """A ZipMap only puts a name to each score, so its output becomes the scores themselves."""
    for node in graph.node:
        if (node.domain, node.op_type) == (DOMAIN, "ZipMap"):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            for value in graph.output:
                if value.name in node.output:
                    value.ClearField("type")


def _obstacle(value: onnx.ValueInfoProto) -> str | None:
    kind, number = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
    if kind not in (None, "tensor_type"):
        return f"a {kind.removesuffix('_type')}"
    if number in (onnx.TensorProto.UNDEFINED, *FLOAT_TYPES):
        return None
    return f"a tensor of {onnx.TensorProto.DataType.Name(number).lower()}"
