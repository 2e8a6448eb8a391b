"""Backward rows for a convolutional layer's neurons, kept to the windows that they can see.

A group is one position in one example, and its rows are channels. A windowed dual has the shape
(groups, rows, *lengths, channels). It grows to the full size at the first node that cannot take
windows, or once a window is as large as the map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastdual.backward import walk
from fastdual.centred import CentredNetwork, signed, total
from fastdual.graph import one_hot
from fastdual.layers.convolution import Conv, pad_axes
from fastdual.layers.dense import ScaleShift
from fastdual.layers.structure import Add

# Up to this many entries, a window's map through a convolution is faster as one dense matrix.
MATRIX_LIMIT = 1 << 17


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


class WindowRows:
    """Gives the same values as `DenseRows`, for a target of shape (channels, *positions)."""

    def __init__(self, network: CentredNetwork, target: str) -> None:
        self.network, self.node = network, network.graph.nodes[target]
        self.positions = self.node.shape[1:]
        self.like = network.middle[target]
        rank = len(self.positions)
        self._unit = Window((1,) * rank, (0,) * rank, (1,) * rank)
        self.windows = self._plan()
        self.width = max(map(self._width, self.windows))
        self._matrices: dict[str, Tensor] = {}
        self._tables: dict[tuple[int, Window], tuple[Tensor, Tensor]] = {}
        self._places: dict[tuple[Window, tuple[int, ...]], Tensor] = {}

    @property
    def applies(self) -> bool:
        layers = self.network.layers
        return any(w and type(layers.get(name)) is Conv for name, w in self.windows.items())

    def by_group(self, neurons: Tensor) -> Tensor:
        return neurons.movedim(1, -1).reshape(-1, self.node.shape[0])

    def flat_index(self, groups: Tensor, columns: Tensor) -> Tensor:
        area = math.prod(self.positions)
        return groups // area * self.node.size + columns * area + groups % area

    def reach(self, groups: Tensor, columns: Tensor, both_signs: bool) -> Tensor:
        area = math.prod(self.positions)
        sites = _Sites(self, groups // area, groups % area)
        name, layer = self.node.name, self.network.layers[self.node.name]
        if isinstance(layer, Conv) and (matrix := self._matrix(layer)) is not None:
            # A unit row through the target's own convolution is just that channel's kernel.
            (source,), window = self.node.inputs, self._unit.through(layer)
            kernels = matrix.index_select(0, columns.flatten()).unflatten(0, columns.shape)
            kernels = signed(kernels, both_signs).unflatten(2, self._handed_shape(layer))
            duals = {source: self._refit(sites, kernels, window, source)}
        else:
            units = signed(one_hot(columns, self.node.shape[0], self.like), both_signs)
            duals = {name: units.unflatten(2, (*self._unit.lengths, -1))}
        return total(walk(self.network.graph, duals, partial(self._step, sites)))

    def _plan(self) -> dict[str, Window | None]:
        """The window in which each node gets its dual, or None for the full size."""
        windows: dict[str, Window | None] = {self.node.name: self._unit}
        for name in self.network.ancestors(self.node.name):
            node, window = self.network.graph.nodes[name], windows[name]
            if window and not (
                self._takes_windows(name) and math.prod(window.lengths) < math.prod(node.shape[1:])
            ):
                window = windows[name] = None
            handed = window and self._handed(name, window)
            for source in node.inputs:
                windows[source] = handed and handed.union(windows.get(source, handed))
        return windows

    def _takes_windows(self, name: str) -> bool:
        # Exact types: a user's subclass must go through its own transpose.
        layer = self.network.layers.get(name)
        if type(layer) is Conv:
            return layer.rank == len(self.positions)
        return layer is None or name in self.network.bands or type(layer) in (Add, ScaleShift)

    def _handed(self, name: str, window: Window) -> Window:
        layer = self.network.layers.get(name)
        return window.through(layer) if isinstance(layer, Conv) else window

    def _width(self, name: str) -> int:
        node, window = self.network.graph.nodes[name], self.windows[name]
        if window is None:
            return node.size
        handed = math.prod(self._handed(name, window).lengths)
        sizes = [shape[0] * handed for shape in node.input_shapes]
        return max([node.shape[0] * math.prod(window.lengths), *sizes])

    def _step(self, sites: _Sites, name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        window, layer = self.windows[name], self.network.layers.get(name)
        if window is None:
            return self.network.step(name, v, sites.whole)
        term, take = None, partial(sites.window, window)
        handed: Sequence[Tensor]
        if isinstance(layer, Conv):
            if self._needs_mask(name):
                v = v * sites.inside(window, layer.node.shape[1:]).unsqueeze(-1)
            handed = (self._convolve_back(layer, v),)
        elif isinstance(layer, ScaleShift):
            handed = (v * take(self._scale(layer)) if "scale" in layer.weights else v,)
        elif isinstance(layer, Add):
            handed = (v, v)
        else:
            handed, term = self.network.step(name, v, take)
        pairs = zip(self.network.graph.nodes[name].inputs, handed, strict=True)
        return [self._refit(sites, w, self._handed(name, window), j) for j, w in pairs], term

    def _needs_mask(self, name: str) -> bool:
        """Whether a dual can reach this node with entries over a later convolution's padding.

        Those stand for no neuron. A nonlinearity clears them, as its windows are zero there.
        """
        consumers = (j for j in self.network.graph.consumers[name] if self.windows.get(j))
        return any(
            isinstance(self.network.layers[j], Conv)
            or (j not in self.network.bands and self._needs_mask(j))
            for j in consumers
        )

    def _scale(self, layer: ScaleShift) -> Tensor:
        name = layer.node.name
        if name not in self._matrices:
            self._matrices[name] = layer.weights["scale"].expand_as(self.network.middle[name])
        return self._matrices[name]

    def _convolve_back(self, conv: Conv, v: Tensor) -> Tensor:
        matrix, shape = self._matrix(conv), self._handed_shape(conv)
        if matrix is None:
            return self._spread(conv, v.flatten(0, 1)).contiguous().unflatten(0, v.shape[:2])
        return (v.flatten(2) @ matrix).unflatten(2, shape)

    def _matrix(self, conv: Conv) -> Tensor | None:
        """The map from a convolution's window to its input's, unless it is too large."""
        name, window = conv.node.name, self.windows[conv.node.name]
        assert window is not None
        shape = (*window.lengths, conv.node.shape[0])
        size = math.prod(shape)
        if (
            name not in self._matrices
            and size * math.prod(self._handed_shape(conv)) <= MATRIX_LIMIT
        ):
            identity = torch.eye(size, dtype=self.like.dtype, device=self.like.device)
            self._matrices[name] = self._spread(conv, identity.unflatten(1, shape)).flatten(1)
        return self._matrices.get(name)

    def _handed_shape(self, conv: Conv) -> tuple[int, ...]:
        window = self.windows[conv.node.name]
        assert window is not None
        return (*window.through(conv).lengths, conv.node.input_shapes[0][0])

    def _spread(self, conv: Conv, rows: Tensor) -> Tensor:
        lengths = self._handed_shape(conv)[:-1]
        return conv.spread(rows.movedim(-1, 1), [0] * len(lengths), lengths).movedim(1, -1)

    def _refit(self, sites: _Sites, v: Tensor, window: Window, name: str) -> Tensor:
        """Move a dual from `window` to the form in which the node `name` takes it."""
        wanted = self.windows[name]
        if wanted is None:
            return sites.scatter(v, window, self.network.graph.nodes[name].shape)
        before = (have - want for have, want in zip(window.starts, wanted.starts, strict=True))
        after = (want - have for have, want in zip(window.ends, wanted.ends, strict=True))
        return pad_axes(v, [*zip(before, after, strict=True), (0, 0)])

    def table(self, tensor: Tensor, window: Window) -> Tensor:
        """(batch, channels, *map) as (batch, cells + 1, channels), with zeros in the last cell."""
        if (id(tensor), window) not in self._tables:
            table = pad_axes(tensor.flatten(2).mT, [(0, 1), (0, 0)]).contiguous()
            self._tables[id(tensor), window] = tensor, table  # holding it keeps its id unique
        return self._tables[id(tensor), window][1]

    def places(self, window: Window, extent: tuple[int, ...]) -> Tensor:
        """The flat cell under each entry of each position's window; one past the last if none."""
        if (window, extent) not in self._places:
            rank, device = len(extent), self.like.device
            cells = torch.zeros((), dtype=torch.long, device=device)
            inside = torch.ones((), dtype=torch.bool, device=device)
            for axis, length in enumerate(extent):
                origins = torch.arange(self.positions[axis], device=device) * window.steps[axis]
                index = origins[:, None] + torch.arange(window.lengths[axis], device=device)
                view = [1] * 2 * rank
                view[axis], view[rank + axis] = index.shape
                index = index.reshape(view) + window.starts[axis]
                cells, inside = cells * length + index, inside & (index >= 0) & (index < length)
            cells = torch.where(inside, cells, math.prod(extent))
            self._places[window, extent] = cells.flatten(0, rank - 1)
        return self._places[window, extent]


@dataclass(frozen=True)
class _Sites:
    """Where each group of one chunk sits: its example and its position in the target."""

    rows: WindowRows
    examples: Tensor
    positions: Tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self.examples).unsqueeze(1)

    def window(self, window: Window, tensor: Tensor) -> Tensor:
        table = self.rows.table(tensor, window)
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
        return self.rows.places(window, tuple(extent)).index_select(0, self.positions)
