"""Runs ONNX files as they are written, with onnx.reference and none of our lowerings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from onnx.inliner import inline_local_functions
from torch import Tensor

from fastdual.graph.dag import Output
from fastdual.graph.errors import UnsupportedError, first_line
from fastdual.importers.lower.outputs import joined_answers
from fastdual.importers.onnx.model import STANDARD_DOMAINS, Input
from fastdual.importers.onnx.registered import RegisteredNode

ROWS_AT_ONCE = 256


def is_floating(dtype: np.dtype) -> bool:
    """By its name, since numpy does not count bfloat16 and the float8s among its floats."""
    return "float" in dtype.name


def _evaluator(proto: Any, custom: Mapping[str, RegisteredNode], **options: Any) -> Any:
    # Importing every op of onnx.reference takes longer than reading most files.
    from fastdual.importers.onnx.reference_ops import MENDED_OPS, Evaluator, op_class

    def run(op: Any, *arrays: np.ndarray, **_: Any) -> np.ndarray:
        return custom[op.onnx_node.output[0]](*arrays)

    # An op outside the standard has no meaning but the one that its registered layer gives it.
    foreign = {
        (node.domain, node.op_type)
        for node in getattr(proto, "graph", proto).node
        if not (node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type))
        and not onnx.defs.has(node.op_type, node.domain)
        and not custom.keys().isdisjoint(node.output)
    }
    own = [op_class(name, run, op_domain=domain, op_schema=None) for domain, name in foreign]
    return Evaluator(proto, new_ops=[*own, *MENDED_OPS], **options)


def run_node(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    untyped = onnx.helper.make_empty_tensor_value_info
    outputs = [name for name in node.output if name]
    graph = onnx.helper.make_graph(
        [node], "node", [*map(untyped, arrays)], [*map(untyped, outputs)]
    )
    try:
        with np.errstate(all="ignore"):
            results = _evaluator(graph, {}, opsets={node.domain: opset}).run(None, arrays)
    except NotImplementedError as error:
        raise UnsupportedError(f"this form of the op ({first_line(error)})") from error
    found = dict(zip(outputs, results, strict=True))
    return [np.asarray(found.get(name, ())) for name in node.output]


@dataclass(frozen=True)
class Original:
    """The file as a function of (batch, *shape) tensors."""

    model: onnx.ModelProto
    inputs: Sequence[Input]
    outputs: Mapping[str, Output]
    rows: int | None  # how many examples one run takes; None for any number
    custom: Mapping[str, RegisteredNode]  # by the name of the node's output

    @cached_property
    def _evaluator(self) -> Any:
        model = inline_local_functions(self.model) if self.model.functions else self.model
        return _evaluator(model, self.custom)

    def __call__(self, *inputs: Tensor) -> Tensor:
        count = len(inputs[0])
        rows = self.rows or min(count, ROWS_AT_ONCE)
        arrays = [x.detach().cpu().double().numpy() for x in inputs]
        if self.rows:  # A file with a fixed batch size needs its last run filled up.
            arrays = [x[np.arange(count + -count % rows) % count] for x in arrays]
        runs = (self._run([x[i : i + rows] for x in arrays]) for i in range(0, count, rows))
        return torch.cat([*runs])[:count].to(inputs[0].device)

    def _run(self, arrays: list[np.ndarray]) -> Tensor:
        rows = len(arrays[0])
        with np.errstate(all="ignore"):
            feed = {
                spec.name: x.astype(spec.dtype).reshape(spec.file_shape(rows))
                for spec, x in zip(self.inputs, arrays, strict=True)
            }
            answers = [*map(_as_tensor, self._evaluator.run(None, feed))]
        first, *others = self.outputs.values()
        shape = (-1,) if others else first.shape
        return joined_answers(answers, self.outputs, rows).reshape(rows, *shape)


def _as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).to(torch.bfloat16)
    return torch.from_numpy(np.array(array))
