"""Settles what an ONNX model leaves open about its inputs, from an example of them."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from fastdual.importers.onnx.ops import FLOAT_TYPES


def fit_to_example(graph: onnx.GraphProto, example: Mapping[str, Tensor]) -> None:
    """Dynamic axes get the example's lengths, and integer or boolean inputs become constants."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    if not isinstance(example, Mapping) or not example.keys() <= inputs.keys():
        raise ValueError(f"example must be a dict of some of {', '.join(map(repr, inputs))}")
    for name, x in example.items():
        declared = inputs[name].type.tensor_type
        axes = declared.shape.dim
        lengths = [axis.dim_value for axis in axes]  # 0 or −1 where dynamic
        if not _fits(x, lengths):
            shape = ", ".join(["batch", *(str(n) if n > 0 else "any" for n in lengths[1:])])
            raise ValueError(f"the example of '{name}' does not fit; give a tensor of ({shape})")
        for axis, length in zip(axes[1:], x.shape[1:], strict=True):
            axis.dim_value = length
        if declared.elem_type not in FLOAT_TYPES:
            value = _held(name, x, helper.tensor_dtype_to_np_dtype(declared.elem_type))
            rows = value.repeat(max(lengths[0], 1), 0)
            graph.initializer.append(numpy_helper.from_array(rows, name))
            _fix_batch(graph)


def _fits(x: object, lengths: list[int]) -> bool:
    if not (isinstance(x, Tensor) and x.dim() == len(lengths) > 0 and x.numel()):
        return False
    return all(own < 1 or own == n for own, n in zip(lengths[1:], x.shape[1:], strict=True))


def _held(name: str, x: Tensor, dtype: np.dtype) -> np.ndarray:
    given = x.detach().cpu().numpy()
    value = given[:1].astype(dtype)
    if (given != value).any():
        raise ValueError(
            f"the example of '{name}' differs between its rows, or is not in {dtype}; "
            "load the file once for each value"
        )
    return value


def _fix_batch(graph: onnx.GraphProto) -> None:
    """A held input has one row, so the file then takes one example at a time."""
    for value in graph.input:
        axes = value.type.tensor_type.shape.dim
        if len(axes) > 1 and axes[0].dim_value < 1:
            axes[0].dim_value = 1
