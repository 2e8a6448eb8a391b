"""torch's conventions for convolution and pooling, for both the direct walk and the export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastdual.graph.constants import Constant
from fastdual.importers.lower import Value, spatial
from fastdual.importers.lower.spatial import Window

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, rank: int) -> list[int]:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * rank if len(sizes) == 1 else sizes


def edges(padding: Sizes | str, kernel: Sequence[int], dilation: Sizes) -> list[tuple[int, int]]:
    """(before, after) for each axis. "same" puts the odd one after."""
    if padding == "same":
        gaps = per_axis(dilation, len(kernel))
        totals = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
        return [(total // 2, total - total // 2) for total in totals]
    return [(p, p) for p in per_axis(0 if isinstance(padding, str) else padding, len(kernel))]


def window_of(
    kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> Window:
    steps, gaps = (per_axis(sizes, len(kernel)) for sizes in (stride or kernel, dilation))
    return Window(kernel, steps, edges(padding, kernel, gaps), gaps)


def _conv(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, dilation, groups = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, extra, groups, dilation = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


def _convolution(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    *motion, transposed, extra, groups = geometry
    window = window_of(weight.shape[2:], *motion)
    if transposed:
        pairs = zip(window.padding, per_axis(extra, len(window.kernel)), strict=True)
        window = window._replace(padding=[(first, last - more) for (first, last), more in pairs])
    return spatial.convolve(x, weight, bias, window, groups, transposed)


def lowerings(rank: int) -> dict[str, Callable[..., Any]]:
    """Those of the ops over `rank` spatial axes. One that also gives indices gives a tuple."""

    def average_pool(x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Value:
        return spatial.average_pool(x, window_of(per_axis(kernel, rank), stride, padding, 1), *rest)

    def max_pool(x: Value, kernel: Sizes, *geometry: Any) -> Value:
        *motion, ceil_mode = geometry
        return spatial.max_pool(x, window_of(per_axis(kernel, rank), *motion), ceil_mode)

    def adaptive(pool: Callable[..., Value], x: Value, size: Sizes) -> Value:
        """A length of None keeps that axis as it is."""
        pairs = zip(per_axis(size, rank), x.shape[-rank:], strict=True)
        return pool(x, [new or old for new, old in pairs])

    return {
        "convolution": _convolution,
        f"conv{rank}d": _conv,
        f"conv_transpose{rank}d": _conv_transpose,
        f"avg_pool{rank}d": average_pool,
        f"max_pool{rank}d": max_pool,
        f"max_pool{rank}d_with_indices": lambda *args: (max_pool(*args),),
        f"adaptive_avg_pool{rank}d": partial(adaptive, spatial.adaptive_average_pool),
        f"_adaptive_avg_pool{rank}d": partial(adaptive, spatial.adaptive_average_pool),
        f"adaptive_max_pool{rank}d": lambda *args: (adaptive(spatial.adaptive_max_pool, *args),),
    }
