"""Backward rows for a convolutional layer's neurons, kept to their receptive fields, or windows.

A group is one position in one example, and its rows are channels. A windowed dual has the shape
(groups, rows, *lengths, channels). It grows to the full size at the first node that cannot take
windows, or once a window is as large as the map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.rows.dense import signed, total
from fastdual.boxes.rows.window_geometry import Grid, Sites, Window
from fastdual.dual.backward import walk
from fastdual.graph.tensors import one_hot
from fastdual.layers.convolution import Conv
from fastdual.layers.forms import Diagonal
from fastdual.layers.spreading import pad_axes

# Up to this many entries, a window's map through a convolution is faster as one dense matrix.
MATRIX_LIMIT = 1 << 17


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
        self._grid = Grid(self.positions, self.like.device)

    @property
    def applies(self) -> bool:
        layers = self.network.layers
        return any(w and type(layers.get(name)) is Conv for name, w in self.windows.items())

    def by_group(self, neurons: Tensor) -> Tensor:
        return neurons.movedim(1, -1).reshape(-1, self.node.shape[0])

    def flat_index(self, groups: Tensor, columns: Tensor) -> Tensor:
        area = math.prod(self.positions)
        return groups // area * self.node.size + columns * area + groups % area

    def deviation(self, groups: Tensor, columns: Tensor, signs: Tensor | None) -> Tensor:
        area = math.prod(self.positions)
        sites = Sites(self._grid, groups // area, groups % area)
        name, layer = self.node.name, self.network.layers[self.node.name]
        if isinstance(layer, Conv) and (matrix := self._matrix(layer)) is not None:
            # A unit row through the target's own convolution is just that channel's kernel.
            (source,), window = self.node.inputs, self._unit.through(layer)
            if signs is not None:
                matrix, columns = torch.cat([matrix, -matrix]), columns + len(matrix) * (signs < 0)
            kernels = matrix.index_select(0, columns.flatten()).unflatten(0, columns.shape)
            kernels = kernels.unflatten(2, self._handed_shape(layer))
            duals = {source: self._refit(sites, kernels, window, source)}
        else:
            units = signed(one_hot(columns, self.node.shape[0], self.like), signs)
            duals = {name: units.unflatten(2, (*self._unit.lengths, -1))}
        return total(walk(self.network.graph, duals, partial(self._step, sites)))

    def _plan(self) -> dict[str, Window | None]:
        """The window in which each node gets its dual, or None for the full size."""
        windows: dict[str, Window | None] = {self.node.name: self._unit}
        for name in self.network.graph.ancestors(self.node.name):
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
        layer, node = self.network.layers.get(name), self.network.graph.nodes[name]
        if type(layer) is Conv:  # a user's subclass must go through its own transpose
            return layer.rank == len(self.positions)
        if isinstance(self.network.forms[name], Diagonal):
            return node.input_shapes[0] == node.shape
        return name in self.network.lines if layer else self.network.supports[name].takes_windows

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

    def _step(self, sites: Sites, name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        window, layer = self.windows[name], self.network.layers.get(name)
        if window is None:
            return self.network.step(name, v, sites.whole)
        term, per_group = None, partial(sites.window, window)
        sources = self.network.graph.nodes[name].inputs
        handed: Sequence[Tensor]
        if isinstance(layer, Conv):
            if self._needs_mask(name):
                v = v * sites.inside(window, layer.node.shape[1:]).unsqueeze(-1)
            handed = (self._convolve_back(layer, v),)
        elif isinstance(form := self.network.forms[name], Diagonal):
            if form.scale is not None:
                # The same tensor each time, so that the grid makes its table only once.
                scale = form.scale.expand_as(self.network.middle[name])
                v = v * per_group(self._matrices.setdefault(name, scale))
            handed = [v] * len(sources)
        else:
            handed, term = self.network.step(name, v, per_group)
        pairs = zip(sources, handed, strict=True)
        return [self._refit(sites, w, self._handed(name, window), j) for j, w in pairs], term

    def _needs_mask(self, name: str) -> bool:
        """Whether a dual can reach this node with entries over a later convolution's padding.

        Those stand for no neuron, and must be cleared. A nonlinearity does so, as its slopes are 0.
        """
        consumers = (j for j in self.network.graph.consumers[name] if self.windows.get(j))
        return any(
            isinstance(self.network.layers[j], Conv)
            or (j not in self.network.lines and self._needs_mask(j))
            for j in consumers
        )

    def _convolve_back(self, conv: Conv, v: Tensor) -> Tensor:
        matrix, shape = self._matrix(conv), self._handed_shape(conv)
        if matrix is None:
            return self._spread(conv, v.flatten(0, 1)).unflatten(0, v.shape[:2])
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

    def _refit(self, sites: Sites, v: Tensor, window: Window, name: str) -> Tensor:
        """Move a dual from `window` to the form in which the node `name` takes it."""
        wanted = self.windows[name]
        if wanted is None:
            return sites.scatter(v, window, self.network.graph.nodes[name].shape)
        before = (have - want for have, want in zip(window.starts, wanted.starts, strict=True))
        after = (want - have for have, want in zip(window.ends, wanted.ends, strict=True))
        return pad_axes(v, [*zip(before, after, strict=True), (0, 0)])
