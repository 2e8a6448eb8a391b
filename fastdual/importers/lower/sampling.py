"""Reads an image between its pixels, at constant places: the filters, and sampling on a grid."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive
from fastdual.importers.lower import lowering, sparse
from fastdual.importers.lower.builder import Value

Taps = tuple[Tensor, Tensor]  # pixels and their weights, each (places, taps)
SUPPORT = {"linear": 1, "cubic": 2}  # how far each filter reaches


def filter_taps(places: Tensor, mode: str, stretch: float = 1, a: float = -0.75) -> Taps:
    """The pixels around each place, also beyond the image. `a` is that of Keys, 1981."""
    reach = math.ceil(SUPPORT[mode] * stretch)
    offsets = torch.arange(1 - reach, 1 + reach, device=places.device)
    taps = places.floor().long()[:, None] + offsets
    d = (taps - places[:, None]).abs() / stretch
    if mode == "linear":
        return taps, (1 - d).relu()
    near, far = 1 + d * d * ((a + 2) * d - (a + 3)), a * (((d - 5) * d + 8) * d - 4)
    return taps, torch.where(d < 1, near, far * (d < 2))


def within(taps: Tensor, weights: Tensor, length: int) -> Taps:
    """Beyond the image there are zeros."""
    return taps.clamp(0, length - 1), weights * ((taps >= 0) & (taps < length))


def over_axes(per_axis: Sequence[Taps], lengths: Sequence[int]) -> Taps:
    """The taps in a flattened image, from those along each of its axes."""
    taps, weights = per_axis[0]
    for (more, shares), length in zip(per_axis[1:], lengths[1:], strict=True):
        taps = (taps[:, :, None] * length + more[:, None]).flatten(1)
        weights = (weights[:, :, None] * shares[:, None]).flatten(1)
    return taps, weights


def sampled(x: Value, images: Tensor, taps: Taps) -> sparse.Entries:
    """The entries for `by_channel(x)`, if each place reads the image that `images` says."""
    pixels, weights = taps
    return sparse.weighted_taps(pixels + images[:, None] * math.prod(x.shape[2:]), weights)


def by_channel(x: Value) -> Value:
    """(images, channels, *lengths) as (1, channels, all their pixels)."""
    return lowering.reshape(lowering.transpose(x, 0, 1), (1, x.shape[1], -1))


def grid_sample(
    x: Value,
    grid: Constant,
    mode: str,
    padding: str,
    align_corners: bool,
    precision: torch.dtype,
    rounds_first: bool,
) -> Value:
    """Sample at a grid in [−1, 1] (Jaderberg et al., 2015), whose last axis lists x before y.

    The nearest pixel is found in the model's own `precision`, since grids often lie on ties.
    There ONNX `rounds_first` and then reflects, and torch does the opposite.
    """
    lengths, count = x.shape[2:], math.prod(grid.shape[:-1])
    if grid.shape[0] != x.shape[0] or grid.shape[-1] != len(lengths):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")

    def axis_taps(z: Tensor, length: int) -> Taps:
        inside = partial(_inside, length=length, padding=padding, align_corners=align_corners)
        own = z.to(precision) if mode == "nearest" else z
        places = (own + 1) / 2 * (length - 1) if align_corners else ((own + 1) * length - 1) / 2
        if mode == "nearest":
            taps = (places if rounds_first else inside(places)).round()[:, None]
            weights = z.new_ones(taps.shape)
        else:
            taps, weights = filter_taps(places, mode)
        return within(inside(taps).long(), weights, length)

    def entries(grid: Tensor) -> sparse.Entries:
        coordinates = grid.reshape(count, -1).flip(1).unbind(1)
        images = torch.arange(count, device=grid.device) // (count // len(grid))
        return sampled(x, images, over_axes([*map(axis_taps, coordinates, lengths)], lengths))

    y = sparse.along(by_channel(x), 2, count, entries, derive(_finite, grid))
    return lowering.transpose(lowering.reshape(y, (x.shape[1], *grid.shape[:-1])), 0, 1)


def _finite(grid: Tensor) -> Tensor:
    if not grid.isfinite().all():
        raise ValueError("its grid is not finite")
    return grid


def _inside(places: Tensor, length: int, padding: str, align_corners: bool) -> Tensor:
    """Where a place beyond the image reads. With the padding "zeros" it stays outside."""
    if padding == "reflection" and length > 1:
        first, span = (0.0, length - 1) if align_corners else (-0.5, length)
        places = first + span - ((places - first) % (2 * span) - span).abs()
    return places if padding == "zeros" else places.clamp(0, length - 1)
