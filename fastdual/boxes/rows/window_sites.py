"""Reads the windows of a chunk of rows from whole maps, and moves duals between windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.boxes.rows.window_geometry import Window, coordinates
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.graph.tensors import Shape
from fastdual.layers.unfolding import pad_axes

NOWHERE = 1 << 50  # a place beyond every window


@dataclass(frozen=True)
class Sites:
    """Where each group of one chunk sits: its example and its position in the target."""

    plan: WindowPlan
    examples: Tensor
    positions: Tensor
    # What all of a target's chunks share: each tensor that was read, and its table, by its id.
    tables: dict[int, tuple[Tensor, Tensor]]
    _cells: dict[tuple[Window, Shape], Tensor] = field(default_factory=dict)
    _lines: dict[tuple[Window, Shape], Tensor] = field(default_factory=dict)

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.examples).unsqueeze(1)

    def window(self, window: Window, tensor: Tensor) -> Tensor:
        """Each group's part of (batch or 1, channels, *map, ...), with zeros beyond the map."""
        shape = tuple(tensor.shape[1:])
        if id(tensor) not in self.tables:  # holding the tensor keeps its id unique
            self.tables[id(tensor)] = tensor, _by_cell(tensor, len(window.spans), 0).flatten(0, 1)
        key = window, window.extent(shape)
        lines = self.cells(*key)
        if len(tensor) > 1:
            if key not in self._lines:
                self._lines[key] = lines.add(self.examples[:, None], alpha=math.prod(key[1]) + 1)
            lines = self._lines[key]
        part = self.tables[id(tensor)][1].index_select(0, lines.flatten())
        return part.view(len(lines), 1, *window.of_dual(shape))

    def cells(self, window: Window, extent: Shape) -> Tensor:
        """(groups, cells of the window): the flat cell of the map, or one past the last if none."""
        if (window, extent) not in self._cells:
            make = partial(_all_windows, window, extent, self.positions.device)
            corners, windows = self.plan.table(
                ("cells", window, extent, self.positions.device), make
            )
            self._cells[window, extent] = windows[corners[self.positions]].flatten(1)
        return self._cells[window, extent]

    def inside(self, window: Window, shape: Shape) -> Tensor:
        extent = window.extent(shape)
        return (self.cells(window, extent) < math.prod(extent)).view(-1, 1, *window.lengths, 1)

    def refit(self, v: Tensor, window: Window, wanted: Window | None, shape: Shape) -> Tensor:
        """A node's dual in a window that holds its own, or at the full size."""
        if wanted is None:
            return self._spread(v, window, shape)
        if wanted == window:
            return v
        padding = self.plan.table(("padding", window, wanted), partial(window.padding_to, wanted))
        if padding is not None:
            return pad_axes(v, [*padding, *[(0, 0)] * (len(shape) - len(padding))])
        in_order = partial(torch.arange, 1, math.prod(shape) + 1, device="cpu")
        return self.move(v, window, shape, None, in_order, wanted, shape)

    def move(
        self,
        v: Tensor,
        window: Window,
        shape: Shape,
        key: Hashable,
        places: Callable[[], Tensor],
        wanted: Window | None,
        source: Shape,
    ) -> Tensor:
        """The dual that `Moves` hands to an input of the shape `source`. `key` names the places."""

        def make() -> tuple[Tensor, ...]:
            codes, corners = _codes(places(), wanted, source)
            codes = _by_cell(codes.view(1, *shape), len(window.spans), NOWHERE)[0]
            return tuple(table.to(v.device) for table in (codes, *corners))

        codes, *corners = self.plan.table(("moves", key, shape, wanted, v.device), make)
        index = codes.index_select(0, self.cells(window, window.extent(shape)).flatten())
        index = index.view(len(v), 1, -1)
        for own in corners:
            index = index - own[self.positions].view(-1, 1, 1)
        result = wanted.of_dual(source) if wanted else source
        size, v = math.prod(result), v.flatten(2)
        moved = v.new_zeros(*v.shape[:2], size + 1)
        moved = moved.scatter_add_(2, index.clamp(max=size).expand_as(v), v)
        return moved[..., :-1].unflatten(2, result)

    def _spread(self, v: Tensor, window: Window, shape: Shape) -> Tensor:
        extent, rank = window.extent(shape), len(window.spans)
        v = v.movedim(2 + rank, 2).flatten(3, 2 + rank)
        cells = self.cells(window, extent).view(len(v), 1, 1, -1, *[1] * (v.dim() - 4))
        full = v.new_zeros(*v.shape[:3], math.prod(extent) + 1, *v.shape[4:])
        return full.scatter_add_(3, cells.expand_as(v), v)[:, :, :, :-1].unflatten(3, extent)


def _by_cell(tensor: Tensor, rank: int, beyond: int) -> Tensor:
    """(batch, channels, *map, ...) as (batch, cells + 1, the rest), with `beyond` in the last."""
    cells = tensor.flatten(2, 1 + rank).transpose(1, 2).flatten(2)
    return F.pad(cells, (0, 0, 0, 1), value=beyond).contiguous()


def _all_windows(window: Window, extent: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each position's corner, and a view that gives the cells of the window at any corner."""
    size, overhang = math.prod(extent), window.overhang(extent)
    # Counted back from the end, so that the padding's 0 is one past the last.
    cells = size + pad_axes(torch.arange(-size, 0, device=device).view(extent), overhang)
    strides = cells.stride()
    origin = sum(before * stride for (before, _), stride in zip(overhang, strides, strict=True))
    last = sum(
        (length - 1) * stride for length, stride in zip(window.lengths, strides, strict=True)
    )
    windows = cells.as_strided((cells.numel() - last, *window.lengths), (1, *strides))
    return (origin + window.corners(strides)).to(device), windows


def _codes(places: Tensor, wanted: Window | None, shape: Shape) -> tuple[Tensor, list[Tensor]]:
    """Where each place falls in a dual. In a window, that is less each position's own corner."""
    flat, corners = places - 1, []
    if wanted:
        rank = len(wanted.spans)
        dual, rest = wanted.of_dual(shape), math.prod(shape[1 + rank :])
        strides = [math.prod(dual[axis + 1 :]) for axis in range(rank)]
        along = zip(coordinates(flat, shape, rank), strides, strict=True)
        within_cell = flat // math.prod(shape[1:]) * rest + flat % rest
        flat = sum((own * stride for own, stride in along), within_cell)
        corners = [wanted.corners(strides)]
    return flat.masked_fill(places == 0, NOWHERE), corners
