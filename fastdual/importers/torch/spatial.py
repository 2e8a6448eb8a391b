"""torch's conventions for convolution and pooling, for both the direct walk and the export."""

from collections.abc import Sequence

from fastdual.graph.constants import Constant
from fastdual.importers.lower import spatial
from fastdual.importers.lower.builder import Value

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


def conv(
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    kernel = weight.shape[2:]
    steps, gaps = per_axis(stride, len(kernel)), per_axis(dilation, len(kernel))
    sides = edges(padding, kernel, gaps)
    return spatial.convolve(x, weight, bias, steps, sides, gaps, groups)


def conv_transpose(
    x: Value,
    weight: Constant,
    bias: Constant | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    rank = len(weight.shape) - 2
    pairs = zip(per_axis(padding, rank), per_axis(output_padding, rank), strict=True)
    crops = [(crop, crop - extra) for crop, extra in pairs]
    steps, gaps = per_axis(stride, rank), per_axis(dilation, rank)
    return spatial.convolve(x, weight, bias, steps, crops, gaps, groups, transposed=True)


def average_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    window, steps = per_axis(kernel, rank), per_axis(stride or kernel, rank)
    sides = edges(padding, window, 1)
    return spatial.average_pool(x, window, steps, sides, ceil_mode, count_include_pad, divisor)


def max_pool(
    rank: int,
    x: Value,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    window, steps = per_axis(kernel, rank), per_axis(stride or kernel, rank)
    sides, gaps = edges(padding, window, 1), per_axis(dilation, rank)
    return spatial.max_pool(x, window, steps, sides, ceil_mode, gaps)


def adaptive_average_pool(rank: int, x: Value, size: int | Sequence[int | None]) -> Value:
    return spatial.adaptive_average_pool(x, _lengths(rank, x, size))


def adaptive_max_pool(rank: int, x: Value, size: int | Sequence[int | None]) -> Value:
    return spatial.adaptive_max_pool(x, _lengths(rank, x, size))


def _lengths(rank: int, x: Value, size: int | Sequence[int | None]) -> list[int]:
    """A length of None keeps that axis as it is."""
    lengths = [size] * rank if isinstance(size, int) else size
    return [new or old for new, old in zip(lengths, x.shape[-rank:], strict=True)]
