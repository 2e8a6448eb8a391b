"""Where a convolutional neuron's window lies in each earlier map, and how to read it from there."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdual.layers.convolution import Conv
from fastdual.layers.spreading import pad_axes


@dataclass(frozen=True)
class Window:
    """Along each axis, the row at position i covers [i·step + start, i·step + start + length)."""

    steps: tuple[int, ...]
    starts: tuple[int, ...]
    lengths: tuple[int, ...]

    def through(self, conv: Conv) -> Window:
        options, kernel = conv.node.options, conv.weights["weight"].shape[2:]
        axes = [
            (
                self.steps[i] * stride,
                self.starts[i] * stride - options["padding"][i][0],
                (self.lengths[i] - 1) * stride + options["dilation"][i] * (kernel[i] - 1) + 1,
            )
            for i, stride in enumerate(options["stride"])
        ]
        return Window(*zip(*axes, strict=True))

    def union(self, other: Window | None) -> Window | None:
        if other is None or other.steps != self.steps:
            return None
        starts = tuple(map(min, self.starts, other.starts))
        ends = map(max, self.ends, other.ends)
        return Window(self.steps, starts, tuple(e - s for s, e in zip(starts, ends, strict=True)))

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(s + n for s, n in zip(self.starts, self.lengths, strict=True))


@dataclass
class Grid:
    """The positions of a target layer, with lookup tables that all its chunks share."""

    positions: tuple[int, ...]
    device: torch.device
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _places: dict[tuple[Window, tuple[int, ...]], Tensor] = field(default_factory=dict)

    def table(self, tensor: Tensor) -> Tensor:
        """(batch, channels, *map) as (batch, cells + 1, channels), with zeros in the last cell."""
        if id(tensor) not in self._tables:
            table = pad_axes(tensor.flatten(2).mT, [(0, 1), (0, 0)]).contiguous()
            self._tables[id(tensor)] = tensor, table  # holding it keeps its id unique
        return self._tables[id(tensor)][1]

    def places(self, window: Window, extent: tuple[int, ...]) -> Tensor:
        """The flat cell under each entry of each position's window; one past the last if none."""
        if (window, extent) not in self._places:
            size = math.prod(extent)
            axes = zip(self.positions, window.steps, window.ends, extent, strict=True)
            after = ((count - 1) * step + end - length for count, step, end, length in axes)
            padding = [(-start, more) for start, more in zip(window.starts, after, strict=True)]
            # Counted back from the end, so that the padding's 0 is one past the last.
            cells = pad_axes(torch.arange(-size, 0, device=self.device).view(extent), padding)
            for axis, step in enumerate(window.steps):
                cells = cells.unfold(axis, window.lengths[axis], step)
            self._places[window, extent] = size + cells.contiguous().flatten(0, len(extent) - 1)
        return self._places[window, extent]


@dataclass(frozen=True)
class Sites:
    """Where each group of one chunk sits: its example and its position in the target."""

    grid: Grid
    examples: Tensor
    positions: Tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.examples).unsqueeze(1)

    def window(self, window: Window, tensor: Tensor) -> Tensor:
        table = self.grid.table(tensor)
        cells = self._cells(window, tensor.shape[2:]).flatten(1)
        index = (cells + self.examples[:, None] * table.shape[1]).flatten()
        return (
            table.flatten(0, 1).index_select(0, index).reshape(len(cells), 1, *window.lengths, -1)
        )

    def inside(self, window: Window, extent: tuple[int, ...]) -> Tensor:
        return (self._cells(window, extent) < math.prod(extent)).unsqueeze(1)

    def scatter(self, v: Tensor, window: Window, shape: tuple[int, ...]) -> Tensor:
        """A windowed dual at the full size (groups, rows, *shape)."""
        v = v.movedim(-1, 2).flatten(3)
        cells = self._cells(window, shape[1:]).flatten(1)[:, None, None].expand_as(v)
        full = v.new_zeros(*v.shape[:3], math.prod(shape[1:]) + 1).scatter_add_(3, cells, v)
        return full[..., :-1].unflatten(3, shape[1:])

    def _cells(self, window: Window, extent: tuple[int, ...]) -> Tensor:
        return self.grid.places(window, tuple(extent)).index_select(0, self.positions)
