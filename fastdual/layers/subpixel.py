"""A strided transposed convolution as one ordinary convolution with a channel for each phase.

On a CPU this is several times faster than torch's own transposed convolution.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

# With this many output channels, channels-last convolution repays the change of layout.
CHANNELS_LAST_FROM = 32


def phase_kernel(weight: Tensor, stride: tuple[int, int]) -> Tensor:
    """(outputs, inputs, h, w) as (phases · inputs, outputs, ⌈h/stride⌉, ⌈w/stride⌉)."""
    (down, across), (height, width) = stride, weight.shape[2:]
    taps = F.pad(weight, (0, -width % across, 0, -height % down))
    taps = taps.unflatten(3, (-1, across)).unflatten(2, (-1, down))
    return taps.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)


def spread_by_phases(
    v: Tensor, kernel: Tensor, stride: Sequence[int], starts: Sequence[int], lengths: Sequence[int]
) -> Tensor:
    """The part of the unpadded `conv_transpose2d` that has these starts (≥ 0) and lengths."""
    if len(kernel) >= CHANNELS_LAST_FROM:
        v = v.contiguous(memory_format=torch.channels_last)
    phases = F.conv2d(v, kernel, padding=(kernel.shape[2] - 1, kernel.shape[3] - 1))
    axes = list(zip(stride, starts, lengths, phases.shape[2:], strict=True))
    phases = phases.unflatten(1, (*stride, -1))
    covered = all(start + length <= step * count for step, start, length, count in axes)
    result = (v.new_empty if covered else v.new_zeros)(len(v), phases.shape[3], *lengths)
    # One copy for each phase keeps the inner loops long, and crops on the way.
    for (a, rows, to_rows), (b, columns, to_columns) in product(*(_phases(*x) for x in axes)):
        result[:, :, to_rows, to_columns] = phases[:, a, b, :, rows, columns]
    return result


def _phases(step: int, start: int, length: int, count: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each phase, which of its `count` entries are kept, and where they go."""
    for offset in range(min(step, length)):
        first, phase = divmod(start + offset, step)
        kept = min(len(range(offset, length, step)), count - first)
        if kept > 0:
            yield phase, slice(first, first + kept), slice(offset, offset + kept * step, step)
