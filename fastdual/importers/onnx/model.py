"""Reads an ONNX file into memory, and says what is wrong with one that cannot be read."""

import gzip
import re
import zlib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.checker import ValidationError
from onnx.inliner import inline_selected_functions

from fastdual.importers.lower.messages import first_line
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


def node_type(domain: str, name: str) -> str:
    return name if domain in STANDARD_DOMAINS else f"{domain}.{name}"


def opset(model: onnx.ModelProto) -> int:
    """The version of the standard ops, or 0 if the model names none."""
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def _sort(graph: onnx.GraphProto, path: Path) -> None:
    """The standard puts each node after those that it reads, but not every exporter does."""
    makers = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    earlier = {i: [makers[x] for x in _reads(n) if x in makers] for i, n in enumerate(graph.node)}
    if all(j < i for i in earlier for j in earlier[i]):
        return  # The graph's layers then keep the order of the file.
    try:
        nodes = [graph.node[i] for i in TopologicalSorter(earlier).static_order()]
    except CycleError:
        raise ValueError(f"{path} has nodes that form a cycle; export the model again") from None
    graph.ClearField("node")
    graph.node.extend(nodes)


def _reads(node: onnx.NodeProto) -> list[str]:
    """A branch may read any tensor of the graph around it."""
    inner = [part for attribute in node.attribute for part in attribute.g.node]
    own = {name for part in inner for name in part.output}
    return [*node.input, *(name for part in inner for name in _reads(part) if name not in own)]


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
