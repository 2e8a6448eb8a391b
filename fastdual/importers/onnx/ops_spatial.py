"""Lowerings of ONNX's convolution, pooling and padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fastdual.graph.constants import literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, lowering, spatial
from fastdual.importers.lower.spatial import Padding
from fastdual.importers.onnx.call import Call

_DISPUTED = "which runtimes read differently (give explicit pads)"


@dataclass(frozen=True)
class _Window:
    """How a kernel moves over the spatial axes. Each array has one entry for each axis."""

    lengths: np.ndarray
    stride: np.ndarray
    dilation: np.ndarray
    reach: np.ndarray
    pads: Padding
    auto_pad: str

    @property
    def same(self) -> bool:
        return self.auto_pad in ("SAME_UPPER", "SAME_LOWER")

    def shared_out(self, totals: np.ndarray) -> Padding:
        """Half of each total for either end; `auto_pad` says which end gets an odd entry."""
        halves = [(total // 2, total - total // 2) for total in totals.tolist()]
        return halves if self.auto_pad == "SAME_UPPER" else [(b, a) for a, b in halves]

    def padding(self) -> Padding:
        if not self.same:
            return self.pads
        last_start = (self.lengths - 1) // self.stride * self.stride
        totals = last_start + self.reach - self.lengths
        if totals.min() < -1:
            raise UnsupportedError(f"auto_pad with a stride beyond the kernel, {_DISPUTED}")
        return self.shared_out(np.maximum(totals, 0))


def _window(call: Call, kernel: Sequence[int]) -> _Window:
    rank, attributes = len(kernel), call.attributes
    stride, dilation = (attributes.get(name, [1] * rank) for name in ("strides", "dilations"))
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is '{auto_pad}'")
    pads = _pairs(attributes.get("pads", [0] * 2 * rank))
    if auto_pad == "VALID" and np.any(pads):
        raise ValueError("it has both pads and auto_pad")
    lengths = call.x.shape[2:]
    if {len(lengths), len(stride), len(dilation), len(pads)} != {rank}:
        raise ValueError(f"its input, strides, dilations and pads must all have {rank} axes")
    if min(*kernel, *stride, *dilation) < 1:
        raise ValueError("its kernel, strides and dilations must be positive")
    reach = np.multiply(dilation, np.subtract(kernel, 1)) + 1
    return _Window(np.array(lengths), np.array(stride), np.array(dilation), reach, pads, auto_pad)


def _pairs(pads: Sequence[int]) -> Padding:
    """ONNX lists all the amounts before, and then all the amounts after."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _convolve(call: Call, window: _Window, padding: Padding, transposed: bool) -> Value:
    return spatial.convolve(
        call.x,
        call.constant(1),
        call.optional(2),
        window.stride.tolist(),
        padding,
        window.dilation.tolist(),
        call.attributes["group"],
        transposed,
    )


def conv(call: Call) -> Value:
    window = _window(call, call.constant(1).shape[2:])
    return _convolve(call, window, window.padding(), transposed=False)


def conv_transpose(call: Call) -> Value:
    window = _window(call, call.constant(1).shape[2:])
    rank = len(window.lengths)
    extra = call.attributes.get("output_padding", [0] * rank)
    crop = window.pads
    if window.same or "output_shape" in call.attributes:
        full = (window.lengths - 1) * window.stride + window.reach + extra
        wanted = call.attributes.get("output_shape", window.lengths * window.stride)[-rank:]
        crop = window.shared_out(np.maximum(full - wanted, 0))
        if "output_shape" in call.attributes:
            extra = (extra + np.maximum(wanted - full, 0)).tolist()
    padding = [(before, after - more) for (before, after), more in zip(crop, extra, strict=True)]
    return _convolve(call, window, padding, transposed=True)


def _pool(call: Call, pool: Callable[..., Value]) -> Value:
    kernel, ceil_mode = call.attributes["kernel_shape"], bool(call.attributes.get("ceil_mode"))
    window = _window(call, kernel)
    if window.same and window.dilation.max() > 1:
        raise UnsupportedError(f"auto_pad with dilations, {_DISPUTED}")
    stride, dilation = window.stride.tolist(), window.dilation.tolist()
    return pool(call.x, kernel, stride, window.padding(), ceil_mode, dilation=dilation)


def max_pool(call: Call) -> Value:
    if call.outputs > 1:
        raise UnsupportedError("the output Indices")
    return _pool(call, spatial.max_pool)


def average_pool(call: Call) -> Value:
    counted = bool(call.attributes.get("count_include_pad"))
    return _pool(call, partial(spatial.average_pool, count_padding=counted))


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
