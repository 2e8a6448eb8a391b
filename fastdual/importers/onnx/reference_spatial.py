"""Convolution, pooling and resizing, which onnx.reference gets wrong or runs too slowly."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from numpy import ndarray
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_grid_sample, op_roi_align

from fastdual.graph.precision import full_precision

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _conv(
    _: OpRun, x: ndarray, w: ndarray, bias: ndarray | None = None, **attributes: Any
) -> ndarray:
    """Every command runs the file on all its examples, and onnx.reference is too slow for that."""
    stride, dilation, before, after = _padded_geometry(x, w.shape[2:], attributes)
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    convolve = getattr(torch, f"conv{len(stride)}d")
    operands = (None if z is None else torch.tensor(z, device="cpu") for z in (x, w, bias))
    with full_precision():
        y = convolve(*operands, stride.tolist(), 0, dilation.tolist(), attributes["group"])
    return y.numpy()


def _conv_transpose(
    _: OpRun, x: ndarray, w: ndarray, bias: ndarray | None = None, **attributes: Any
) -> ndarray:
    """onnx.reference fails on groups, and on `output_shape` without `auto_pad`."""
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
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _average_pool(_: OpRun, x: ndarray, **attributes: Any) -> ndarray:
    """onnx.reference disagrees with onnxruntime on some paddings, and loops over entries."""
    counted = _taps(np.ones_like(x[:1, :1]), attributes, attributes["count_include_pad"], 0)
    return reduce(np.add, _taps(x, attributes, 0, 0)) / reduce(np.add, counted)


def _max_pool(op: OpRun, x: ndarray, **attributes: Any) -> ndarray:
    """onnx.reference disagrees with onnxruntime on some paddings, and loops over entries."""
    if any(op.onnx_node.output[1:]):
        raise NotImplementedError("the output Indices")
    taps = _taps(x.astype(np.promote_types(x.dtype, np.float32)), attributes, -np.inf, -np.inf)
    return reduce(np.maximum, taps).astype(x.dtype)


def _resize(op: OpRun, x: ndarray, *operands: ndarray | None, **attributes: Any) -> ndarray:
    """onnx.reference finds lengths and places in float64, and knows nothing before opset 11."""
    if old := op.run_params["opsets"][op.onnx_node.domain] < 11:
        operands = None, *(operands or [np.array(attributes["scales"], np.float32)])
        attributes["coordinate_transformation_mode"] = "asymmetric"
    roi, scales, sizes = (*operands, None, None)[:3]
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    crops = attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
    axes = attributes.get("axes") or range(x.ndim)
    lengths = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes is not None and sizes.size:
        scales = sizes.astype(np.float32) / lengths
        if policy != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = np.floor(scales * lengths + 0.5).astype(int)
    else:
        sizes = (np.asarray(scales) * lengths).astype(int)
    spans = np.asarray(roi).reshape(2, -1).T.tolist() if crops else [[0.0, 1.0]] * len(axes)
    outside = np.zeros([1] * x.ndim, bool)
    for axis, scale, size, span in zip(
        axes, np.asarray(scales), sizes.tolist(), spans, strict=True
    ):
        if scale == 1 and span == [0, 1]:
            continue
        if size == x.shape[axis]:
            raise NotImplementedError("a scale that keeps the length, on which runtimes differ")
        if old:
            attributes["nearest_mode"] = "ceil" if scale < 1 else "floor"
        places = _source_places(x.shape[axis], size, scale, span, attributes)
        if crops:
            beyond = (places < 0) | (places > x.shape[axis] - 1)
            outside = (outside.swapaxes(axis, -1) | beyond).swapaxes(axis, -1)
        blur = max(1 / scale, 1) if attributes.get("antialias") else 1
        x = _sampled(x.swapaxes(axis, -1), places, blur, attributes).swapaxes(axis, -1)
    if crops:
        x = np.where(outside, attributes["extrapolation_value"], x).astype(x.dtype)
    return x


class GridSample(op_grid_sample.GridSample_20):
    """One class stands for all opsets, so it knows both names of each mode."""

    mode_mapping: ClassVar[dict[str, str]] = (
        op_grid_sample.GridSample_16.mode_mapping | op_grid_sample.GridSample_20.mode_mapping
    )

    def _run(self, x: ndarray, grid: ndarray, **attributes: Any) -> tuple[ndarray]:  # type: ignore[override]
        clamps = "cubic" in attributes["mode"] and attributes["padding_mode"] == "border"
        if clamps and (abs(grid) > 1).any():
            raise NotImplementedError("cubic beyond the border, on which runtimes differ")
        return super()._run(x, grid, **attributes)


class RoiAlign(op_roi_align.RoiAlign):
    """onnx.reference gives opset 10 the default of opset 16."""

    def _run(self, *operands: ndarray, **attributes: Any) -> tuple[ndarray]:
        if self.run_params["opsets"][self.onnx_node.domain] < 16:
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        return super()._run(*operands, **attributes)


def _source_places(
    length: int, size: int, scale: np.float32, span: list[float], attributes: dict[str, Any]
) -> ndarray:
    places = np.arange(size, dtype=np.float32)
    match attributes["coordinate_transformation_mode"]:
        case "pytorch_half_pixel" | "align_corners" if size == 1:
            return places
        case "half_pixel" | "pytorch_half_pixel":
            return (places + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return length / 2 * (1 - size / (scale * length)) + (places + 0.5) / scale - 0.5
        case "tf_crop_and_resize":
            start, end = np.array(span, np.float32)
            if size == 1:
                return places + (start + end) / 2 * (length - 1)
            return start * (length - 1) + places * (end - start) * (length - 1) / (size - 1)
        case "align_corners":
            return places * (length - 1) / (size - 1)
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "asymmetric":
            return places / scale
        case other:
            raise NotImplementedError(other)


def _sampled(x: ndarray, places: ndarray, blur: float, attributes: dict[str, Any]) -> ndarray:
    """x at these places of its last axis. Antialiasing makes the filter `blur` times as wide."""
    if attributes["mode"] == "nearest":
        from_tie = abs(places % 1 - 0.5)
        if "round" in attributes["nearest_mode"] and ((from_tie > 0) & (from_tie < 1e-5)).any():
            raise NotImplementedError("a place within rounding of a tie, on which runtimes differ")
        nearest = {
            "floor": np.floor(places),
            "ceil": np.ceil(places),
            "round_prefer_floor": np.ceil(places - 0.5),
            "round_prefer_ceil": np.floor(places + 0.5),
        }[attributes["nearest_mode"]]
        return x.take(nearest.astype(int), -1, mode="clip")
    if x.dtype.kind != "f":
        raise NotImplementedError("interpolation of integers")
    reach = int(np.ceil(2 * blur))
    taps = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    gap = np.minimum(abs(taps - places[:, None]) / blur, 2)
    if attributes["mode"] == "cubic":
        a = attributes["cubic_coeff_a"]
        near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (gap - 1) * (gap - 2) ** 2
        shares = np.where(gap <= 1, near, far)
    else:
        shares = np.maximum(1 - gap, 0)
    if attributes.get("exclude_outside"):
        shares *= (taps >= 0) & (taps < x.shape[-1])
    shares /= shares.sum(1, keepdims=True)
    return (x.take(taps, -1, mode="clip") * shares).sum(-1).astype(x.dtype)


def _taps(x: ndarray, attributes: dict[str, Any], fill: float, beyond: float) -> Iterator[ndarray]:
    """What each place of a pooling kernel sees. With `ceil_mode` it may reach beyond the pads."""
    lengths, kernel = np.array(x.shape[2:]), np.array(attributes["kernel_shape"])
    stride, dilation, before, after = _padded_geometry(x, kernel, attributes)
    if attributes["auto_pad"] in _SAME and dilation.max() > 1:
        raise NotImplementedError("auto_pad with dilations")
    reach = (kernel - 1) * dilation + 1
    rounded = np.ceil if attributes["ceil_mode"] else np.floor
    windows = rounded((before + lengths + after - reach) / stride).astype(int) + 1
    if attributes["ceil_mode"]:
        windows -= (windows - 1) * stride >= before + lengths
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    x = np.pad(x, [(0, 0), (0, 0), *((0, step) for step in stride)], constant_values=beyond)
    return (x[_every(dilation * tap, stride, windows)] for tap in np.ndindex(*kernel))


def _padded_geometry(x: ndarray, kernel: Any, attributes: dict[str, Any]) -> tuple[ndarray, ...]:
    """`_geometry`, with the padding that `auto_pad` asks for."""
    stride, dilation, before, after = _geometry(attributes, len(kernel))
    if attributes["auto_pad"] not in _SAME:
        return stride, dilation, before, after
    lengths, reach = np.array(x.shape[2:]), (np.array(kernel) - 1) * dilation + 1
    total = (np.ceil(lengths / stride).astype(int) - 1) * stride + reach - lengths
    if total.min() < -1:
        raise NotImplementedError("auto_pad with a stride beyond the kernel")
    before = _before(total, attributes["auto_pad"])
    return stride, dilation, before, np.maximum(total, 0) - before


def _geometry(attributes: dict[str, Any], rank: int) -> tuple[ndarray, ...]:
    """The stride, the dilation, and the padding before and after, of each axis."""
    stride, dilation = (np.array(attributes[key] or [1] * rank) for key in ("strides", "dilations"))
    return stride, dilation, *np.reshape(attributes["pads"] or [0] * 2 * rank, (2, rank))


def _before(total: ndarray, auto_pad: str) -> ndarray:
    return np.maximum(total + (auto_pad != "SAME_UPPER"), 0) // 2


def _every(start: ndarray, step: ndarray, count: ndarray) -> Any:
    """An index that takes `count` entries from each of the last axes."""
    return ..., *map(slice, start, start + (count - 1) * step + 1, step)


SPATIAL_FUNCTIONS: dict[str, Callable[..., ndarray]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _resize,  # its name before opset 10
}
