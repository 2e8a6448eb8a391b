"""ONNX ops as layers. No two weights are ever combined, so nothing is folded or rounded.

An op's parameters are its inputs and then its attributes, so an unknown attribute is refused.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from exact.proof.layers import ZERO
from exact.proof.steps import Ints, Steps, Value, constant, ints, padded, require, windows_of

_OUTSIDE = -2  # the padding of a max-pool, which is no 0


class Ops(Steps):
    def Constant(self, *, value: ArrayLike) -> Value:
        return constant(value)

    def Relu(self, x: Value, *, name: str) -> Value:
        return self.relu(x, name)

    def MaxPool(
        self, x: Value, *, name: str, ceil_mode: int = 0, storage_order: int = 0, **window: Any
    ) -> Value:
        """max(a, b) = b + relu(a − b), of each window's halves, until one entry is left."""
        require(not ceil_mode, "ceil_mode")
        x = self.in_layer(x)
        at = np.moveaxis(windows_of(x.at, _OUTSIDE, **window), -2, 1)
        require(bool((at != _OUTSIDE).any(-1).all()), "a window that holds only padding")
        # Padding never counts, so another entry of the window stands in for it.
        y = Value(x.layer, np.where(at == _OUTSIDE, at.max(-1, keepdims=True), at))
        while (count := y.at.shape[-1]) > 1:
            half = (count + 1) // 2
            a, b = Value(y.layer, y.at[..., :half]), Value(y.layer, y.at[..., -half:])
            y = self.Add(b, self.relu(self.Sub(a, b), f"{name}/{count}"))
        return y.moved(np.squeeze, -1)

    def Add(self, a: Value, b: Value) -> Value:
        return self.combine((a, 1), (b, 1))

    def Sub(self, a: Value, b: Value) -> Value:
        return self.combine((a, 1), (b, -1))

    def Neg(self, x: Value) -> Value:
        return self.combine((x, -1))

    def Mul(self, a: Value, b: Value) -> Value:
        return self.combine((b, a.data) if a.is_constant else (a, b.data))

    def Div(self, a: Value, b: Value) -> Value:
        require(not a.is_constant, "a division of constants")  # of integers, it truncates
        return self.combine((a, 1 / b.data))

    def MatMul(self, a: Value, b: Value) -> Value:
        if b.is_constant:
            if b.at.ndim == 1:
                return self.product(a, b.data[None]).moved(np.squeeze, -1)
            return self.product(a, b.data.T)
        require(b.at.ndim <= 2, "a weight on the left of a stack of matrices")
        return self.product(b.moved(np.transpose), a.data).moved(np.transpose)

    def Gemm(
        self, a: Value, b: Value, c: Value | None = None,
        *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0,
    ) -> Value:  # fmt: skip
        a, b = (x.moved(np.transpose) if flag else x for x, flag in ((a, transA), (b, transB)))
        return self.combine((self.MatMul(a, b), alpha), *([(c, beta)] if c else []))

    def Conv(
        self, x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any
    ) -> Value:
        x, weight = self.in_layer(x), w.data
        windows = windows_of(x.at, **{**window, "kernel_shape": weight.shape[2:]})
        rows = windows.reshape(*windows.shape[: x.at.ndim - 1], group, -1)
        blocks = weight.reshape(group, len(weight) // group, -1)
        parts = [self.product(Value(x.layer, rows[..., g, :]), blocks[g]) for g in range(group)]
        y = self.Concat(*parts, axis=-1) if group > 1 else parts[0]
        return (self.Add(y, b) if b else y).moved(np.moveaxis, -1, 1)

    def ConvTranspose(
        self, x: Value, w: Value, b: Value | None = None, *, group: int = 1, strides: Ints = (),
        pads: Ints = (), dilations: Ints = (), output_padding: Ints = (), kernel_shape: Ints = (),
        auto_pad: bytes = b"NOTSET",
    ) -> Value:  # fmt: skip
        """A convolution with the mirrored kernel, of x with zeros between its entries."""
        require(auto_pad == b"NOTSET", "auto_pad")
        x, kernel = self.in_layer(x), w.data.shape[2:]
        rank, at = len(kernel), x.at
        for axis, stride in enumerate(strides, 2):
            widths = [(0, 0)] * (axis + 1) + [(0, stride - 1)] + [(0, 0)] * (at.ndim - axis - 1)
            spread = padded(np.expand_dims(at, axis + 1), widths)
            spread = spread.reshape(*at.shape[:axis], -1, *at.shape[axis + 1 :])
            at = spread.take(range(spread.shape[axis] - stride + 1), axis)
        reach = (np.array(kernel) - 1) * (dilations or 1)
        before, after = reach - np.reshape(pads or [0] * 2 * rank, (2, rank))
        pads = [*before, *(after + (output_padding or 0))]
        blocks = w.data.reshape(group, -1, *w.data.shape[1:]).swapaxes(1, 2)
        mirrored = np.flip(blocks.reshape(-1, *blocks.shape[2:]), tuple(range(2, 2 + rank)))
        return self.Conv(
            Value(x.layer, at), constant(mirrored), b, group=group, pads=pads, dilations=dilations
        )

    def AveragePool(
        self, x: Value, *, count_include_pad: int = 0, ceil_mode: int = 0, **window: Any
    ) -> Value:
        require(not ceil_mode, "ceil_mode")
        x = self.in_layer(x)
        windows, inside = windows_of(x.at, **window), windows_of(0 * x.at, **window) == 0
        sums = self.product(Value(x.layer, windows), np.ones((1, windows.shape[-1])))
        counts = (inside | bool(count_include_pad)).sum(-1, keepdims=True)
        return self.combine((sums, 1 / counts)).moved(np.squeeze, -1).moved(np.moveaxis, -1, 1)

    def GlobalAveragePool(self, x: Value) -> Value:
        return self.AveragePool(x, kernel_shape=x.at.shape[2:])

    def ReduceMean(
        self, x: Value, axes: Value | Ints, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        axes = ints(axes)
        require(len(axes) > 0, "a mean with no axes")
        at = np.moveaxis(x.at, axes, range(-len(axes), 0))
        rows = at.reshape(*at.shape[: -len(axes)], -1)
        sums = self.product(Value(x.layer, rows), np.ones((1, rows.shape[-1])))
        mean = self.combine((sums, 1 / rows.shape[-1])).moved(np.squeeze, -1)
        return self.Unsqueeze(mean, axes) if keepdims else mean

    def BatchNormalization(
        self, x: Value, scale: Value, bias: Value, mean: Value, variance: Value,
        *, epsilon: float = float(np.float32(1e-5)), momentum: float = 0, training_mode: int = 0,
    ) -> Value:  # fmt: skip
        require(not training_mode, "training_mode")
        centred = self.Sub(x.moved(np.moveaxis, 1, -1), mean)
        unit = self.combine((centred, 1 / np.sqrt(variance.data + epsilon)))
        return self.combine((unit, scale.data), (bias, 1)).moved(np.moveaxis, -1, 1)

    def Concat(self, *parts: Value, axis: int) -> Value:
        if all(part.is_constant for part in parts):
            return constant(np.concatenate([part.data for part in parts], axis))
        parts = tuple(map(self.in_layer, parts))
        alone = (
            np.concatenate([y.at if j == i else 0 * y.at + ZERO for j, y in enumerate(parts)], axis)
            for i in range(len(parts))
        )
        return self.combine(*((Value(x.layer, at), 1) for x, at in zip(parts, alone, strict=True)))

    def Identity(self, x: Value) -> Value:
        return x

    def Shape(self, x: Value, *, start: int = 0, end: int | None = None) -> Value:
        return constant(x.at.shape[start:end])

    def Flatten(self, x: Value, *, axis: int = 1) -> Value:
        return x.moved(np.reshape, (math.prod(x.at.shape[:axis]), -1))

    def Reshape(self, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
        lengths = enumerate(ints(shape))
        return x.moved(np.reshape, [n if n or allowzero else x.at.shape[i] for i, n in lengths])

    def Transpose(self, x: Value, *, perm: Ints | None = None) -> Value:
        return x.moved(np.transpose, perm)

    def Squeeze(self, x: Value, axes: Value | Ints | None = None) -> Value:
        # onnxruntime then drops every axis of length 1, and the shape inference of onnx none.
        require(axes is None or len(ints(axes)) > 0, "an empty list of axes")
        return x.moved(np.squeeze, None if axes is None else tuple(ints(axes)))

    def Unsqueeze(self, x: Value, axes: Value | Ints) -> Value:
        return x.moved(np.expand_dims, tuple(ints(axes)))

    def Gather(self, x: Value, indices: Value, *, axis: int = 0) -> Value:
        return x.moved(np.take, indices.data.astype(np.intp), axis)

    def Slice(
        self, x: Value, starts: Value | Ints, ends: Value | Ints,
        axes: Value | Ints | None = None, steps: Value | None = None,
    ) -> Value:  # fmt: skip
        count, cuts = len(ints(starts)), [slice(None)] * x.at.ndim
        given = axes or range(count), starts, ends, steps or [1] * count
        for axis, start, end, step in zip(*map(ints, given), strict=True):
            # Backwards, ONNX clamps a start before the first entry, and Python does not.
            cuts[axis] = slice(max(start, -x.at.shape[axis]), end, step)
        return Value(x.layer, x.at[tuple(cuts)])

    def Pad(
        self, x: Value, pads: Value | Ints, value: Value | float | None = None,
        *, mode: bytes = b"constant",
    ) -> Value:  # fmt: skip
        fill = value.data.item() if isinstance(value, Value) else value
        require(mode == b"constant" and not fill, "padding with anything but 0")
        widths = np.reshape(ints(pads), (2, x.at.ndim)).T
        x = self.in_layer(x)
        return Value(x.layer, padded(x.at, widths))
