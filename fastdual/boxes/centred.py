"""The dual network in centred coordinates, in which a backward row needs no bias or offset.

One forward pass, midway between each relaxation's lower and upper planes, gives every node its
middle point m. The gap is half the distance between the planes there, and σ is the input's support
function. The row of a neuron, with unit vector e, gives its greatest deviation H from m:

    m − H(−e) ≤ z ≤ m + H(e),    H(v) = Σ_layers |v̂|·gap + σ(v̂_input)

With parallel lines and a symmetric region H(−e) = H(e), so one pass gives both ends.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from fastdual.boxes.relaxations import CentredLines, CentredPlanes, CentredStep, CentredVectors
from fastdual.dual.backward import transpose_rows
from fastdual.dual.rounding import Rounding
from fastdual.dual.simplex import range_weights
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.layers import Affine, Entrywise, Layer, Lines
from fastdual.layers.base import Weighted, form_of
from fastdual.layers.forms import Diagonal, Filter, Form, Zero
from fastdual.layers.nonlinear import FusedStep, Nonlinear, PerGroup, Planes
from fastdual.layers.planar import VectorPlanes
from fastdual.regions.support import Support


@dataclass
class CentredNetwork:
    """Grows layer by layer, as the boxes become known."""

    graph: Graph
    layers: Mapping[str, Layer]
    supports: Mapping[str, Support]
    rounding: Rounding
    middle: dict[str, Tensor] = field(init=False)
    lines: dict[str, CentredLines] = field(default_factory=dict)  # of the entrywise layers
    # Of the other nonlinear layers.
    planes: dict[str, CentredVectors | CentredPlanes | CentredStep] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.middle = {name: support.centre for name, support in self.supports.items()}
        shortcuts = {}  # the nodes whose rows skip the layer before them, which is far wider
        for name, layer in self.layers.items():
            source = self.layers.get(layer.node.inputs[0])
            if source and isinstance(layer, Nonlinear) and layer.planes_past(source):
                shortcuts[name] = replace(layer.node, inputs=source.node.inputs)
        if shortcuts:
            self.graph = replace(self.graph, nodes={**self.graph.nodes, **shortcuts})

    @cached_property
    def forms(self) -> dict[str, Form | None]:
        return {name: form_of(self.layers.get(name)) for name in self.graph.nodes}

    def rescales(self, name: str) -> bool:
        """Whether the node only reshapes, scales or shifts one input."""
        return isinstance(self.forms[name], Diagonal) and len(self.graph.nodes[name].inputs) == 1

    def scale(self, name: str) -> Tensor | None:
        return form.scale if isinstance(form := self.forms[name], Diagonal) else None

    def source_of_rows(self, name: str) -> tuple[str, Tensor | None]:
        """Skip the reshapes, scales and shifts before a node, keeping the product of the scales."""
        scale = None
        while self.rescales(name):
            node = self.graph.nodes[name]
            if (factor := self.scale(name)) is not None:
                factor = factor.expand(node.shape).flatten()
                scale = factor if scale is None else scale * factor
            name = node.inputs[0]
        return name, scale

    def is_local(self, name: str) -> bool:
        """Whether each output's relaxation reads only its own entry, or its own vector."""
        return name in self.lines or isinstance(self.planes.get(name), CentredVectors)

    def kinds(self, target: str) -> tuple[object, ...]:
        """All that a plan of the target's rows may depend on, besides the graph."""
        return tuple(map(self._kind, self.graph.ancestors(target)))

    def _kind(self, name: str) -> object:
        if support := self.supports.get(name):
            return support.box_radius is None, support.takes_windows
        if (form := self.forms[name]) is None:
            return self.is_local(name)
        return type(form), form.axes if isinstance(form, Filter) else self.scale(name) is None

    @cached_property
    def laid_out(self) -> dict[Hashable, Any]:
        """The kernel's copies of lines and weights, which all targets share."""
        return {}

    @property
    def symmetric(self) -> bool:
        parts = (*self.lines.values(), *self.planes.values(), *self.supports.values())
        return all(part.symmetric for part in parts)

    def add_planes(
        self,
        layer: Nonlinear,
        planes: Planes,
        padding: Tensor | None,
        boxes: Sequence[Interval],
        parallel: bool,
    ) -> None:
        """`planes` and their `padding` have a row axis, and `boxes` none."""
        name = layer.node.name
        below, above = planes.at(*(self.middle[j].unsqueeze(1) for j in layer.node.inputs))
        gap = (above - below).squeeze(1) / 2
        self.middle[name] = middle = below.squeeze(1) + gap
        if padding is not None:
            self.rounding.cover(name, middle)
            # A row's rounding is charged as a share of H, which a negative gap makes too small.
            cancelling = gap.detach().clamp(max=0)
            gap = gap + padding.squeeze(1).sub(cancelling, alpha=2 * self.rounding.sum_share)
        if isinstance(planes, Lines):
            self.lines[name] = CentredLines(*_slope_and_skew(planes, below.shape, parallel), gap)
            return
        if isinstance(planes, VectorPlanes) and not layer.sums_to_one:
            shape = (*below.shape, layer.node.input_shapes[0][-1])
            self.planes[name] = CentredVectors(*_slope_and_skew(planes, shape, parallel), gap)
            return
        shares = None
        if layer.sums_to_one:
            # γ = w·v̂ amounts to the affine map p − w(Σp − 1), which changes no true p.
            shares = range_weights(layer.image(*boxes))
            self.middle[name] = middle - shares * (middle.sum(-1, keepdim=True) - 1)
            if padding is not None:
                moved = shares * (middle.abs().sum(-1, keepdim=True) + 1)
                self.rounding.cover(name, middle.abs() + moved)
        source = self.layers.get(layer.node.inputs[0])
        if source and (shortened := layer.planes_past(source)):
            planes = shortened(planes)
        self.planes[name] = CentredPlanes(planes, gap, parallel, shares)

    def add_fused(self, step: FusedStep, middle: Tensor) -> None:
        node = step.layer.node
        self.middle[node.name] = middle
        self.planes[node.name] = CentredStep(step, [self.middle[j] for j in node.inputs], middle)

    def step(
        self, name: str, v: Tensor, per_group: PerGroup
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        overwrite = name in self._unshared and not v.requires_grad
        if name in self.supports:
            return (), self.supports[name](v, per_group, overwrite)
        if name in self.lines:
            return self.lines[name].backward(v, per_group, overwrite)
        if name in self.planes:
            return self.planes[name].backward(v, per_group)
        if isinstance(self.forms[name], Zero):
            return (), v.new_zeros(v.shape[:2])
        layer = self.layers[name]
        assert isinstance(layer, Affine)
        return transpose_rows(layer, v), None

    @cached_property
    def _unshared(self) -> set[str]:
        """The nodes whose dual is always a new tensor, so that working in place harms nothing."""
        unshared: set[str] = set()
        for name in reversed(list(self.graph.nodes)):
            if all(
                isinstance(layer, Entrywise)
                or (isinstance(layer, Weighted) and layer.is_built_in)
                or (self.rescales(layer.node.name) and layer.node.name in unshared)
                for layer in (self.layers[j] for j in self.graph.consumers[name])
            ):
                unshared.add(name)
        return unshared


def _slope_and_skew(
    planes: Lines | VectorPlanes, shape: Sequence[int], parallel: bool
) -> tuple[Tensor, Tensor | None]:
    """The mean of the two slopes and half their difference, without the row axis of `shape`."""
    slope = planes.upper_slope.expand(shape).squeeze(1)
    if parallel:
        return slope, None
    skew = (slope - planes.lower_slope.expand(shape).squeeze(1)) / 2
    return slope - skew, skew
