"""The few steps that every ONNX op is made of. No two weights are ever combined."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from exact.proof.layers import LARGEST, ZERO, Array, Indices, Input, Layer, Model, Relu, Sum, Term

Ints = Sequence[int]
STORED = -1  # in place of a constant's layer
SPARSE = 32  # A matrix is sparse if each line has at most one weight in so many entries.


class Value(NamedTuple):
    """A tensor: for each entry its position in a layer, or its value if it is a constant.

    So moving entries adds no layer.
    """

    layer: int
    at: np.ndarray

    @property
    def is_constant(self) -> bool:
        return self.layer == STORED

    @property
    def data(self) -> Array:
        require(self.is_constant, "an operand that is not a stored constant")
        return self.at

    def moved(self, move: Callable[..., np.ndarray], *arguments: Any) -> "Value":
        return Value(self.layer, np.asarray(move(self.at, *arguments)))


class Steps:
    def __init__(self, shape: Ints) -> None:
        self.neurons = math.prod(shape)
        self.layers: list[Layer] = [Input(np.arange(self.neurons))]
        self.input = Value(0, np.arange(self.neurons).reshape(shape))

    def model(self, output: Value, sha256: str) -> Model:
        self.combine((output.moved(np.ravel), 1), in_order=True)
        return Model(tuple(self.layers), self.input.at.size, output.at.size, sha256)

    def in_layer(self, x: Value) -> Value:
        return self.combine((x, 1)) if x.is_constant else x

    def combine(self, *parts: tuple[Value, ArrayLike], in_order: bool = False) -> Value:
        """Σ scale ∘ value, with broadcasting.

        The entries keep the order that they have in their first source. After a convolution,
        neighbours in the image are then neighbours in the layer.
        """
        shape = np.broadcast_shapes(*(np.broadcast(x.at, np.asarray(s)).shape for x, s in parts))
        order = np.arange(math.prod(shape))
        if not in_order and (first := next((x for x, _ in parts if not x.is_constant), None)):
            order = np.broadcast_to(first.at, shape).ravel().argsort(kind="stable")
        terms, bias, magnitude = [], np.zeros(len(order)), np.zeros(len(order))
        for x, factor in parts:
            at, scale = (np.broadcast_to(a, shape).ravel()[order] for a in (x.at, _bounded(factor)))
            if x.is_constant:
                bias, magnitude = bias + scale * at, magnitude + abs(scale * at)
            else:
                terms.append(
                    Term(x.layer, at[:, None], None, None if (scale == 1).all() else scale)
                )
        self.layers.append(Sum(tuple(terms), bias, magnitude))
        return Value(len(self.layers) - 1, order.argsort().reshape(shape))

    def product(self, x: Value, matrix: Array) -> Value:
        """x @ matrixᵀ along x's last axis."""
        require(matrix.ndim == 2 and x.at.shape[-1] == matrix.shape[1], "a weight of this shape")
        x, shape = self.in_layer(x), (*x.at.shape[:-1], len(matrix))
        if SPARSE * np.count_nonzero(matrix, axis=1).max() <= matrix.shape[1] and matrix.any():
            return self._sparse_product(x, matrix)
        term = Term(x.layer, x.at.reshape(-1, matrix.shape[1]), np.ascontiguousarray(matrix), None)
        zeros = np.zeros(math.prod(shape))
        self.layers.append(Sum((term,), zeros, zeros))
        return Value(len(self.layers) - 1, np.arange(len(zeros)).reshape(shape))

    def _sparse_product(self, x: Value, matrix: Array) -> Value:
        """A term for the first weight of each line, another for the second, and so on."""
        lines, columns = np.nonzero(matrix)
        rank, parts = np.arange(len(lines)) - lines.searchsorted(lines), []
        for own in (rank == k for k in range(rank.max() + 1)):
            at, scale = np.full((*x.at.shape[:-1], len(matrix)), ZERO), np.ones(len(matrix))
            at[..., lines[own]] = x.at[..., columns[own]]
            scale[lines[own]] = matrix[lines[own], columns[own]]
            parts.append((Value(x.layer, at), scale))
        return self.combine(*parts, in_order=True)

    def relu(self, x: Value, name: str) -> Value:
        source = self.layers[x.layer]
        whole = np.arange(len(source.bias if isinstance(source, Sum) else source.neurons))
        if x.is_constant or not np.array_equal(np.sort(x.at, axis=None), whole):
            x = self.combine((x, 1))
        self.layers.append(Relu(name, x.layer, self.neurons + x.at.argsort(axis=None)))
        self.neurons += x.at.size
        return Value(len(self.layers) - 1, x.at)


def constant(numbers: ArrayLike) -> Value:
    return Value(STORED, _bounded(numbers))


def ints(x: Value | Ints) -> list[int]:
    return [int(n) for n in np.ravel(x.data if isinstance(x, Value) else x)]


def windows_of(
    at: Indices, fill: int = ZERO, /, *, kernel_shape: Ints, strides: Ints = (), pads: Ints = (),
    dilations: Ints = (), auto_pad: bytes = b"NOTSET",
) -> Indices:  # fmt: skip
    """(batch, channels, *space) as (batch, *output space, channels, entries of a window)."""
    require(auto_pad == b"NOTSET" or (auto_pad == b"VALID" and not any(pads)), "auto_pad")
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    widths = [(0, 0), (0, 0), *np.reshape(pads or [0] * 2 * rank, (2, rank)).T]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel_shape, dilations, strict=True)]
    view = sliding_window_view(padded(at, widths, fill), spans, tuple(range(2, 2 + rank)))
    view = view[tuple(slice(None, None, step) for step in [1, 1, *strides, *dilations])]
    return np.moveaxis(view.reshape(*view.shape[:-rank], -1), 1, -2)


def padded(at: Indices, widths: Any, fill: int = ZERO) -> Indices:
    """One flipped bit in a width could ask for all the memory that there is."""
    size = math.prod(n + int(a) + int(b) for n, (a, b) in zip(at.shape, widths, strict=True))
    require(size <= max(1 << 18, 256 * at.size), f"padding {at.size} entries to {size}")
    return np.pad(at, widths, constant_values=fill)


def require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _bounded(numbers: ArrayLike) -> Array:
    require(np.asarray(numbers).dtype.kind not in "cOSU", "a tensor that is not of real numbers")
    array = np.asarray(numbers).astype(np.float64)
    require(bool((abs(array) <= LARGEST).all()), f"a number that is NaN or beyond {LARGEST:g}")
    return array
