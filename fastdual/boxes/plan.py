"""Which nodes get a box, and which of those are worth backward rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers import Elementwise, Entrywise, Layer
from fastdual.layers.bilinear import Normalise
from fastdual.layers.dense import ScaleShift
from fastdual.layers.nonlinear import Nonlinear
from fastdual.layers.planar import Planar
from fastdual.layers.softmax import Differences
from fastdual.layers.structure import Gather, Permute, Reshape

# A softmax over n entries has n(n − 1)/2 differences. Past this n they come from the scores' boxes.
LONGEST_SOFTMAX = 32


def only_relus(layers: Mapping[str, Layer]) -> bool:
    nonlinear = (layer for layer in layers.values() if isinstance(layer, Nonlinear))
    return all(layer.node.op == "relu" and isinstance(layer, Elementwise) for layer in nonlinear)


@dataclass(frozen=True)
class BoxPlan:
    readers: dict[str, list[Nonlinear]]  # by the node that they read
    derived: set[str]  # nodes whose box is the image of earlier boxes, and takes no rows
    whole: set[str]  # those earlier boxes, which need rows even where a ReLU is stable

    @staticmethod
    def of(layers: Mapping[str, Layer]) -> BoxPlan:
        plan = BoxPlan({}, set(), set())
        for layer in layers.values():
            if isinstance(layer, Nonlinear):
                for source in layer.node.inputs:
                    plan.readers.setdefault(source, []).append(layer)
        if not only_relus(layers):
            for name in reversed(list(layers)):
                if name in plan.boxed and (sources := _imaged_from(name, layers)):
                    plan.derived.add(name)
                    plan.whole.update(sources)
                elif name not in plan.boxed and isinstance(layers[name], Normalise):
                    plan.derived.add(name)  # its limit cuts its other planes, which takes a β
        return plan

    @property
    def boxed(self) -> set[str]:
        return {*self.readers, *self.whole, *self.derived}

    def needs_rows(self, name: str, screen: Interval) -> Tensor:
        """The neurons for which a tighter box than the screen's would gain something."""
        readers = self.readers.get(name, [])
        entrywise = [layer for layer in readers if isinstance(layer, Entrywise)]
        if name in self.whole or len(entrywise) < len(readers):
            return screen.lower != screen.upper
        first, *others = (layer.is_relaxed(*screen) for layer in entrywise)
        return torch.stack([first, *others]).any(0) if others else first


def _imaged_from(name: str, layers: Mapping[str, Layer]) -> tuple[str, ...]:
    """The nodes whose boxes give this one's as well as its own rows would, if there are any."""
    layer, repeated = layers.get(name), False
    if isinstance(layer, Differences) and layer.node.shape[-1] > LONGEST_SOFTMAX:
        return layer.node.inputs
    while layer is not None and _keeps_every_entry(layer):
        repeated |= isinstance(layer, Gather)
        name = layer.node.inputs[0]
        layer = layers.get(name)
    if isinstance(layer, Elementwise | Planar):
        return layer.node.inputs
    return (name,) if repeated else ()


def _keeps_every_entry(layer: Layer) -> bool:
    if isinstance(layer, Gather):
        return layer.node.size >= torch.Size(layer.node.input_shapes[0]).numel()
    return isinstance(layer, Reshape | Permute | ScaleShift)
