"""Lowerings of the ONNX ops that read an image between its pixels."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, lowering, sampling, sparse, spatial
from fastdual.importers.onnx.call import Call, axis_of
from fastdual.importers.onnx.folding import as_run
from fastdual.importers.onnx.ops_spatial import window_of

_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # the names in older opsets
_DISPUTED = "on which runtimes differ"
_NEAR_TIE = 1e-5


def _mode(call: Call) -> str:
    mode = _MODES.get(call.attributes["mode"], call.attributes["mode"])
    if mode not in ("nearest", *sampling.SUPPORT):
        raise ValueError(f"its mode is '{mode}'")
    return mode


def resize(call: Call) -> Value:
    """One axis after another. Lengths and places are found in float32, as runtimes find them."""
    x, rank = call.x, len(call.x.shape)
    axes = [axis_of(axis, rank) for axis in call.attributes.get("axes", range(rank))]
    scales, sizes = _scales_and_sizes(call, torch.tensor([x.shape[axis] for axis in axes]))
    rule = call.attributes.get("coordinate_transformation_mode", "asymmetric")
    crops = rule == "tf_crop_and_resize"
    spans = (
        call.constant(1).example.float()
        if crops
        else torch.tensor([[0.0], [1]]).repeat(1, len(axes))
    )
    outside = torch.zeros([1] * rank, dtype=torch.bool)
    for axis, scale, size, span in zip(axes, scales, sizes, spans.reshape(2, -1).T, strict=True):
        length = x.shape[axis]
        if scale == 1 and span.tolist() == [0, 1]:
            continue
        if size == length:
            raise UnsupportedError(f"a scale besides 1 that keeps the length, {_DISPUTED}")
        places = _places(rule, length, size, scale, span)
        if crops:
            beyond = (places < 0) | (places > length - 1)
            outside = outside | beyond.reshape(-1, *[1] * (rank - axis - 1))
        if _mode(call) == "nearest":
            index = _nearest(call, places, scale).long().clamp(0, length - 1)
            x = lowering.rearrange(x, partial(torch.index_select, dim=axis, index=index))
        else:
            x = sparse.along(x, axis, size, partial(_filtered, call, places, length, float(scale)))
    if outside.any():
        return lowering.where(literal(outside), literal(call.attributes["extrapolation_value"]), x)
    return x


def _scales_and_sizes(call: Call, lengths: Tensor) -> tuple[Tensor, list[int]]:
    sizes = torch.tensor(call.integers("sizes", 3))
    if not len(sizes):
        scales = torch.tensor(call.integers("scales", 1 if call.opset < 11 else 2)).float()
        return scales, (scales * lengths).long().tolist()
    scales, policy = sizes.float() / lengths, call.attributes.get("keep_aspect_ratio_policy")
    if policy in (None, "stretch"):
        return scales, sizes.tolist()
    scales = {"not_larger": scales.min(), "not_smaller": scales.max()}[policy].expand_as(scales)
    return scales, (scales * lengths + 0.5).long().tolist()


def _places(rule: str, length: int, size: int, scale: Tensor, span: Tensor) -> Tensor:
    """Where each output pixel lies in the input."""
    i, (start, end) = torch.arange(size, dtype=torch.float32), span
    match rule:
        case "asymmetric":
            return i / scale
        case "align_corners":
            return i * (length - 1) / max(size - 1, 1)
        case "pytorch_half_pixel" if size == 1:
            return i
        case "half_pixel" | "pytorch_half_pixel":
            return (i + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return length / 2 * (1 - size / (scale * length)) + (i + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "tf_crop_and_resize" if size == 1:
            return i + (start + end) / 2 * (length - 1)
        case "tf_crop_and_resize":
            return start * (length - 1) + i * (end - start) * (length - 1) / (size - 1)
    raise ValueError(f"its coordinate mode is '{rule}'")


def _nearest(call: Call, places: Tensor, scale: Tensor) -> Tensor:
    rule = call.attributes.get("nearest_mode", "ceil" if scale < 1 else "floor")
    if rule in ("floor", "ceil"):
        return getattr(places, rule)()
    from_tie = (places - places.floor() - 0.5).abs()
    if ((from_tie > 0) & (from_tie < _NEAR_TIE)).any():
        raise UnsupportedError(f"a pixel within rounding of a tie, {_DISPUTED} (use 'floor')")
    lower, upper = (places - 0.5).ceil(), (places + 0.5).floor()
    return {"round_prefer_floor": lower, "round_prefer_ceil": upper}[rule]


def _filtered(call: Call, places: Tensor, length: int, scale: float) -> sparse.Entries:
    """Antialiasing widens the filter by as much as the image shrinks."""
    stretch = max(1 / scale, 1) if call.attributes.get("antialias") else 1
    a = call.attributes.get("cubic_coeff_a", -0.75)
    taps, weights = sampling.filter_taps(places.double(), _mode(call), stretch, a)
    if call.attributes.get("exclude_outside"):
        taps, weights = sampling.within(taps, weights, length)
    # Only a place beyond a crop has no weight, and that gets the extrapolation value.
    shares = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    return sparse.weighted_taps(taps.clamp(0, length - 1), shares)


def grid_sample(call: Call) -> Value:
    grid, mode, padding = call.constant(1), _mode(call), call.attributes["padding_mode"]
    if padding not in ("zeros", "border", "reflection"):
        raise ValueError(f"its padding mode is '{padding}'")
    if (mode, padding) == ("cubic", "border") and (grid.example.abs() > 1).any():
        raise UnsupportedError(f"cubic sampling beyond the border, {_DISPUTED}")
    precision = torch.float64 if as_run(grid).dtype == np.float64 else torch.float32
    aligned = bool(call.attributes["align_corners"])
    return sampling.grid_sample(call.x, grid, mode, padding, aligned, precision, rounds_first=True)


def roi_align(call: Call) -> Value:
    """The mean of some samples in each bin of each region (He et al., 2017)."""
    x, attributes = call.x, call.attributes
    if attributes["mode"] != "avg":
        raise UnsupportedError(f"the mode 'max', {_DISPUTED} (use 'avg')")
    bins = attributes["output_height"], attributes["output_width"]
    is_centred = attributes.get("coordinate_transformation_mode") == "half_pixel"
    corners = call.constant(1).example.float() * attributes["spatial_scale"] - 0.5 * is_centred
    images, parts = call.constant(2).example, []
    if not ((images >= 0) & (images < x.shape[0])).all():
        raise ValueError("a region lies in an image that it does not have")
    for region, (image, corner) in enumerate(zip(images, corners, strict=True)):
        starts, extents = corner[:2].flip(0), (corner[2:] - corner[:2]).flip(0)
        extents = extents if is_centred else extents.clamp(min=1)
        axes = map(
            partial(_bin_taps, attributes["sampling_ratio"]), starts, extents, bins, x.shape[2:]
        )
        down, across = axes
        per_bin = [
            (down[0].repeat_interleave(bins[1], 0), down[1].repeat_interleave(bins[1], 0)),
            (across[0].repeat(bins[0], 1), across[1].repeat(bins[0], 1)),
        ]
        taps = sampling.over_axes(per_bin, x.shape[2:])
        rows, columns, weights = torch.broadcast_tensors(*sampling.sampled(x, image[None], taps))
        parts.append([z.flatten() for z in (rows + region * math.prod(bins), columns, weights)])
    rows, columns, weights = map(torch.cat, zip(*parts, strict=True))
    count = len(images) * math.prod(bins)
    y = sparse.along(sampling.by_channel(x), 2, count, lambda: (rows, columns, weights))
    return lowering.transpose(lowering.reshape(y, (x.shape[1], -1, *bins)), 0, 1)


def _bin_taps(ratio: int, start: Tensor, extent: Tensor, bins: int, length: int) -> sampling.Taps:
    """Along one axis. A sample up to one pixel beyond the image reads its border."""
    width = extent / bins
    count = ratio if ratio > 0 else math.ceil(width)
    offsets = (torch.arange(max(count, 1)) + 0.5) * width / max(count, 1)
    places = (start + torch.arange(bins)[:, None] * width + offsets).flatten().double()
    taps, weights = sampling.filter_taps(places, "linear")
    counts = (places >= -1) & (places <= length) & (count > 0)
    weights = weights * counts[:, None] / max(count, 1)
    return taps.clamp(0, length - 1).reshape(bins, -1), weights.reshape(bins, -1)


def deform_conv(call: Call) -> Value:
    """A convolution whose taps are moved by constant offsets (Dai et al., 2017)."""
    x, weight, offsets = call.x, call.constant(1), call.constant(2).example.double()
    window, lengths, sizes = window_of(call, weight.shape[2:]), x.shape[2:], offsets.shape[2:]
    sets, kernel = call.attributes["offset_group"], math.prod(window.kernel)
    # Each set of channels that shares its offsets counts as an image of its own.
    images = lowering.reshape(x, (x.shape[0] * sets, -1, *lengths))
    offsets = offsets.reshape(images.shape[0], kernel, len(lengths), -1)
    cells = torch.unravel_index(torch.arange(kernel)[:, None], tuple(window.kernel))
    outputs = torch.unravel_index(torch.arange(math.prod(sizes)), sizes)
    per_axis = []
    for axis, (length, _, step, (before, _), gap) in enumerate(window.axes(x)):
        places = outputs[axis] * step - before + cells[axis] * gap + offsets[:, :, axis]
        per_axis.append(sampling.within(*sampling.filter_taps(places.flatten(), "linear"), length))
    taps = sampling.over_axes(per_axis, lengths)
    owners = torch.arange(images.shape[0]).repeat_interleave(kernel * math.prod(sizes))
    entries = partial(sampling.sampled, images, owners, taps)
    y = sparse.along(sampling.by_channel(images), 2, len(owners), entries)
    y = lowering.transpose(lowering.reshape(y, (images.shape[1], images.shape[0], -1)), 0, 1)
    if mask := call.optional(4):
        y = lowering.multiply(y, lowering.reshape(mask, (images.shape[0], 1, -1)))
    patches = lowering.reshape(y, (x.shape[0], -1, math.prod(sizes)))
    flat: Constant = derive(lambda w: w.flatten(1)[:, :, None], weight)
    single = spatial.Window([1], [1], [(0, 0)], [1])
    y = spatial.convolve(patches, flat, call.optional(3), single, call.attributes["group"], False)
    return lowering.reshape(y, (x.shape[0], -1, *sizes))
