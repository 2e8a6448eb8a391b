"""Ends that are exactly 0, such as the lower end of a sum of ReLUs.

Room for rounding moves such an end just past 0, and a stable neuron would then count as unstable.
Interval arithmetic on each end alone can show that it is not.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.dual.rounding import Rounding
from fastdual.graph.dag import Graph
from fastdual.graph.interval import Interval
from fastdual.layers import Affine, Layer
from fastdual.layers.nonlinear import Nonlinear
from fastdual.regions.support import BoxSupport


@dataclass(frozen=True)
class ExactZeros:
    """It reads the sweep's screens and boxes as they grow."""

    graph: Graph
    layers: Mapping[str, Layer]
    rounding: Rounding
    screens: Mapping[str, BoxSupport]
    boxes: Mapping[str, Interval]

    def restored(self, name: str, box: Interval) -> Interval:
        """`box`, with each end that is barely past 0 put back where intervals allow it."""
        with torch.no_grad():
            room = (box.upper - box.lower).mul_(2 * self.rounding.sum_share)
            if (error := self.rounding.error(name)) is not None:
                room.add_(error, alpha=2)
            past = box.upper.minimum(-box.lower)
            doubtful = (past > 0).logical_and_(past <= room)
        if not doubtful.any():
            return box
        (examples,) = doubtful.reshape(len(past), -1).any(1).nonzero(as_tuple=True)
        if (ends := self._interval(name, examples)) is None:
            return box
        lower, upper, doubtful = box.lower[examples], box.upper[examples], doubtful[examples]
        lower = ends.lower.where(doubtful & (ends.lower >= 0), lower)
        upper = ends.upper.where(doubtful & (ends.upper <= 0), upper)
        return Interval(
            box.lower.index_copy(0, examples, lower), box.upper.index_copy(0, examples, upper)
        )

    def _interval(self, target: str, examples: Tensor) -> Interval | None:
        """A node's box end by end, from the nonlinearities and the inputs before it."""
        passed = self.graph.ancestors(target, lambda j: isinstance(self.layers.get(j), Affine))
        found: dict[str, Interval] = {}
        for name in reversed(passed):
            layer, sources = self.layers.get(name), self.graph.nodes[name].inputs
            if isinstance(layer, Affine):
                ends = self.rounding.ends(layer, [found[j] for j in sources], examples)
            elif isinstance(layer, Nonlinear):
                ends = self.rounding.image(layer, [self.boxes[j] for j in sources]).pick(examples)
            else:
                screen = self.screens[name]
                box = screen.ends or self.rounding.around(name, screen.centre, screen.radius)
                ends = box.pick(examples)
            if ends is None:
                return None
            found[name] = ends
        return found[target]
