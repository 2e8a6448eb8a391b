"""The inputs that an ONNX file declares, and which of them have a batch axis."""

from dataclasses import dataclass

import numpy as np
import onnx

from fastdual.graph.errors import UnsupportedError
from fastdual.graph.tensors import Shape

_DTYPES: dict[int, type[np.floating]] = {
    onnx.TensorProto.FLOAT16: np.float16,
    onnx.TensorProto.FLOAT: np.float32,
    onnx.TensorProto.DOUBLE: np.float64,
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: type[np.floating]
    shape: Shape  # of one example
    batched: bool  # whether the file has a batch axis in front of `shape`
    dynamic: bool  # whether that axis takes any length

    def file_shape(self, rows: int) -> Shape:
        return (rows, *self.shape) if self.batched else self.shape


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
            "export the model with a float input"
        )
    if not tensor.HasField("shape"):
        raise ValueError(f"input '{name}' has no shape; export the model with a fixed input shape")
    lengths = tuple(axis.dim_value for axis in tensor.shape.dim)  # 0 or −1 where dynamic
    batched = len(lengths) > 1 and lengths[0] <= 1
    for axis, length in enumerate(lengths):
        if length < 1 and not (batched and axis == 0):
            raise UnsupportedError(
                f"axis {axis} of input '{name}' is dynamic; "
                "export the model with a fixed length for every axis but the batch"
            )
    dtype = _DTYPES[tensor.elem_type]
    return Input(name, dtype, lengths[batched:], batched, batched and lengths[0] < 1)
