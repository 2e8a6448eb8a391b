"""A convolution whose hidden workspace stays small, and the padding that it needs.

Without oneDNN, so in float64 and for outward bounds, torch on a CPU first copies each window of the
whole batch into one matrix. That is as many times the size of the input as the kernel has taps.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
UNFOLDED_BYTES = 16 << 20


def convolve(
    z: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
) -> Tensor:
    """torch's own, on a few maps at a time, or on strips of one large map."""
    run = partial(CONVOLVE[len(stride)], stride=stride, dilation=dilation, groups=groups)
    unfolded = z.numel() * z.element_size() * weight.shape[2:].numel() // groups
    pieces = math.ceil(unfolded / math.prod(stride) / UNFOLDED_BYTES)
    if pieces <= 1 or not z.is_cpu or (z.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return run(z, weight, padding=padding)
    if len(z) > 1:
        parts = z.split(max(1, len(z) // pieces))
        return torch.cat(
            [convolve(own, weight, stride, padding, dilation, groups) for own in parts]
        )
    z = pad_axes(z, [(amount, amount) for amount in padding])
    span = dilation[0] * (weight.shape[2] - 1) + 1
    outputs = (z.shape[2] - span) // stride[0] + 1
    each = math.ceil(outputs / pieces)
    strips = (
        z[:, :, first * stride[0] : (first + each - 1) * stride[0] + span]
        for first in range(0, outputs, each)
    )
    return torch.cat([run(strip, weight) for strip in strips], 2)


def pad_axes(z: Tensor, padding: list[tuple[int, int]]) -> Tensor:
    """Add zeros (before, after) to each of the last axes, or crop where the amount is negative."""
    # Grow first: F.pad refuses to crop more than the axis has, whatever it adds at the other end.
    amounts = [amount for pair in reversed(padding) for amount in pair]
    if any(amount > 0 for amount in amounts):
        z = F.pad(z, [max(amount, 0) for amount in amounts])
    for axis, (before, after) in enumerate(padding, z.dim() - len(padding)):
        if before < 0 or after < 0:
            z = z.narrow(axis, max(-before, 0), z.shape[axis] + min(before, 0) + min(after, 0))
    return z
