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

from fastdual.graph import Shape
from fastdual.importers.onnx_inputs import Input
from fastdual.importers.onnx_model import STANDARD_DOMAINS
from fastdual.importers.onnx_registered import Custom


def _evaluator(
    proto: onnx.ModelProto | onnx.GraphProto, extra: Sequence[type] = (), **options: Any
) -> Any:
    # Importing every op of onnx.reference takes longer than reading most files.
    from onnx.reference import ReferenceEvaluator

    from fastdual.importers.onnx_reference_ops import MENDED_OPS

    return ReferenceEvaluator(proto, new_ops=[*MENDED_OPS, *extra], **options)


def run_node(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [node], "node", [*map(untyped, arrays)], [*map(untyped, node.output)]
    )
    with np.errstate(all="ignore"):
        return _evaluator(graph, opsets={node.domain: opset}).run(None, arrays)


def _custom_ops(model: onnx.ModelProto, custom: Mapping[str, Custom]) -> list[type]:
    """An op outside the standard has no meaning but the one that its registered layer gives it."""
    from onnx.reference.op_run import OpRun

    def run(op: OpRun, *arrays: np.ndarray, **_: Any) -> tuple[np.ndarray]:
        return (custom[op.onnx_node.output[0]](*arrays),)

    types = {
        (node.domain, node.op_type)
        for node in model.graph.node
        if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type)
    }
    return [
        type(name, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})
        for domain, name in types
    ]


@dataclass(frozen=True)
class Original:
    """The file as a function of (batch, *shape) tensors."""

    model: onnx.ModelProto
    inputs: Sequence[Input]
    output_shape: Shape
    rows: int | None  # how many examples one run takes; None for any number
    custom: Mapping[str, Custom]  # by the name of the node's output

    @cached_property
    def _evaluator(self) -> Any:
        model = inline_local_functions(self.model) if self.model.functions else self.model
        return _evaluator(model, _custom_ops(model, self.custom))

    def __call__(self, *inputs: Tensor) -> Tensor:
        count = len(inputs[0])
        rows = self.rows or min(count, 64)
        # A file with a fixed batch size needs its last run filled up.
        runs = np.arange(count + -count % rows).reshape(-1, rows) % count
        arrays = [x.detach().cpu().double().numpy() for x in inputs]
        outputs = np.concatenate([self._run([x[run] for x in arrays]) for run in runs])
        return torch.from_numpy(outputs[:count]).to(inputs[0].device)

    def _run(self, arrays: list[np.ndarray]) -> np.ndarray:
        rows = len(arrays[0])
        with np.errstate(all="ignore"):
            feed = {
                spec.name: x.astype(spec.dtype).reshape(spec.file_shape(rows))
                for spec, x in zip(self.inputs, arrays, strict=True)
            }
            (output,) = self._evaluator.run(None, feed)
        return output.reshape(rows, *self.output_shape)
