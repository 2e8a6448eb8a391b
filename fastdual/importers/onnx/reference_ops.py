"""Ops that onnx.reference gets wrong, written again from the standard. Their names are the ops'.

They share no code with the lowerings, since a check compares the two. Each raises
NotImplementedError for a form that it does not know, or on which runtimes differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from fastdual.importers.onnx.reference_recurrent import RECURRENT_OPS
from fastdual.importers.onnx.reference_spatial import SPATIAL_OPS
from fastdual.importers.onnx.reference_ties import TIED_OPS

_HALVES = ("float16", "bfloat16")
# The type of their results is not that of their first floating-point operand.
_RETYPING = ("Cast", "CastLike", "DequantizeLinear", "EyeLike", "If", "OneHot", "QuantizeLinear")


class Evaluator(ReferenceEvaluator):
    """As in runtimes, an op on half precision works in float32, and rounds only its result."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for step in self.rt_nodes_:
            if step.op_type not in _RETYPING:
                step.run = partial(_rounding_once, step.run)


def _rounding_once(run: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    if not any(_is_half(x) for x in operands):
        return run(*operands, **options)
    dtype = next(x.dtype for x in operands if x is not None and "float" in x.dtype.name)
    results = run(*(x.astype(np.float32) if _is_half(x) else x for x in operands), **options)
    return tuple(y.astype(dtype) if y.dtype == np.float32 else y for y in results)


def _is_half(x: Any) -> bool:
    return isinstance(x, ndarray | np.generic) and x.itemsize == 2 and x.dtype.name in _HALVES


class BatchNormalization(OpRun):
    """Before opset 14, onnx.reference blends the batch's own statistics in."""

    def _run(self, x: ndarray, *parameters: ndarray, **attributes: Any) -> tuple[ndarray]:
        if attributes.get("training_mode") or any(self.onnx_node.output[1:]):
            raise NotImplementedError("training mode")
        if not attributes.get("spatial", 1):
            raise NotImplementedError("spatial=0")
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        y = (x - mean) / np.sqrt(variance + attributes["epsilon"]) * scale + bias
        return (y.astype(x.dtype),)


class GroupNormalization(OpRun):
    """onnx.reference needs the operands' types beforehand. Before opset 21 weights go by group."""

    def _run(self, x: ndarray, scale: ndarray, bias: ndarray, **attributes: Any) -> tuple[ndarray]:
        groups = x.reshape(len(x), attributes["num_groups"], -1)
        deviation = np.sqrt(groups.var(2, keepdims=True) + attributes["epsilon"])
        unit = ((groups - groups.mean(2, keepdims=True)) / deviation).reshape(
            len(x), len(scale), -1
        )
        return ((unit * scale[:, None] + bias[:, None]).reshape(x.shape),)


class Squeeze(OpRun):
    """Before opset 13, onnx.reference takes the axes one by one, which shifts the later ones."""

    def _run(self, x: ndarray, axes: Any = None) -> tuple[ndarray]:
        return (x.squeeze(None if axes is None else tuple(np.ravel(axes)) or None),)


class Unsqueeze(OpRun):
    """Before opset 13, onnx.reference inserts the axes one by one, which shifts the later ones."""

    def _run(self, x: ndarray, axes: Any) -> tuple[ndarray]:
        return (np.expand_dims(x, tuple(np.ravel(axes))),)


class Slice(OpRun):
    """Going backwards, onnx.reference does not move a start before the first entry onto it."""

    def _run(
        self, x: ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None
    ) -> tuple[ndarray]:
        axes = range(len(starts)) if axes is None else axes
        steps = [1] * len(starts) if steps is None else steps
        index = [slice(None)] * x.ndim
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            if step < 0 and end in (2**31 - 1, 2**63 - 1):
                raise NotImplementedError("going backwards to the largest integer")
            index[axis] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
        return (x[tuple(index)],)


class OneHot(OpRun):
    """onnx.reference does not truncate floating-point indices and depths."""

    def _run(self, indices: ndarray, depth: ndarray, values: ndarray, axis: int) -> tuple[ndarray]:
        places, count = indices.astype(np.int64)[..., None], int(depth.item())
        hot = (places == np.arange(count)) | (places == np.arange(-count, 0))
        return (np.moveaxis(values[hot.astype(int)], -1, axis),)


class Range(OpRun):
    """onnxruntime divides in float64 for the count, and then adds up the steps."""

    def _run(self, start: ndarray, limit: ndarray, delta: ndarray, **_: Any) -> tuple[ndarray]:
        count = max(int(np.ceil(float(limit.item() - start.item()) / delta.item())), 0)
        steps = np.full(count, delta.item(), start.dtype)
        steps[:1] = start
        return (steps.cumsum(dtype=start.dtype),)


class Pow(OpRun):
    """onnx.reference fails on negative powers of integers. Mixed types meet in float64."""

    def _run(self, x: ndarray, exponent: ndarray) -> tuple[ndarray]:
        if x.dtype == exponent.dtype and x.dtype.kind == "f":
            return (np.asarray(x**exponent),)
        return (np.asarray(x.astype(np.float64) ** exponent).astype(x.dtype),)


class Softsign(OpRun):
    """onnx.reference fails on a scalar."""

    def _run(self, x: ndarray) -> tuple[ndarray]:
        return (np.asarray(x / (1 + abs(x))),)


class Erf(OpRun):
    """onnx.reference rounds a float64 to float32 here, and so in Gelu."""

    def _run(self, x: ndarray) -> tuple[ndarray]:
        return (torch.tensor(x, device="cpu").erf().numpy().astype(x.dtype),)


class DequantizeLinear(OpRun):
    """onnx.reference has none before opset 19."""

    def _run(
        self, x: ndarray, scale: ndarray, zero: ndarray | None = None, **attributes: Any
    ) -> tuple[ndarray]:
        def spread(w: ndarray) -> ndarray:
            axis, block = attributes["axis"], attributes.get("block_size")
            if block:
                return w.take(np.arange(x.shape[axis]) // block, axis)
            return w.reshape(-1, *[1] * len(x.shape[axis:][1:])) if w.size > 1 else w.reshape(())

        steps = x.astype(np.float64) - (0 if zero is None else spread(zero.astype(np.float64)))
        y = np.asarray(steps.astype(np.float32) * spread(scale.astype(np.float32)))
        wanted = attributes.get("output_dtype")
        return (y.astype(tensor_dtype_to_np_dtype(wanted) if wanted else scale.dtype),)


class ReduceSum(OpRun):
    """numpy sums pairwise only along the last axis. Along another, a long sum drifts."""

    def _run(self, x: ndarray, axes: Any = None, **attributes: Any) -> tuple[ndarray]:
        axes = [] if axes is None else np.ravel(axes).tolist()
        if not axes and not attributes["noop_with_empty_axes"]:
            axes = range(x.ndim)
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        kept = moved.shape[: x.ndim - len(axes)]
        rows = moved.reshape(*kept, int(np.prod(moved.shape[len(kept) :])))
        y = np.asarray(self._of_rows(np.ascontiguousarray(rows))).astype(x.dtype)
        return (np.expand_dims(y, tuple(axes)) if attributes["keepdims"] else y,)

    def _of_rows(self, rows: ndarray) -> ndarray:
        return rows.sum(-1)


class ReduceMean(ReduceSum):
    def _of_rows(self, rows: ndarray) -> ndarray:
        """The standard leaves the mean of nothing open, and onnxruntime gives 0."""
        return rows.sum(-1) / max(rows.shape[-1], 1)


class ReduceLogSumExp(ReduceSum):
    def _of_rows(self, rows: ndarray) -> ndarray:
        return np.logaddexp.reduce(rows.astype(np.float64), -1)


class LayerNormalization(OpRun):
    """onnx.reference rounds a float64 to float32 here."""

    def _run(
        self, x: ndarray, scale: ndarray, bias: ndarray | int = 0, **attributes: Any
    ) -> tuple[ndarray, ...]:
        mean = x.mean(_axes_from(attributes["axis"], x), keepdims=True)
        inverse = _inverse_root_mean_square(x - mean, attributes)
        return ((x - mean) * inverse * scale + bias).astype(x.dtype), mean, inverse


class RMSNormalization(OpRun):
    """onnx.reference rounds a float64 to float32 here."""

    def _run(self, x: ndarray, scale: ndarray, **attributes: Any) -> tuple[ndarray]:
        return ((x * _inverse_root_mean_square(x, attributes) * scale).astype(scale.dtype),)


class Softmax(OpRun):
    """onnx.reference gives every opset the meaning of opset 13."""

    def _run(self, x: ndarray, axis: int) -> tuple[ndarray]:
        if self.run_params["opsets"][self.onnx_node.domain] >= 13:
            return (self._along(x, axis),)
        leading = x.shape[: axis if self.onnx_node.attribute else 1]
        return (self._along(x.reshape(*leading, -1), -1).reshape(x.shape),)

    def _along(self, x: ndarray, axis: int) -> ndarray:
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)


class LogSoftmax(Softmax):
    def _along(self, x: ndarray, axis: int) -> ndarray:
        lowered = x - x.max(axis, keepdims=True)
        return lowered - np.log(np.exp(lowered).sum(axis, keepdims=True))


class Hardmax(Softmax):
    def _along(self, x: ndarray, axis: int) -> ndarray:
        y = np.zeros_like(x)
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
        return y


def _axes_from(first: int, x: ndarray) -> tuple[int, ...]:
    return tuple(range(x.ndim)[first:])


def _inverse_root_mean_square(x: ndarray, attributes: dict[str, Any]) -> ndarray:
    mean = np.square(x).mean(_axes_from(attributes["axis"], x), keepdims=True)
    return 1 / np.sqrt(mean + attributes["epsilon"])


MENDED_OPS = [
    *RECURRENT_OPS,
    *SPATIAL_OPS,
    *TIED_OPS,
    *(BatchNormalization, GroupNormalization, LayerNormalization, RMSNormalization),
    *(DequantizeLinear, Erf, OneHot, Pow, Range, Slice, Softsign, Squeeze, Unsqueeze),
    *(Hardmax, LogSoftmax, ReduceLogSumExp, ReduceMean, ReduceSum, Softmax),
]
