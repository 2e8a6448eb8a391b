"""A transposed 2-D convolution on many small maps, several times faster on a CPU than torch's own.

Maps are kept channels-last. Narrow ones take one matrix product for each of their lines. The
others take one ordinary convolution, with an output channel for each phase of the stride.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from fastdual.layers.unfolding import convolve, pad_axes

# A line's matrix is mostly zeros. It wins up to this many outputs for each of the kernel's columns.
LINE_LIMIT = 40
BLOCK_OUTPUTS = 48  # a narrower product skips more zeros, but runs less efficiently


class Spreader:
    """Gives a part of the unpadded `conv_transpose2d`, by its starts (≥ 0) and lengths."""

    def __init__(self, weight: Tensor, stride: Sequence[int]) -> None:
        self.weight, self.stride = weight, stride
        self._matrices: dict[tuple[int, int, int], Tensor] = {}

    def __call__(self, v: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
        if torch.is_grad_enabled() and (v.requires_grad or self.weight.requires_grad):
            return _Spread.apply(v, self.weight, self, starts, lengths)
        _, channels, _, columns = self.weight.shape
        way = self._by_lines if lengths[1] * channels <= LINE_LIMIT * columns else self._by_phases
        return way(v.movedim(1, -1), starts, lengths).movedim(-1, 1)

    def _by_lines(self, v: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
        (count, height, width, _), step = v.shape, self.stride[0]
        matrices = self._line_matrices(width, starts[1], lengths[1])
        # With enough empty lines below each map, all the maps can be taken as one tall map.
        spare = max((len(matrices) - 1) // step, -(-(starts[0] + lengths[0]) // step) - height)
        lines = torch.cat([v, v.new_zeros(count, spare, *v.shape[2:])], 1).flatten(2).flatten(0, 1)
        fill = lines.new_empty if len(matrices) >= step else lines.new_zeros
        result = fill(len(lines), step, matrices.shape[2])
        for reads, writes in self._blocks(starts[1], lengths[1]):
            for tap, matrix in enumerate(matrices[:, reads, writes]):
                shift, phase = divmod(tap, step)
                part = lines[: len(lines) - shift, reads]
                result[shift:, phase, writes].addmm_(part, matrix, beta=min(shift, 1))
        return result.view(count, (height + spare) * step, lengths[1], -1).narrow(
            1, starts[0], lengths[0]
        )

    def _blocks(self, start: int, length: int) -> Iterator[tuple[slice, slice]]:
        """They cover the band of a line's matrix, outside which it is zero."""
        (depth, channels, _, columns), step = self.weight.shape, self.stride[1]
        most = max(1, BLOCK_OUTPUTS // channels)
        for first in range(0, length, most):
            low = max(0, -((columns - 1 - start - first) // step))
            high = (start + first + most - 1) // step + 1
            writes = slice(first * channels, (first + most) * channels)
            yield slice(low * depth, high * depth), writes

    def _line_matrices(self, width: int, start: int, length: int) -> Tensor:
        """For each of the kernel's rows, the map from a line of the dual to one of the result."""
        if (width, start, length) not in self._matrices:
            weight, step = self.weight, self.stride[1]
            places = torch.arange(start, start + length, device=weight.device)
            taps = places - step * torch.arange(width, device=weight.device)[:, None]
            padded = F.pad(weight, (1, 1))[..., taps.clamp(-1, weight.shape[3]) + 1]
            matrices = padded.permute(2, 3, 0, 4, 1).flatten(3).flatten(1, 2)
            self._matrices[width, start, length] = matrices.contiguous()
        return self._matrices[width, start, length]

    def _by_phases(self, v: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
        kernel, (down, across) = self._phase_kernel, self.stride
        axes = zip(v.shape[1:3], kernel.shape[2:], self.stride, starts, lengths, strict=True)
        edges = [
            (taps - 1 - start // step, (start + length - 1) // step + 1 - have)
            for have, taps, step, start, length in axes
        ]
        # The convolution's own padding is far slower on small maps.
        padded = pad_axes(v, [*edges, (0, 0)]).contiguous()
        phases = convolve(padded.movedim(-1, 1), kernel, (1, 1), (0, 0), (1, 1)).movedim(1, -1)
        count, height, width, _ = phases.shape
        whole = phases.unflatten(3, (down, -1)).transpose(2, 3)
        whole = whole.reshape(count, height * down, width * across, -1)
        return whole.narrow(1, starts[0] % down, lengths[0]).narrow(
            2, starts[1] % across, lengths[1]
        )

    @cached_property
    def _phase_kernel(self) -> Tensor:
        """(outputs, inputs, h, w) as (phases · inputs, outputs, ⌈h/stride⌉, ⌈w/stride⌉)."""
        (down, across), (height, width) = self.stride, self.weight.shape[2:]
        taps = F.pad(self.weight, (0, -width % across, 0, -height % down))
        taps = taps.unflatten(3, (-1, across)).unflatten(2, (-1, down))
        kernel = taps.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
        return kernel.contiguous(memory_format=torch.channels_last)


class _Spread(torch.autograd.Function):
    """A `Spreader`, with the convolution itself as its gradient.

    Autograd would fill and add a whole map for each slice.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(v: Tensor, weight: Tensor, spreader: Spreader, *part: Sequence[int]) -> Tensor:
        if weight is not spreader.weight:  # torch.func has unwrapped it
            spreader = Spreader(weight, spreader.stride)
        return spreader(v, *part)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        v, weight, spreader, ctx.starts, _ = inputs
        ctx.stride = spreader.stride
        ctx.save_for_backward(v, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (v, weight), stride = ctx.saved_tensors, ctx.stride
        axes = zip(
            v.shape[2:], stride, weight.shape[2:], ctx.starts, gradient.shape[2:], strict=True
        )
        edges = [(start, (n - 1) * step + k - start - kept) for n, step, k, start, kept in axes]
        padding = list(ctx.starts)
        if any(before != after for before, after in edges):
            gradient, padding = pad_axes(gradient, edges), [0, 0]
        of_v = of_weight = None
        if ctx.needs_input_grad[0]:
            of_v = F.conv2d(gradient, weight, None, stride, padding)
        if ctx.needs_input_grad[1]:
            of_weight = conv2d_weight(gradient, weight.shape, v, stride, padding)
        return of_v, of_weight, None, None, None
