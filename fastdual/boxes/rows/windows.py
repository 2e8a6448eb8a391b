"""Backward rows for the neurons of a map, kept to their receptive fields, or windows.

A group is one position in one example, and its rows are channels. A windowed dual has the shape
(groups, rows, *lengths, channels, ...). It grows to the full size at the first node that cannot
take windows, or once a window is as large as the map.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.rows.dense import signed, total
from fastdual.boxes.rows.window_geometry import Window
from fastdual.boxes.rows.window_plan import WindowPlan
from fastdual.boxes.rows.window_sites import Sites
from fastdual.dual.backward import walk
from fastdual.graph.tensors import Shape, one_hot
from fastdual.layers.forms import Diagonal, Filter, Moves

# Up to this many entries, a window's map through a convolution is faster as one dense matrix.
MATRIX_LIMIT = 1 << 17


class WindowRows:
    """Gives the same values as `DenseRows`, for a target of shape (channels, *positions, ...)."""

    def __init__(self, network: CentredNetwork, target: str, plan: WindowPlan) -> None:
        self.network, self.plan, self.nodes = network, plan, network.graph.nodes
        self.node, self.like = self.nodes[target], network.middle[target]
        self.area = math.prod(plan.unit.extent(self.node.shape))
        self.depth = self.node.size // self.area // self.node.shape[0]  # of the axes after the map
        self.width = max(map(self._width, plan.windows))
        self._matrices: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def by_group(self, neurons: Tensor) -> Tensor:
        by_channel = neurons.reshape(len(neurons), -1, self.area, self.depth)
        return by_channel.transpose(1, 2).reshape(len(neurons) * self.area, -1)

    def flat_index(self, groups: Tensor, columns: Tensor) -> Tensor:
        # The group is example·area + position, and the index needs example·size + position·depth.
        skipped = self.node.size - self.area * self.depth
        if self.depth == 1:
            return groups.add(groups // self.area, alpha=skipped).add(columns, alpha=self.area)
        corners = (groups * self.depth).add(groups // self.area, alpha=skipped)
        return corners + columns // self.depth * (self.area * self.depth) + columns % self.depth

    def deviation(self, groups: Tensor, columns: Tensor, signs: Tensor | None) -> Tensor:
        sites = Sites(self.plan, groups // self.area, groups % self.area, self._tables)
        name, window = self.node.name, self.plan.unit
        form = self.network.forms[name]
        if isinstance(form, Filter) and (kernels := self._kernels(form)) is not None:
            # A unit row through the target's own convolution is just that channel's kernel.
            seeds = kernels.index_select(0, columns.flatten()).unflatten(0, columns.shape)
            (name,), window = self.node.inputs, self.plan.handed[name]
        else:
            seeds = one_hot(columns, self.node.size // self.area, self.like)
        seeds = signed(seeds, signs).unflatten(2, window.of_dual(self.nodes[name].shape))
        duals = {name: self._refit(sites, seeds, window, name)}
        return total(walk(self.network.graph, duals, partial(self._step, sites)))

    def _width(self, name: str) -> int:
        node, window = self.nodes[name], self.plan.windows[name]
        if window is None:
            return node.size
        handed = math.prod(self._handed_shape(name)) if name in self.plan.handed else 0
        return max(handed, math.prod(window.of_dual(node.shape)))

    def _step(self, sites: Sites, name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        node, form, window = self.nodes[name], self.network.forms[name], self.plan.windows[name]
        if window is None:
            return self.network.step(name, v, sites.whole)
        if isinstance(form, Moves):
            return [self._move(sites, v, window, name, j) for j in range(len(node.inputs))], None
        term, per_group = None, partial(sites.window, window)
        handed: Sequence[Tensor]
        if isinstance(form, Filter):
            if name in self.plan.unclean:
                v = v * sites.inside(window, node.shape)
            handed, window = (self._convolve_back(name, form, v),), self.plan.handed[name]
        elif isinstance(form, Diagonal):
            if form.scale is not None:
                # The same tensor each time, so that its table is made only once.
                v = v * per_group(self._scales.setdefault(name, form.scale.expand(1, *node.shape)))
            handed = [v] * len(node.inputs)
        else:
            handed, term = self.network.step(name, v, per_group)
        pairs = zip(node.inputs, handed, strict=False)
        return [self._refit(sites, w, window, source) for source, w in pairs], term

    def _refit(self, sites: Sites, v: Tensor, window: Window, name: str) -> Tensor:
        """Move a dual from `window` to the form in which the node `name` takes it."""
        return sites.refit(v, window, self.plan.windows[name], self.nodes[name].shape)

    def _move(self, sites: Sites, v: Tensor, window: Window, name: str, number: int) -> Tensor:
        node, places = self.nodes[name], self.plan.places[name][number]
        wanted, source = self.plan.windows[node.inputs[number]], node.input_shapes[number]
        return sites.move(v, window, node.shape, (name, number), lambda: places, wanted, source)

    def _convolve_back(self, name: str, form: Filter, v: Tensor) -> Tensor:
        matrix = self._matrix(name, form)
        if matrix is None:
            return self._spread(name, form, v.flatten(0, 1)).unflatten(0, v.shape[:2])
        return (v.flatten(2) @ matrix).unflatten(2, self._handed_shape(name))

    def _kernels(self, form: Filter) -> Tensor | None:
        """The rows of the target's own convolution, if they are the same at every position."""
        name = self.node.name
        if self.plan.windows[name] != self.plan.unit or form.transposed:
            return None
        is_plain = form.groups == 1 and all(axis.dilation == 1 for axis in form.axes)
        if is_plain and name not in self._matrices:
            self._matrices[name] = form.weight.movedim(1, -1).flatten(1)
        return self._matrix(name, form)

    def _matrix(self, name: str, form: Filter) -> Tensor | None:
        """The map from a convolution's window to its input's, unless it is too large."""
        window = self.plan.windows[name]
        assert window is not None
        shape = window.of_dual(self.nodes[name].shape)
        size = math.prod(shape)
        is_small = size * math.prod(self._handed_shape(name)) <= MATRIX_LIMIT
        if is_small and name not in self._matrices:
            identity = torch.eye(size, dtype=self.like.dtype, device=self.like.device)
            self._matrices[name] = self._spread(name, form, identity.unflatten(1, shape)).flatten(1)
        return self._matrices.get(name)

    def _handed_shape(self, name: str) -> Shape:
        return self.plan.handed[name].of_dual(self.nodes[name].input_shapes[0])

    def _spread(self, name: str, form: Filter, rows: Tensor) -> Tensor:
        lengths = self.plan.handed[name].lengths
        return form.spread(rows.movedim(-1, 1), [0] * len(lengths), lengths).movedim(1, -1)
