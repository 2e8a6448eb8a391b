"""Reads an ONNX file with one input and one output. A dynamic batch axis gets the length 1."""

import gzip
import hashlib
import zlib
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import numpy_helper

from exact.proof.layers import Model
from exact.proof.ops import Ops
from exact.proof.steps import Value, constant

OPS = [name for name in vars(Ops) if name[0].isupper()]
_STANDARD = ("", "ai.onnx")
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
# What onnx and numpy raise for a field that parses, but holds nonsense.
_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_UNREADABLE = (OSError, EOFError, zlib.error, DecodeError, onnx.checker.ValidationError, *_NONSENSE)


def read_onnx(path: Path) -> Model:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        proto = onnx.load_model_from_string(content)
        onnx.load_external_data_for_model(proto, str(path.parent))
        weights = {tensor.name: _array(tensor) for tensor in proto.graph.initializer}
    except _UNREADABLE as error:
        raise ValueError(f"cannot read {path} ({error}); give a whole .onnx file") from None
    try:
        with np.errstate(all="ignore"):
            return _model(proto, weights)
    except ValueError as error:
        raise ValueError(f"{path}: certificates do not cover {error}") from None


def _model(proto: onnx.ModelProto, weights: dict[str, np.ndarray]) -> Model:
    graph = proto.graph
    inputs = [value for value in graph.input if value.name not in weights]
    opset = max((o.version for o in proto.opset_import if o.domain in _STANDARD), default=0)
    if len(inputs) != 1 or len(graph.output) != 1 or opset < 7 or proto.functions:
        raise ValueError("this file: it needs one input, one output, opset 7 and no functions")
    declared = inputs[0].type.tensor_type
    shape = [axis.dim_value for axis in declared.shape.dim]
    if declared.elem_type not in _FLOATS or min(shape[1:], default=1) < 1:
        raise ValueError("an input that is not of floats, or has a dynamic axis besides the first")
    ops = Ops([max(length, 1) for length in shape])
    values: dict[str, Value | None] = {"": None, inputs[0].name: ops.input}
    values |= {name: constant(array) for name, array in weights.items()}
    for node in graph.node:
        label = f"the {node.op_type} node {node.name or ''.join(map(str, node.output))!r}"
        if node.domain not in _STANDARD or node.op_type not in OPS:
            raise ValueError(f"{label}: they take affine layers, ReLU and MaxPool")
        try:
            (output,) = node.output
            attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
            if node.op_type in ("Relu", "MaxPool"):
                attributes["name"] = output
            if output in values:
                raise ValueError("its output is defined twice")
            values[output] = getattr(ops, node.op_type)(
                *(values[n] for n in node.input), **attributes
            )
        except _NONSENSE as error:
            raise ValueError(f"{label} ({error})") from None
    y = values.get(graph.output[0].name)
    if y is None:
        raise ValueError("a file whose output no node computes")
    return ops.model(y, hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest())


def _attribute(attribute: onnx.AttributeProto) -> object:
    value = onnx.helper.get_attribute_value(attribute)
    return _array(value) if isinstance(value, onnx.TensorProto) else value


def _array(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except _NONSENSE as error:
        raise ValueError(f"the tensor {tensor.name!r} is damaged: {error!r}") from None
