"""ONNX ops as layers. No two weights are ever combined, so nothing is folded or rounded.

An op's parameters are its inputs and then its attributes, so an unknown attribute is refused.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from exact.proof.layers import LARGEST, ZERO, Array, Indices, Layer, Leaf, Relu, Sum, Term

Ints = Sequence[int]


class Value(NamedTuple):
    """A tensor: for each of its entries, the position in a layer. Moving entries adds no layer."""

    layer: int
    at: Indices

    def moved(self, move: Callable[..., Indices], *arguments: Any) -> "Value":
        return Value(self.layer, np.asarray(move(self.at, *arguments)))


class Ops:
    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def _add(self, layer: Layer, shape: Ints) -> Value:
        self.layers.append(layer)
        return Value(len(self.layers) - 1, np.arange(math.prod(shape)).reshape(shape))

    def _data(self, x: Value) -> Array:
        leaf = self.layers[x.layer]
        _require(x.layer > 0 and isinstance(leaf, Leaf), "an operand that is not a stored constant")
        assert isinstance(leaf, Leaf)
        return np.append(leaf.values, 0)[x.at]

    def _ints(self, x: Value | Ints) -> list[int]:
        return [int(n) for n in np.ravel(self._data(x) if isinstance(x, Value) else x)]

    def combine(self, *parts: tuple[Value, ArrayLike]) -> Value:
        """Σ scale ∘ value, with broadcasting."""
        shape = np.broadcast_shapes(*(np.broadcast(x.at, np.asarray(s)).shape for x, s in parts))
        spread = partial(np.broadcast_to, shape=shape)
        terms = (
            Term(x.layer, spread(x.at).reshape(-1, 1), np.ones((1, 1)), spread(_bounded(s)).ravel())
            for x, s in parts
        )
        return self._add(Sum(tuple(terms)), shape)

    def _product(self, x: Value, matrix: Array) -> Value:
        """x @ matrix along x's last axis."""
        _require(matrix.ndim == 2 and x.at.shape[-1] == len(matrix), "a weight of this shape")
        shape = *x.at.shape[:-1], matrix.shape[1]
        term = Term(x.layer, x.at.reshape(-1, len(matrix)), matrix, np.ones(math.prod(shape)))
        return self._add(Sum((term,)), shape)

    def _is_constant(self, x: Value) -> bool:
        return x.layer > 0 and isinstance(self.layers[x.layer], Leaf)

    def Constant(self, *, value: ArrayLike) -> Value:
        return self._add(Leaf(_bounded(value).ravel()), np.shape(value))

    def Relu(self, x: Value, *, name: str) -> Value:
        return self._add(Relu(name), self.combine((x, 1)).at.shape)

    def Add(self, a: Value, b: Value) -> Value:
        return self.combine((a, 1), (b, 1))

    def Sub(self, a: Value, b: Value) -> Value:
        return self.combine((a, 1), (b, -1))

    def Neg(self, x: Value) -> Value:
        return self.combine((x, -1))

    def Mul(self, a: Value, b: Value) -> Value:
        return self.combine((b, self._data(a)) if self._is_constant(a) else (a, self._data(b)))

    def Div(self, a: Value, b: Value) -> Value:
        _require(not self._is_constant(a), "a division of constants")  # of integers, it truncates
        return self.combine((a, 1 / self._data(b)))

    def MatMul(self, a: Value, b: Value) -> Value:
        if self._is_constant(b):
            return self._product(a, self._data(b))
        _require(b.at.ndim <= 2, "a weight on the left of a stack of matrices")
        return self._product(b.moved(np.transpose), self._data(a).T).moved(np.transpose)

    def Gemm(
        self, a: Value, b: Value, c: Value | None = None,
        *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0,
    ) -> Value:  # fmt: skip
        a, b = (x.moved(np.transpose) if flag else x for x, flag in ((a, transA), (b, transB)))
        return self.combine((self.MatMul(a, b), alpha), *([(c, beta)] if c else []))

    def Conv(
        self, x: Value, w: Value, b: Value | None = None, *, group: int = 1, **window: Any
    ) -> Value:
        weight = self._data(w)
        windows = _windows(x.at, **{**window, "kernel_shape": weight.shape[2:]})
        rows = windows.reshape(*windows.shape[: x.at.ndim - 1], group, -1)
        blocks = weight.reshape(group, len(weight) // group, -1)
        parts = (self._product(Value(x.layer, rows[..., g, :]), blocks[g].T) for g in range(group))
        y = self.Concat(*parts, axis=-1)
        return (self.Add(y, b) if b else y).moved(np.moveaxis, -1, 1)

    def AveragePool(
        self, x: Value, *, count_include_pad: int = 0, ceil_mode: int = 0, **window: Any
    ) -> Value:
        _require(not ceil_mode, "ceil_mode")
        windows, inside = _windows(x.at, **window), _windows(0 * x.at, **window) == 0
        sums = self._product(Value(x.layer, windows), np.ones((windows.shape[-1], 1)))
        counts = (inside | bool(count_include_pad)).sum(-1, keepdims=True)
        return self.combine((sums, 1 / counts)).moved(np.squeeze, -1).moved(np.moveaxis, -1, 1)

    def GlobalAveragePool(self, x: Value) -> Value:
        return self.AveragePool(x, kernel_shape=x.at.shape[2:])

    def ReduceMean(
        self, x: Value, axes: Value | Ints, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        axes = self._ints(axes)
        _require(len(axes) > 0, "a mean with no axes")
        at = np.moveaxis(x.at, axes, range(-len(axes), 0))
        rows = at.reshape(*at.shape[: -len(axes)], -1)
        sums = self._product(Value(x.layer, rows), np.ones((rows.shape[-1], 1)))
        mean = self.combine((sums, 1 / rows.shape[-1])).moved(np.squeeze, -1)
        return self.Unsqueeze(mean, axes) if keepdims else mean

    def BatchNormalization(
        self, x: Value, scale: Value, bias: Value, mean: Value, variance: Value,
        *, epsilon: float = float(np.float32(1e-5)), momentum: float = 0, training_mode: int = 0,
    ) -> Value:  # fmt: skip
        _require(not training_mode, "training_mode")
        centred = self.Sub(x.moved(np.moveaxis, 1, -1), mean)
        unit = self.combine((centred, 1 / np.sqrt(self._data(variance) + epsilon)))
        return self.combine((unit, self._data(scale)), (bias, 1)).moved(np.moveaxis, -1, 1)

    def Concat(self, *parts: Value, axis: int) -> Value:
        if all(map(self._is_constant, parts)):
            return self.Constant(value=np.concatenate([*map(self._data, parts)], axis))
        alone = (
            np.concatenate([y.at if j == i else 0 * y.at + ZERO for j, y in enumerate(parts)], axis)
            for i in range(len(parts))
        )
        return self.combine(*((Value(x.layer, at), 1) for x, at in zip(parts, alone, strict=True)))

    def Identity(self, x: Value) -> Value:
        return x

    def Shape(self, x: Value, *, start: int = 0, end: int | None = None) -> Value:
        return self.Constant(value=x.at.shape[start:end])

    def Flatten(self, x: Value, *, axis: int = 1) -> Value:
        return x.moved(np.reshape, (math.prod(x.at.shape[:axis]), -1))

    def Reshape(self, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
        lengths = enumerate(self._ints(shape))
        return x.moved(np.reshape, [n if n or allowzero else x.at.shape[i] for i, n in lengths])

    def Transpose(self, x: Value, *, perm: Ints | None = None) -> Value:
        return x.moved(np.transpose, perm)

    def Squeeze(self, x: Value, axes: Value | Ints | None = None) -> Value:
        # onnxruntime then drops every axis of length 1, and the shape inference of onnx none.
        _require(axes is None or len(self._ints(axes)) > 0, "an empty list of axes")
        return x.moved(np.squeeze, None if axes is None else tuple(self._ints(axes)))

    def Unsqueeze(self, x: Value, axes: Value | Ints) -> Value:
        return x.moved(np.expand_dims, tuple(self._ints(axes)))

    def Gather(self, x: Value, indices: Value, *, axis: int = 0) -> Value:
        return x.moved(np.take, self._data(indices).astype(np.intp), axis)

    def Pad(
        self, x: Value, pads: Value | Ints, value: Value | float | None = None,
        *, mode: bytes = b"constant",
    ) -> Value:  # fmt: skip
        fill = self._data(value).item() if isinstance(value, Value) else value
        _require(mode == b"constant" and not fill, "padding with anything but 0")
        widths = np.reshape(self._ints(pads), (2, x.at.ndim)).T
        return Value(x.layer, _padded(x.at, widths))


def _windows(
    at: Indices, *, kernel_shape: Ints, strides: Ints = (), pads: Ints = (), dilations: Ints = (),
    auto_pad: bytes = b"NOTSET",
) -> Indices:  # fmt: skip
    """(batch, channels, *space) as (batch, *output space, channels, entries of a window)."""
    _require(auto_pad == b"NOTSET" or (auto_pad == b"VALID" and not any(pads)), "auto_pad")
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    widths = [(0, 0), (0, 0), *np.reshape(pads or [0] * 2 * rank, (2, rank)).T]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel_shape, dilations, strict=True)]
    view = sliding_window_view(_padded(at, widths), spans, tuple(range(2, 2 + rank)))
    view = view[tuple(slice(None, None, step) for step in [1, 1, *strides, *dilations])]
    return np.moveaxis(view.reshape(*view.shape[:-rank], -1), 1, -2)


def _padded(at: Indices, widths: Any) -> Indices:
    """One flipped bit in a width could ask for all the memory that there is."""
    size = math.prod(n + int(a) + int(b) for n, (a, b) in zip(at.shape, widths, strict=True))
    _require(size <= max(1 << 18, 256 * at.size), f"padding {at.size} entries to {size}")
    return np.pad(at, widths, constant_values=ZERO)


def _bounded(numbers: ArrayLike) -> Array:
    _require(np.asarray(numbers).dtype.kind not in "cOSU", "a tensor that is not of real numbers")
    array = np.asarray(numbers).astype(np.float64)
    _require(bool((abs(array) <= LARGEST).all()), f"a number that is NaN or beyond {LARGEST:g}")
    return array


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)
