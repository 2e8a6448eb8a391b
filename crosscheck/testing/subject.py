"""What is tested: a layer class, and the node that it is tried on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastdual.graph import Node, Shape
from fastdual.layers import Curve, Elementwise, Layer, PiecewiseLinear

Range = tuple[float, float]
EVERYWHERE: Range = (-math.inf, math.inf)


@dataclass(frozen=True)
class LayerCase:
    """Shapes are per example.

    output_shape: needed only where `forward` reads it from the node.
    domain: the closed range that every input stays in.
    guards_domain: outside the domain the layer claims nothing false, so boxes go there too.
    kinks: points besides 0 and the layer's own `kinks` at which boxes should end.
    reference: the function that `forward` must equal, on float64 batches.
    output_range: the layer may assume that its outputs lie in it, as a normalisation's do.
    """

    shapes: tuple[Shape, ...]
    output_shape: Shape | None = None
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    domain: Range = EVERYWHERE
    kinks: tuple[float, ...] = ()
    reference: Callable[..., Tensor] | None = None
    output_range: Range = EVERYWHERE
    guards_domain: bool = False


@dataclass(frozen=True)
class Subject:
    layer: type[Layer]
    case: LayerCase

    @property
    def name(self) -> str:
        return self.layer.__name__

    @property
    def entrywise(self) -> bool:
        return issubclass(self.layer, Curve | Elementwise)

    @cached_property
    def shape(self) -> Shape:
        """The shape of one example's output."""
        if self.case.output_shape is not None:
            return self.case.output_shape
        probe = self.layer(self._node(self.case.shapes[0]), self.weights(torch.float64))
        ones = (torch.ones(1, *shape, dtype=torch.float64) for shape in self.case.shapes)
        return tuple(probe.forward(*(z.clamp(*self.case.domain) for z in ones)).shape[1:])

    def weights(self, *dtypes: torch.dtype) -> dict[str, Tensor]:
        """Fresh copies, converted to each dtype in turn."""
        weights = {key: weight.clone() for key, weight in self.case.weights.items()}
        for dtype in dtypes:
            weights = {k: w.to(dtype) if w.is_floating_point() else w for k, w in weights.items()}
        return weights

    def build(self, *dtypes: torch.dtype) -> Layer:
        return self.layer(self._node(self.shape), self.weights(*dtypes))

    def kinks(self, shape: Shape) -> Tensor:
        """(count, *shape): the places where something special may happen."""
        layer = self.build(torch.float64)
        own = layer.kinks() if isinstance(layer, PiecewiseLinear) else []
        places = (0.0, *self.case.kinks, *own)
        kinks = torch.stack([torch.as_tensor(k, dtype=torch.float64).expand(shape) for k in places])
        return kinks.nan_to_num(posinf=0.0, neginf=0.0)

    def _node(self, shape: Shape) -> Node:
        shapes = self.case.shapes
        inputs = tuple(f"z{position}" for position in range(len(shapes)))
        return Node(self.name, self.name, shape, inputs, shapes, self.case.options, {}, self.name)
