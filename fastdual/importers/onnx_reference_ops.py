"""Ops that onnx.reference gets wrong, written again from the standard. Their names are the ops'.

They share no code with the lowerings, since a check compares the two.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy import ndarray
from onnx.reference.op_run import OpRun

_SAME = ("SAME_UPPER", "SAME_LOWER")


class BatchNormalization(OpRun):
    """Before opset 14, onnx.reference blends the batch's own statistics in."""

    def _run(self, x: ndarray, *parameters: ndarray, **attributes: Any) -> tuple[ndarray]:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        y = (x - mean) / np.sqrt(variance + attributes["epsilon"]) * scale + bias
        return (y.astype(x.dtype),)


class Squeeze(OpRun):
    """Before opset 13, onnx.reference takes the axes one by one, which shifts the later ones."""

    def _run(self, x: ndarray, axes: Any = None) -> tuple[ndarray]:
        return (x.squeeze(None if axes is None else tuple(np.ravel(axes)) or None),)


class Unsqueeze(OpRun):
    """It has the fault of Squeeze."""

    def _run(self, x: ndarray, axes: Any) -> tuple[ndarray]:
        return (np.expand_dims(x, tuple(np.ravel(axes))),)


class ConvTranspose(OpRun):
    """onnx.reference fails on groups, and on `output_shape` without `auto_pad`."""

    def _run(
        self, x: ndarray, w: ndarray, bias: ndarray | None = None, **attributes: Any
    ) -> tuple[ndarray]:
        groups, lengths, kernel = attributes["group"], np.array(x.shape[2:]), np.array(w.shape[2:])
        rank = len(kernel)
        stride, dilation, before, after = _geometry(attributes, rank)
        full = (lengths - 1) * stride + (kernel - 1) * dilation + 1
        full += attributes["output_padding"] or 0
        wanted = full - before - after
        if attributes["output_shape"]:
            wanted = np.array(attributes["output_shape"][-rank:])
            before = _before(full - wanted, attributes["auto_pad"])
        elif attributes["auto_pad"] in _SAME:
            wanted = np.minimum(lengths * stride, full)
            before = _before(full - wanted, attributes["auto_pad"])
        x = x.reshape(len(x), groups, -1, *lengths)
        w = w.reshape(groups, -1, *w.shape[1:])
        y = np.zeros((len(x), groups, w.shape[2], *np.maximum(full, wanted)), x.dtype)
        for tap in np.ndindex(*kernel):
            y[_every(dilation * tap, stride, lengths)] += np.einsum(
                "ngi...,gio->ngo...", x, w[..., *tap]
            )
        y = y[_every(before, np.ones_like(stride), wanted)].reshape(len(x), -1, *wanted)
        return (y if bias is None else y + bias.reshape(-1, *[1] * rank),)


class AveragePool(OpRun):
    """onnx.reference disagrees with onnxruntime on some paddings, and loops over entries."""

    def _run(self, x: ndarray, **attributes: Any) -> tuple[ndarray]:
        counted = _taps(np.ones_like(x[:1, :1]), attributes, attributes["count_include_pad"], 0)
        return (reduce(np.add, _taps(x, attributes, 0, 0)) / reduce(np.add, counted),)


class MaxPool(OpRun):
    """It has the faults of AveragePool."""

    def _run(self, x: ndarray, **attributes: Any) -> tuple[ndarray]:
        return (reduce(np.maximum, _taps(x, attributes, -np.inf, -np.inf)),)


class Erf(OpRun):
    """onnx.reference rounds a float64 to float32 here, and so in Gelu."""

    def _run(self, x: ndarray) -> tuple[ndarray]:
        return (np.vectorize(math.erf, otypes=[x.dtype])(x),)


class LayerNormalization(OpRun):
    """It has the fault of Erf."""

    def _run(
        self, x: ndarray, scale: ndarray, bias: ndarray | int = 0, **attributes: Any
    ) -> tuple[ndarray, ...]:
        mean = _widened(x).mean(_axes_from(attributes["axis"], x), keepdims=True)
        inverse = _inverse_root_mean_square(x - mean, attributes)
        return ((x - mean) * inverse * scale + bias).astype(x.dtype), mean, inverse


class RMSNormalization(OpRun):
    """It has the fault of Erf."""

    def _run(self, x: ndarray, scale: ndarray, **attributes: Any) -> tuple[ndarray]:
        return ((x * _inverse_root_mean_square(x, attributes) * scale).astype(scale.dtype),)


class Softmax(OpRun):
    """onnx.reference gives every opset the meaning of opset 13."""

    def _run(self, x: ndarray, axis: int) -> tuple[ndarray]:
        axes: tuple[int, ...] = (axis,)
        if self.run_params["opsets"][self.onnx_node.domain] < 13:
            axes = _axes_from(axis if self.onnx_node.attribute else 1, x)
        powers = np.exp(x - x.max(axes, keepdims=True))
        return (powers / powers.sum(axes, keepdims=True),)


def _axes_from(first: int, x: ndarray) -> tuple[int, ...]:
    return tuple(range(x.ndim)[first:])


def _widened(x: ndarray) -> ndarray:
    return x.astype(np.promote_types(x.dtype, np.float32))


def _inverse_root_mean_square(x: ndarray, attributes: dict[str, Any]) -> ndarray:
    mean = np.square(_widened(x)).mean(_axes_from(attributes["axis"], x), keepdims=True)
    return 1 / np.sqrt(mean + attributes["epsilon"])


def _taps(x: ndarray, attributes: dict[str, Any], fill: float, beyond: float) -> Iterator[ndarray]:
    """What each place of a pooling kernel sees. With `ceil_mode` it may reach beyond the pads."""
    lengths, kernel = np.array(x.shape[2:]), np.array(attributes["kernel_shape"])
    stride, dilation, before, after = _geometry(attributes, len(kernel))
    reach = (kernel - 1) * dilation + 1
    if attributes["auto_pad"] in _SAME:
        steps = np.ceil(lengths / stride).astype(int) - 1
        total = np.maximum(steps * stride + reach - lengths, 0)
        before = _before(total, attributes["auto_pad"])
        after = total - before
    rounded = np.ceil if attributes["ceil_mode"] else np.floor
    windows = rounded((before + lengths + after - reach) / stride).astype(int) + 1
    if attributes["ceil_mode"]:
        windows -= (windows - 1) * stride >= before + lengths
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    x = np.pad(x, [(0, 0), (0, 0), *((0, step) for step in stride)], constant_values=beyond)
    return (x[_every(dilation * tap, stride, windows)] for tap in np.ndindex(*kernel))


def _geometry(attributes: dict[str, Any], rank: int) -> tuple[ndarray, ...]:
    """The stride, the dilation, and the padding before and after, of each axis."""
    stride, dilation = (np.array(attributes[key] or [1] * rank) for key in ("strides", "dilations"))
    return stride, dilation, *np.reshape(attributes["pads"] or [0] * 2 * rank, (2, rank))


def _before(total: ndarray, auto_pad: str) -> ndarray:
    return np.maximum(total + (auto_pad != "SAME_UPPER"), 0) // 2


def _every(start: ndarray, step: ndarray, count: ndarray) -> Any:
    """An index that takes `count` entries from each of the last axes."""
    return ..., *map(slice, start, start + (count - 1) * step + 1, step)


MENDED_OPS = [
    AveragePool,
    BatchNormalization,
    ConvTranspose,
    Erf,
    LayerNormalization,
    MaxPool,
    RMSNormalization,
    Softmax,
    Squeeze,
    Unsqueeze,
]
