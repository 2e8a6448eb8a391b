"""torch's conventions for convolution and pooling, for both the direct walk and the export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastdual.graph.constants import Constant
from fastdual.importers.lower import Value, spatial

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


def _conv(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, dilation, groups = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, extra, groups, dilation = geometry
    return _convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


def _convolution(x: Value, weight: Constant, bias: Constant | None, *geometry: Any) -> Value:
    stride, padding, dilation, transposed, extra, groups = geometry
    rank, sides = len(weight.shape) - 2, edges(padding, weight.shape[2:], dilation)
    if transposed:
        pairs = zip(sides, per_axis(extra, rank), strict=True)
        sides = [(before, after - more) for (before, after), more in pairs]
    steps, gaps = per_axis(stride, rank), per_axis(dilation, rank)
    return spatial.convolve(x, weight, bias, steps, sides, gaps, groups, transposed)


def lowerings(rank: int) -> dict[str, Callable[..., Any]]:
    """Those of the ops over `rank` spatial axes. One that also gives indices gives a tuple."""

    def window(kernel: Sizes, stride: Sizes, padding: Sizes) -> tuple[Any, Any, Any]:
        sizes = per_axis(kernel, rank)
        return sizes, per_axis(stride or kernel, rank), edges(padding, sizes, 1)

    def average_pool(x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Value:
        return spatial.average_pool(x, *window(kernel, stride, padding), *rest)

    def max_pool(x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Value:
        dilation, ceil_mode = rest
        gaps = per_axis(dilation, rank)
        return spatial.max_pool(x, *window(kernel, stride, padding), ceil_mode, gaps)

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
        f"adaptive_max_pool{rank}d": lambda x, size: (
            adaptive(spatial.adaptive_max_pool, x, size),
        ),
    }
