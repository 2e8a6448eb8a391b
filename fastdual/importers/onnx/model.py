"""Reads an ONNX file and the inputs that it declares, or says what is wrong with it."""

import gzip
import re
import zlib
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.checker import ValidationError
from onnx.inliner import inline_selected_functions

from fastdual.graph.errors import UnsupportedError, first_line
from fastdual.graph.tensors import Shape
from fastdual.importers.onnx.registered import registered_op

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7  # Before it, arithmetic broadcast by other rules.

_EXPORT = "load it into its model and export that with torch.onnx.export"
_OTHER_FORMATS = {
    rb"\Z": "is empty; export or download it again",
    rb"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint, not ONNX; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a pickle, such as a PyTorch checkpoint, not ONNX; {_EXPORT}",
    rb'.{4}\x00{4}\{"': f"is a safetensors checkpoint, not ONNX; {_EXPORT}",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the model with 'git lfs pull'",
    rb"\x1f\x8b": "is gzipped; unpack it, or end its name in .gz",
}
_DTYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: Shape  # of one example
    batched: bool  # whether the file has a batch axis in front of `shape`
    dynamic: bool  # whether that axis takes any length

    def file_shape(self, rows: int) -> Shape:
        return (rows, *self.shape) if self.batched else self.shape


def read_model(path: Path) -> onnx.ModelProto:
    """The whole model, with the weights of its side files, sorted and with its functions inlined.

    A function that a registered layer stands for stays one node.
    """
    content = _read_bytes(path)
    for signature, problem in _OTHER_FORMATS.items():
        if re.match(signature, content, re.DOTALL):
            raise ValueError(f"{path} {problem}")
    damaged = ValueError(f"{path} is cut short or is not ONNX; export or download it again")
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise damaged from None
    # A file cut between two fields still parses. The opsets are written after the graph.
    standard = any(node.domain in STANDARD_DOMAINS for node in model.graph.node)
    if not model.graph.output or not model.opset_import or (standard and not opset(model)):
        raise damaged
    if 0 < opset(model) < OLDEST_OPSET:
        raise ValueError(
            f"{path} uses opset {opset(model)}; convert it to opset {OLDEST_OPSET} or later "
            "with onnx.version_converter"
        )
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, ValidationError) as error:
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        name = next((f"'{e.value}' " for e in entries if e.key == "location"), "")
        raise ValueError(
            f"{path} keeps its weights in a side file {name}that is missing or cut short "
            f"({first_line(error)}); copy that whole file into the model's folder"
        ) from None
    _sort(model.graph, path)
    if not model.functions:
        return model
    kept = [(f.domain, f.name) for f in model.functions if registered_op(f"{f.domain}.{f.name}")]
    return inline_selected_functions(model, kept, exclude=True)


def opset(model: onnx.ModelProto) -> int:
    """The version of the standard ops, or 0 if the model names none."""
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def declared_inputs(graph: onnx.GraphProto) -> list[Input]:
    """A first axis that is dynamic or 1, with other axes after it, is the batch axis."""
    weights = {tensor.name for tensor in graph.initializer}  # Old files list them as inputs too.
    inputs = [_declared(value) for value in graph.input if value.name not in weights]
    if not inputs:
        raise ValueError("the model has no input; export it with an example input")
    return inputs


def _declared(value: onnx.ValueInfoProto) -> Input:
    name, tensor = value.name, value.type.tensor_type
    if tensor.elem_type not in _DTYPES:
        raise UnsupportedError(
            f"input '{name}' is not a float16, float32 or float64 tensor; "
            "export the model with a float input, or hold it fixed with load_onnx(..., example=...)"
        )
    if not tensor.HasField("shape"):
        raise ValueError(f"input '{name}' has no shape; export the model with a fixed input shape")
    lengths = tuple(axis.dim_value for axis in tensor.shape.dim)  # 0 or −1 where dynamic
    batched = len(lengths) > 1 and lengths[0] <= 1
    for axis, length in enumerate(lengths):
        if length < 1 and not (batched and axis == 0):
            raise UnsupportedError(
                f"axis {axis} of input '{name}' is dynamic; "
                "export the model with a fixed length for every axis but the batch, "
                "or set it with load_onnx(..., example=...)"
            )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Input(name, dtype, lengths[batched:], batched, batched and lengths[0] < 1)


def _sort(graph: onnx.GraphProto, path: Path) -> None:
    """The standard puts each node after those that it reads, but not every exporter does."""
    makers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    earlier = {i: [makers[x] for x in reads(n) if x in makers] for i, n in enumerate(graph.node)}
    if all(j < i for i in earlier for j in earlier[i]):
        return  # The graph's layers then keep the order of the file.
    try:
        nodes = [graph.node[i] for i in TopologicalSorter(earlier).static_order()]
    except CycleError:
        raise ValueError(f"{path} has nodes that form a cycle; export the model again") from None
    graph.ClearField("node")
    graph.node.extend(nodes)


def reads(node: onnx.NodeProto) -> list[str]:
    """A branch may read any tensor of the graph around it."""
    inner = [part for attribute in node.attribute for part in attribute.g.node]
    own = {name for part in inner for name in part.output}
    returned = [value.name for attribute in node.attribute for value in attribute.g.output]
    used = [*(name for part in inner for name in reads(part)), *returned]
    return [*node.input, *(name for name in used if name not in own)]


def _read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"cannot read {path} ({error.strerror}); give the path of an .onnx file"
        ) from None
    try:
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error):
        raise ValueError(f"{path} is cut short or is not gzipped; download it again") from None
