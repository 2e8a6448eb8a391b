"""The operations on (count, channels, *spatial) values that both importers call."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Value
from fastdual.layers.unfolding import CONVOLVE

Padding = Sequence[tuple[int, int]]  # (before, after) for each of the last axes


class Window(NamedTuple):
    """How a kernel moves over the last axes. Each field has one entry for each of them."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Padding
    dilation: Sequence[int]

    def axes(self, x: Value) -> Iterator[tuple[Any, ...]]:
        """For each axis: its length in x, and then these fields."""
        return zip(x.shape[-len(self.kernel) :], *self, strict=True)

    def rounded_up(self, x: Value) -> "Window":
        """With the further padding that the last window of each axis needs in `ceil_mode`."""
        padding = []
        for length, size, step, (before, after), gap in self.axes(x):
            room = length + before + after - gap * (size - 1) - 1
            extra = -room % step
            # A last window that would start beyond the input is dropped.
            padding.append((before, after + extra if room + extra < length + before else after))
        return self._replace(padding=padding)


def per_channel(weight: Constant, x: Value) -> Constant:
    """A weight with one entry for each channel, shaped to broadcast against x."""
    shape = (-1, *[1] * (len(x.shape) - 2))
    return derive(lambda w: w.reshape(shape), weight)


def batch_norm(
    x: Value,
    mean: Constant,
    variance: Constant,
    weight: Constant | None,
    bias: Constant | None,
    eps: float,
) -> Value:
    """Normalise each channel by running statistics (Ioffe and Szegedy, 2015)."""
    scale = derive(lambda v, w: w / (v + eps).sqrt(), variance, weight or literal(1.0))
    parts = mean, scale, bias or literal(0.0)
    shift = derive(lambda m, s, b: b - m * s, *parts)
    terms = derive(lambda m, s, b: (b.abs() + (m * s).abs()).detach(), *parts)
    return lowering.scale_shift(x, *(per_channel(w, x) for w in (scale, shift, terms)))


def group_norm(
    x: Value, groups: int, weight: Constant | None, bias: Constant | None, eps: float
) -> Value:
    """Normalise each group of channels (Wu and He, 2018). The weights go by channel."""
    y = lowering.reshape(x, (x.shape[0], groups, -1))
    y = lowering.reshape(nonlinear.layer_norm(y, 1, None, None, eps), x.shape)
    scale, shift = (w and per_channel(w, x) for w in (weight, bias))
    return lowering.scale_shift(y, scale, shift) if scale or shift else y


def convolve(
    x: Value, weight: Constant, bias: Constant | None, window: Window, groups: int, transposed: bool
) -> Value:
    """If `transposed`, the padding is what is cropped from the output, less any output padding."""
    rank = len(weight.shape) - 2
    channels = (weight.shape[0], weight.shape[1] * groups)
    outputs, inputs = channels[::-1] if transposed else channels
    if rank not in CONVOLVE or len(x.shape) <= rank or x.shape[-rank - 1] != inputs:
        raise UnsupportedError(f"a kernel of shape {weight.shape} on an input of shape {x.shape}")
    lengths = []
    for length, kernel, step, (before, after), gap in window.axes(x):
        reach = gap * (kernel - 1) + 1
        if transposed:
            lengths.append((length - 1) * step + reach - before - after)
        else:
            lengths.append(max((length + before + after - reach) // step + 1, 0))
    return x.builder.add(
        "conv_transpose" if transposed else "conv",
        [x],
        (*x.shape[: -rank - 1], outputs, *lengths),
        {"weight": weight, "bias": bias},
        stride=tuple(window.stride),
        padding=tuple(tuple(pair) for pair in window.padding),
        dilation=tuple(window.dilation),
        groups=groups,
    )


def average_pool(
    x: Value, window: Window, ceil_mode: bool, count_padding: bool, divisor: int | None = None
) -> Value:
    """A sum over each window, as a convolution of each channel with ones, and then a scale."""
    kernel, stride, padding, dilation = window
    rank, full = len(kernel), window.rounded_up(x) if ceil_mode else window
    ones = torch.ones(x.shape[-rank - 1], 1, *kernel, dtype=torch.float64, device="cpu")
    total = convolve(x, literal(ones), None, full, groups=len(ones), transposed=False)
    if divisor is not None:
        return lowering.scale_shift(total, literal(1 / divisor))
    counted = F.pad(ones.new_ones(1, *x.shape[-rank:]), _flat(padding), value=float(count_padding))
    counted = F.pad(counted, np.subtract(_flat(full.padding), _flat(padding)).tolist())
    counts = CONVOLVE[rank](counted, ones[:1], None, stride, 0, dilation)
    return lowering.scale_shift(total, literal(1 / counts))


def adaptive_average_pool(x: Value, lengths: Sequence[int]) -> Value:
    """Average the last axes down (or up) to `lengths`, with torch's choice of windows."""
    rank = len(lengths)
    pairs = list(zip(x.shape[-rank:], lengths, strict=True))
    if all(length == 1 for length in lengths):
        return lowering.mean_over(x, range(-rank, 0), keepdim=True)
    if all(old % new == 0 for old, new in pairs):
        kernel = [old // new for old, new in pairs]
        return average_pool(x, Window(kernel, kernel, [(0, 0)] * rank, [1] * rank), False, True)
    for axis, (old, new) in enumerate(pairs, len(x.shape) - rank):
        weight = F.adaptive_avg_pool1d(torch.eye(old, dtype=torch.float64, device="cpu"), new).T
        x = lowering.transpose(lowering.linear(lowering.transpose(x, axis), literal(weight)), axis)
    return x


def max_pool(x: Value, window: Window, ceil_mode: bool) -> Value:
    """The maximum of each window. Padding never counts."""
    windows, full = [], window.rounded_up(x) if ceil_mode else window
    for length, size, step, (before, after), gap in full.axes(x):
        starts = range(-before, length + after - gap * (size - 1), step)
        reaches = (range(start, start + gap * size, gap) for start in starts)
        windows.append([[i for i in reach if 0 <= i < length] for reach in reaches])
    return _max_of_windows(x, windows)


def adaptive_max_pool(x: Value, lengths: Sequence[int]) -> Value:
    pairs = zip(x.shape[-len(lengths) :], lengths, strict=True)
    windows = [
        [list(range(i * old // new, -(-(i + 1) * old // new))) for i in range(new)]
        for old, new in pairs
    ]
    return _max_of_windows(x, windows)


def _max_of_windows(x: Value, windows: list[list[list[int]]]) -> Value:
    """For each of the last axes, the places in each window. A short one repeats its last place."""
    if not all(axis and all(axis) for axis in windows):
        raise UnsupportedError("a pooling window that holds nothing but padding")

    def move(z: torch.Tensor) -> torch.Tensor:
        first = z.dim() - len(windows)
        for axis, places in enumerate(windows, first):
            size = max(map(len, places))
            table = z.new_tensor([p + p[-1:] * (size - len(p)) for p in places], dtype=torch.long)
            z = z.index_select(axis, table.flatten()).unflatten(axis, table.shape)
            z = z.movedim(axis + 1, -1)
        return z.flatten(first + len(windows))

    return nonlinear.max_over(lowering.rearrange(x, move), [-1], keepdim=False)


def pad(x: Value, padding: Padding, mode: str = "constant", fill: Constant | None = None) -> Value:
    """Pad, or crop by a negative amount. `mode` is one of torch's; no `fill` means zeros."""
    if mode == "constant":
        padded = lowering.rearrange(x, lambda z: F.pad(z, _flat(padding)))
        if fill is None:
            return padded
        inside = torch.zeros(x.shape, dtype=torch.float64, device="cpu")
        border = literal(F.pad(inside, _flat(padding), value=1.0))
        return lowering.scale_shift(padded, shift=derive(torch.mul, border, fill))

    def move(z: torch.Tensor) -> torch.Tensor:
        # Axis by axis, since torch pads only the trailing axes of certain ranks in these modes.
        for axis, amounts in enumerate(padding, z.dim() - len(padding)):
            places = torch.arange(z.shape[axis], dtype=z.dtype, device=z.device)
            z = z.index_select(axis, F.pad(places[None], amounts, mode)[0].long())
        return z

    return lowering.rearrange(x, move)


def _flat(padding: Padding) -> list[int]:
    return [amount for pair in reversed(padding) for amount in pair]
