"""The window in which each node gets the duals of a target's rows. A graph keeps it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.rows.window_geometry import Window
from fastdual.layers.forms import Diagonal, Filter, Moves, Zero

T = TypeVar("T")


@dataclass(frozen=True)
class WindowPlan:
    unit: Window  # of the target's own neurons
    windows: dict[str, Window | None]  # None stands for the full size
    handed: dict[str, Window] = field(default_factory=dict)  # by each convolution
    places: dict[str, list[Tensor]] = field(default_factory=dict)  # of the `Moves`
    # The nodes whose dual can have entries over a later convolution's padding, which stand for no
    # neuron. A convolution must clear them. Slopes and scales do so anyway, as they are 0 there.
    unclean: set[str] = field(default_factory=set)
    _tables: dict[Hashable, Any] = field(default_factory=dict)

    @staticmethod
    def of(network: CentredNetwork, target: str) -> WindowPlan | None:
        """None if no convolution would get a window."""
        key = "windows", target, network.kinds(target)
        return network.graph.planned(key, partial(_plan, network, target))

    def table(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, which depends only on the geometry, once for each key."""
        if key not in self._tables:
            with torch.inference_mode(False):
                self._tables[key] = make()
        table: T = self._tables[key]
        return table


def _plan(network: CentredNetwork, target: str) -> WindowPlan | None:
    nodes, passed = network.graph.nodes, network.graph.ancestors(target)
    filters = (form for name in passed if isinstance(form := network.forms[name], Filter))
    rank = next((len(form.axes) for form in filters), 0)
    if not 0 < rank < len(nodes[target].shape):
        return None
    unit = Window.unit(nodes[target].shape[1 : 1 + rank])
    plan = WindowPlan(unit, {target: unit})
    for name in filter(plan.windows.__contains__, passed):
        node, form, window = nodes[name], network.forms[name], plan.windows[name]
        if not _takes_windows(network, name, rank):
            window = None
        if window and isinstance(form, Filter):
            plan.handed[name] = window.through(form)
            # A transposed convolution takes a wider one, in which its taps fall alike everywhere.
            window = plan.handed[name].inputs(form) if form.transposed else window
        if window and math.prod(window.lengths) >= math.prod(window.extent(node.shape)):
            window = None
            plan.handed.pop(name, None)
        plan.windows[name] = window
        for source, own in zip(node.inputs, _handed(network, plan, name), strict=False):
            plan.windows[source] = own and own.union(plan.windows.get(source, own))
        if window and not any(map(any, window.overhang(window.extent(node.shape)))):
            plan.unclean.discard(name)
        passes_on = name in plan.unclean and isinstance(form, Diagonal) and form.scale is None
        if window and (isinstance(form, Filter) or passes_on):
            plan.unclean.update(node.inputs)
    return plan if plan.handed else None


def _takes_windows(network: CentredNetwork, name: str, rank: int) -> bool:
    node, form = network.graph.nodes[name], network.forms[name]
    if name in network.supports:
        return network.supports[name].takes_windows
    if isinstance(form, Filter):
        if form.transposed and any(axis.span < axis.stride for axis in form.axes):
            return False
        return len(form.axes) == rank == len(node.shape) - 1 == len(node.input_shapes[0]) - 1
    if isinstance(form, Diagonal):
        return node.input_shapes[0] == node.shape
    return isinstance(form, Moves | Zero) or network.is_local(name)


def _handed(network: CentredNetwork, plan: WindowPlan, name: str) -> list[Window | None]:
    """The windows that the node's inputs must hold."""
    node, form, window = network.graph.nodes[name], network.forms[name], plan.windows[name]
    if window and isinstance(form, Filter):
        window = plan.handed[name]
    elif window and isinstance(form, Moves):
        plan.places[name] = [*form.places()]
        return [
            window.moved(places, node.shape, shape) if len(shape) > len(window.spans) else None
            for places, shape in zip(plan.places[name], node.input_shapes, strict=True)
        ]
    return [] if isinstance(form, Zero) else [window] * len(node.inputs)
