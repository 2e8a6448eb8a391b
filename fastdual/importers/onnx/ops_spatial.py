"""Lowerings of ONNX's convolution, pooling and padding."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from fastdual.graph.constants import literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, lowering, reductions, spatial
from fastdual.importers.lower.spatial import Padding, Window
from fastdual.importers.onnx.call import Call

_SAME = ("SAME_UPPER", "SAME_LOWER")
_DISPUTED = "which runtimes read differently (give explicit pads)"


def window_of(call: Call, kernel: Sequence[int], rank: int | None = None) -> Window:
    """With the pads that the node lists, which `auto_pad` may replace."""
    attributes, auto_pad = call.attributes, call.attributes.get("auto_pad", "")
    rank = rank or len(call.x.shape[2:])
    stride, dilation = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    if auto_pad not in ("", "NOTSET", "VALID", *_SAME):
        raise ValueError(f"auto_pad is '{auto_pad}'")
    pads = _pairs(attributes.get("pads", [0] * 2 * rank))
    if auto_pad == "VALID" and np.any(pads):
        raise ValueError("it has both pads and auto_pad")
    if {len(kernel), len(stride), len(dilation), len(pads)} != {rank}:
        raise ValueError(f"its input, strides, dilations and pads must all have {rank} axes")
    if min(*kernel, *stride, *dilation) < 1:
        raise ValueError("its kernel, strides and dilations must be positive")
    return Window(kernel, stride, pads, dilation)


def _padded(call: Call, window: Window) -> Window:
    if call.attributes["auto_pad"] not in _SAME:
        return window
    lengths = np.array(call.x.shape[2:])
    last_start = (lengths - 1) // window.stride * window.stride
    totals = last_start + _reach(window) - lengths
    if totals.min() < -1:
        raise UnsupportedError(f"auto_pad with a stride beyond the kernel, {_DISPUTED}")
    return window._replace(padding=_shared_out(call, totals))


def _cropped(call: Call, window: Window) -> Window:
    """With what a transposed convolution cuts off its output, less its output padding."""
    lengths, attributes, crop = np.array(call.x.shape[2:]), call.attributes, window.padding
    extra = attributes.get("output_padding", [0] * len(lengths))
    if attributes["auto_pad"] in _SAME or "output_shape" in attributes:
        full = (lengths - 1) * window.stride + _reach(window) + extra
        wanted = attributes.get("output_shape", lengths * window.stride)[-len(lengths) :]
        crop = _shared_out(call, full - wanted)
        if "output_shape" in attributes:
            extra = (extra + np.maximum(wanted - full, 0)).tolist()
    padding = [(before, after - more) for (before, after), more in zip(crop, extra, strict=True)]
    return window._replace(padding=padding)


def _reach(window: Window) -> np.ndarray:
    return np.multiply(window.dilation, np.subtract(window.kernel, 1)) + 1


def _shared_out(call: Call, totals: np.ndarray) -> Padding:
    """Half of each positive total for either end; `auto_pad` says which end gets an odd entry."""
    halves = [(total // 2, total - total // 2) for total in np.maximum(totals, 0).tolist()]
    return halves if call.attributes["auto_pad"] == "SAME_UPPER" else [(b, a) for a, b in halves]


def _pairs(pads: Sequence[int]) -> Padding:
    """ONNX lists all the amounts before, and then all the amounts after."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def conv(call: Call) -> Value:
    weight, bias, transposed = call.constant(1), call.optional(2), call.op == "ConvTranspose"
    window = window_of(call, weight.shape[2:])
    window = _cropped(call, window) if transposed else _padded(call, window)
    return spatial.convolve(call.x, weight, bias, window, call.attributes["group"], transposed)


def pool(call: Call) -> Value:
    if call.outputs > 1:
        raise UnsupportedError("the output Indices")
    window = window_of(call, call.attributes["kernel_shape"])
    if call.attributes["auto_pad"] in _SAME and max(window.dilation) > 1:
        raise UnsupportedError(f"auto_pad with dilations, {_DISPUTED}")
    window, ceil_mode = _padded(call, window), bool(call.attributes.get("ceil_mode"))
    if call.op == "MaxPool":
        return spatial.max_pool(call.x, window, ceil_mode)
    if call.op == "LpPool":
        total = partial(spatial.average_pool, window=window, ceil_mode=ceil_mode, divisor=1)
        return reductions.norm(call.x, call.attributes["p"], partial(total, count_padding=True))
    counted = bool(call.attributes.get("count_include_pad"))
    return spatial.average_pool(call.x, window, ceil_mode, counted)


def global_pool(over: Callable[..., Value], call: Call) -> Value:
    return over(call.x, range(2, len(call.x.shape)), keepdim=True)


def pad(call: Call) -> Value:
    x = call.x
    padding = [(0, 0)] * len(x.shape)
    axes = call.integers("axes", 3) or range(len(x.shape))
    for axis, amounts in zip(axes, _pairs(call.integers("pads", 1)), strict=True):
        padding[axis] = amounts
    mode = call.attributes["mode"]
    if mode == "constant":
        fill = call.optional(2) or literal(call.attributes.get("value", 0.0))
        return spatial.pad(x, padding, fill=fill if fill.example.any() else None)
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"its mode is '{mode}'")
    # ONNX crops first, and then pads as numpy does.
    cropped = spatial.pad(x, np.minimum(padding, 0).tolist())
    return lowering.rearrange(
        cropped, lambda z: torch.from_numpy(np.pad(z.numpy(), np.maximum(padding, 0), mode))
    )
