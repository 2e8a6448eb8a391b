"""Runs ONNX files as they are written, with onnx.reference and none of our lowerings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from fastdual.graph import Shape
from fastdual.importers.onnx_inputs import Input


def _evaluator(proto: onnx.ModelProto | onnx.GraphProto, **options: Any) -> Any:
    # Importing every op of onnx.reference takes longer than reading most files.
    from onnx.reference import ReferenceEvaluator

    from fastdual.importers.onnx_reference_ops import MENDED_OPS

    return ReferenceEvaluator(proto, new_ops=MENDED_OPS, **options)


def run_node(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [node], "node", [*map(untyped, arrays)], [*map(untyped, node.output)]
    )
    with np.errstate(all="ignore"):
        return _evaluator(graph, opsets={node.domain: opset}).run(None, arrays)


@dataclass(frozen=True)
class Original:
    """The file as a function of (batch, *shape) tensors."""

    model: onnx.ModelProto
    inputs: Sequence[Input]
    output_shape: Shape
    rows: int | None  # how many examples one run takes; None for any number

    @cached_property
    def _evaluator(self) -> Any:
        return _evaluator(self.model)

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
