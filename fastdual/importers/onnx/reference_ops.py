"""Ops that onnx.reference gets wrong, written again from the standard.

They share no code with the lowerings, since a check compares the two. Each raises
NotImplementedError for a form that it does not know, or on which runtimes differ.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from fastdual.importers.onnx.reference_recurrent import Loop, recurrence
from fastdual.importers.onnx.reference_spatial import SPATIAL_FUNCTIONS, GridSample, RoiAlign

Function = Callable[..., Any]

_NUDGE = 2**-21  # a few roundings of float32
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


def _rounding_once(run: Function, *operands: Any, **options: Any) -> Any:
    if not any(_is_half(x) for x in operands):
        return run(*operands, **options)
    dtype = next(x.dtype for x in operands if x is not None and "float" in x.dtype.name)
    results = run(*(x.astype(np.float32) if _is_half(x) else x for x in operands), **options)
    return tuple(y.astype(dtype) if y.dtype == np.float32 else y for y in results)


def _is_half(x: Any) -> bool:
    return isinstance(x, ndarray | np.generic) and x.itemsize == 2 and x.dtype.name in _HALVES


def _batch_norm(op: OpRun, x: ndarray, *parameters: ndarray, **attributes: Any) -> ndarray:
    """Before opset 14, onnx.reference blends the batch's own statistics in."""
    if attributes.get("training_mode") or any(op.onnx_node.output[1:]):
        raise NotImplementedError("training mode")
    if not attributes.get("spatial", 1):
        raise NotImplementedError("spatial=0")
    scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
    return ((x - mean) / np.sqrt(variance + attributes["epsilon"]) * scale + bias).astype(x.dtype)


def _group_norm(_: OpRun, x: ndarray, scale: ndarray, bias: ndarray, **attributes: Any) -> ndarray:
    """onnx.reference needs the operands' types beforehand. Before opset 21 weights go by group."""
    groups = x.reshape(len(x), attributes["num_groups"], -1)
    deviation = np.sqrt(groups.var(2, keepdims=True) + attributes["epsilon"])
    unit = ((groups - groups.mean(2, keepdims=True)) / deviation).reshape(len(x), len(scale), -1)
    return (unit * scale[:, None] + bias[:, None]).reshape(x.shape)


def _layer_norm(
    _: OpRun, x: ndarray, scale: ndarray, bias: ndarray | int = 0, **attributes: Any
) -> tuple[ndarray, ...]:
    mean = x.mean(tuple(range(x.ndim)[attributes["axis"] :]), keepdims=True)
    inverse = _inverse_root_mean_square(x - mean, **attributes)
    return ((x - mean) * inverse * scale + bias).astype(x.dtype), mean, inverse


def _rms_norm(_: OpRun, x: ndarray, scale: ndarray, **attributes: Any) -> ndarray:
    return (x * _inverse_root_mean_square(x, **attributes) * scale).astype(scale.dtype)


def _inverse_root_mean_square(x: ndarray, axis: int, epsilon: float, **_: Any) -> ndarray:
    return 1 / np.sqrt(np.square(x).mean(tuple(range(x.ndim)[axis:]), keepdims=True) + epsilon)


def _slice(
    _: OpRun, x: ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> ndarray:
    """Going backwards, onnx.reference does not move a start before the first entry onto it."""
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise NotImplementedError("going backwards to the largest integer")
        index[axis] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
    return x[tuple(index)]


def _squeeze(_: OpRun, x: ndarray, axes: Any = None) -> ndarray:
    return x.squeeze(None if axes is None else tuple(np.ravel(axes)) or None)


def _one_hot(_: OpRun, indices: ndarray, depth: ndarray, values: ndarray, axis: int) -> ndarray:
    """onnx.reference does not truncate floating-point indices and depths."""
    places, count = indices.astype(np.int64)[..., None], int(depth.item())
    hot = (places == np.arange(count)) | (places == np.arange(-count, 0))
    return np.moveaxis(values[hot.astype(int)], -1, axis)


def _range(op: OpRun, start: ndarray, limit: ndarray, delta: ndarray, **_: Any) -> ndarray:
    """onnxruntime divides in float64 for the count, and then adds up the steps."""
    count = max(int(np.ceil(float(limit.item() - start.item()) / delta.item())), 0)
    steps = np.full(count, delta.item(), start.dtype)
    steps[:1] = start
    return steps.cumsum(dtype=start.dtype)


def _power(_: OpRun, x: ndarray, exponent: ndarray) -> ndarray:
    """onnx.reference fails on negative powers of integers. Mixed types meet in float64."""
    if x.dtype == exponent.dtype and x.dtype.kind == "f":
        return x**exponent
    return (x.astype(np.float64) ** exponent).astype(x.dtype)


def _dequantize(
    _: OpRun, x: ndarray, scale: ndarray, zero: ndarray | None = None, **attributes: Any
) -> ndarray:
    """onnx.reference has none before opset 19."""

    def spread(w: ndarray) -> ndarray:
        axis, block = attributes["axis"], attributes.get("block_size")
        if block:
            return w.take(np.arange(x.shape[axis]) // block, axis)
        return w.reshape(-1, *[1] * len(x.shape[axis:][1:])) if w.size > 1 else w.reshape(())

    steps = x.astype(np.float64) - (0 if zero is None else spread(zero.astype(np.float64)))
    y = np.asarray(steps.astype(np.float32) * spread(scale.astype(np.float32)))
    wanted = attributes.get("output_dtype")
    return y.astype(tensor_dtype_to_np_dtype(wanted) if wanted else scale.dtype)


def _reduce(
    of_rows: Function, _: OpRun, x: ndarray, axes: Any = None, **attributes: Any
) -> ndarray:
    """numpy sums pairwise only along the last axis. Along another, a long sum drifts."""
    axes = [] if axes is None else np.ravel(axes).tolist()
    if not axes and not attributes["noop_with_empty_axes"]:
        axes = range(x.ndim)
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    kept = moved.shape[: x.ndim - len(axes)]
    rows = moved.reshape(*kept, int(np.prod(moved.shape[len(kept) :])))
    y = np.asarray(of_rows(np.ascontiguousarray(rows))).astype(x.dtype)
    return np.expand_dims(y, tuple(axes)) if attributes["keepdims"] else y


def _along_axis(function: Function, op: OpRun, x: ndarray, axis: int) -> ndarray:
    """onnx.reference gives every opset the meaning of opset 13."""
    if op.run_params["opsets"][op.onnx_node.domain] >= 13:
        return function(x, axis)
    leading = x.shape[: axis if op.onnx_node.attribute else 1]
    return function(x.reshape(*leading, -1), -1).reshape(x.shape)


def _hardmax(x: ndarray, axis: int) -> ndarray:
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _in_torch(function: Function, x: ndarray, *arguments: Any) -> ndarray:
    return function(torch.from_numpy(np.array(x)), *arguments).numpy().astype(x.dtype)


# Each takes the running op, its operands and its attributes.
_FUNCTIONS: dict[str, Function] = {
    **SPATIAL_FUNCTIONS,
    **dict.fromkeys(("GRU", "LSTM", "RNN"), recurrence),
    "BatchNormalization": _batch_norm,
    "DequantizeLinear": _dequantize,
    "GroupNormalization": _group_norm,
    "OneHot": _one_hot,
    "Pow": _power,
    "Range": _range,
    "Slice": _slice,
    # onnx.reference rounds a float64 to float32 in these, and so in Gelu.
    "Erf": lambda _, x: _in_torch(torch.erf, x),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "Hardmax": partial(_along_axis, _hardmax),
    "LogSoftmax": partial(_along_axis, partial(_in_torch, torch.log_softmax)),
    "Softmax": partial(_along_axis, partial(_in_torch, torch.softmax)),
    "ReduceLogSumExp": partial(_reduce, lambda rows: np.logaddexp.reduce(rows.astype(float), -1)),
    # The standard leaves the mean of nothing open, and onnxruntime gives 0.
    "ReduceMean": partial(_reduce, lambda rows: rows.sum(-1) / max(rows.shape[-1], 1)),
    "ReduceSum": partial(_reduce, lambda rows: rows.sum(-1)),
    "Softsign": lambda _, x: x / (1 + abs(x)),  # onnx.reference fails on a scalar.
    # Before opset 13, onnx.reference takes the axes one by one, which shifts the later ones.
    "Squeeze": _squeeze,
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}
# These round or compare inside, at thresholds that the operands in these places set.
_TIED = {
    "MelWeightMatrix": (3, 4),  # the lowest and the highest frequency
    "NonMaxSuppression": (3,),  # the largest overlap
    "QLinearConv": (6,),  # the result's scale
    "QLinearMatMul": (6,),
}


def _away_from_ties(run: Function, places: Any, op: OpRun, *given: Any, **named: Any) -> Any:
    """The result, if it stays the same when the operand at each of `places` moves a little."""
    (result,) = run(op, *given, **named)
    for place, factor in product(places, (1 - _NUDGE, 1 + _NUDGE)):
        if place < len(given) and given[place] is not None:
            moved = np.asarray(given[place].astype(np.float32) * np.float32(factor))
            (other,) = run(op, *given[:place], moved, *given[place + 1 :], **named)
            if not np.array_equal(result, other):
                raise NotImplementedError(
                    "a value within rounding of a tie, on which runtimes differ"
                )
    return result


def op_class(name: str, function: Function, base: type = OpRun, **members: Any) -> type:
    """`function` in the form in which onnx.reference takes the op `name`."""

    def run(op: OpRun, *operands: Any, **attributes: Any) -> tuple[ndarray, ...]:
        results = function(op, *operands, **attributes)
        return results if isinstance(results, tuple) else (np.asarray(results),)

    return type(name, (base,), {"_run": run, **members})


MENDED_OPS = [GridSample, Loop, RoiAlign, *(op_class(name, f) for name, f in _FUNCTIONS.items())]
# The standard has no Erfc, but Keras writes one.
MENDED_OPS.append(op_class("Erfc", lambda _, x: _in_torch(torch.erfc, x), op_schema=None))
for name, places in _TIED.items():
    stock = load_op("", name)
    MENDED_OPS.append(op_class(name, partial(_away_from_ties, stock._run, places), stock))
