"""The dual network in coordinates centred on one pass through the relaxation's middle lines.

There every bias and offset has gone into the middle point m, and a neuron's box is

    m − H(−e) ≤ z ≤ m + H(e),    H(v) = Σ_layers |v̂|·gap + σ(v̂_input)

With parallel lines and a symmetric region H(−e) = H(e), so one pass gives both ends.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from fastdual.backward import transpose_rows, unit_duals, walk
from fastdual.graph import Graph, row_dot
from fastdual.layers import Affine, Elementwise, Layer, Lines
from fastdual.layers.convolution import Conv
from fastdual.layers.dense import Linear
from fastdual.layers.structure import Reshape
from fastdual.support import Support, Take

# Copying a row of W costs as much as multiplying it with this many duals.
PRUNE_OVERHEAD = 30
# In a narrower W the copies of the duals cost more than the products that are saved.
PRUNE_FROM_WIDTH = 256


@dataclass(frozen=True)
class Band:
    """Two lines as (slope·δ) ± (skew·δ + gap) in δ = z − m. Parallel lines have no skew."""

    slope: Tensor
    skew: Tensor | None
    gap: Tensor

    def backward(self, v: Tensor, take: Take, overwrite: bool) -> tuple[Sequence[Tensor], Tensor]:
        size, slope = v.abs(), take(self.slope)
        handed = v.mul_(slope) if overwrite else v * slope
        if self.skew is not None:
            handed = handed.addcmul_(size, take(self.skew))
        return (handed,), row_dot(size, take(self.gap))

    @cached_property
    def live(self) -> tuple[Tensor, Tensor]:
        """Each example's neurons with those that hand anything back first, and how many do."""
        live = self.slope != 0 if self.skew is None else (self.slope != 0) | (self.skew != 0)
        return live.argsort(dim=1, descending=True, stable=True), live.sum(1)


@dataclass
class CentredNetwork:
    """Grows layer by layer, as the boxes become known."""

    graph: Graph
    layers: Mapping[str, Layer]
    supports: Mapping[str, Support]
    middle: dict[str, Tensor] = field(init=False)
    bands: dict[str, Band] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.middle = {name: support.centre for name, support in self.supports.items()}

    @property
    def symmetric(self) -> bool:
        return all(band.skew is None for band in self.bands.values()) and all(
            support.symmetric for support in self.supports.values()
        )

    def add_affine(self, layer: Affine) -> None:
        self.middle[layer.node.name] = layer.forward(*(self.middle[j] for j in layer.node.inputs))

    def add_lines(self, layer: Layer, lines: Lines, parallel: bool) -> None:
        m = self.middle[layer.node.inputs[0]]
        below, above = lines.at(m)
        gap = (above - below) / 2
        self.middle[layer.node.name] = below + gap
        slope, skew = lines.upper_slope.expand_as(m), None
        if not parallel:
            skew = (slope - lines.lower_slope) / 2
            slope = slope - skew
        self.bands[layer.node.name] = Band(slope, skew, gap)

    def step(self, name: str, v: Tensor, take: Take) -> tuple[Sequence[Tensor], Tensor | None]:
        overwrite = name in self._unshared and not v.requires_grad
        if name in self.supports:
            return (), self.supports[name](v, take, overwrite)
        if name in self.bands:
            return self.bands[name].backward(v, take, overwrite)
        layer = self.layers[name]
        assert isinstance(layer, Affine)
        return transpose_rows(layer, v), None

    @cached_property
    def _unshared(self) -> set[str]:
        """The nodes whose dual is always a new tensor, so that working in place harms nothing."""
        unshared: set[str] = set()
        for name in reversed(list(self.graph.nodes)):
            if all(
                type(layer) in (Linear, Conv)
                or isinstance(layer, Elementwise)
                or (type(layer) is Reshape and layer.node.name in unshared)
                for layer in (self.layers[j] for j in self.graph.consumers[name])
            ):
                unshared.add(name)
        return unshared

    def ancestors(self, target: str) -> list[str]:
        """The nodes that `target` depends on, and itself, last to first."""
        reached = {target}
        for name in reversed(list(self.graph.nodes)):
            if name in reached:
                reached.update(self.graph.nodes[name].inputs)
        return [name for name in reversed(list(self.graph.nodes)) if name in reached]


class DenseRows:
    """Backward rows at full size, for the neurons of one node. A group is an example."""

    def __init__(self, network: CentredNetwork, target: str) -> None:
        self.network, self.node = network, network.graph.nodes[target]
        self.width = max(network.graph.nodes[name].size for name in network.ancestors(target))

    def by_group(self, neurons: Tensor) -> Tensor:
        return neurons.flatten(1)

    def flat_index(self, groups: Tensor, columns: Tensor) -> Tensor:
        return groups * self.node.size + columns

    def reach(self, groups: Tensor, columns: Tensor, both_signs: bool) -> Tensor:
        """H(e) for each row, followed by H(−e) for each if `both_signs`."""
        network, name = self.network, self.node.name
        seeds = unit_duals(self.node, network.layers.get(name), columns, network.middle[name])
        duals = {node: signed(rows, both_signs) for node, rows in seeds.items()}

        def take(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, groups).unsqueeze(1)

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if name in self._prunable and (handed := self._prune(name, v, groups)) is not None:
                return (handed,), None
            return network.step(name, v, take)

        return total(walk(network.graph, duals, step))

    @cached_property
    def _prunable(self) -> dict[str, Band]:
        """The wide linear layers that only a nonlinearity reads, each with that one's band."""
        graph, bands = self.network.graph, self.network.bands
        return {
            name: bands[graph.consumers[name][0]]
            for name, layer in self.network.layers.items()
            if type(layer) is Linear
            and len(layer.node.shape) == len(graph.consumers[name]) == 1
            and graph.consumers[name][0] in bands
            and layer.node.input_shapes[0][0] >= PRUNE_FROM_WIDTH
            and layer.weights["weight"].is_cpu
        }

    def _prune(self, name: str, v: Tensor, groups: Tensor) -> Tensor | None:
        """vW without the rows of W whose neurons are off in that example, where that pays."""
        order, counts = self._prunable[name].live
        live, (rows, neurons) = int(counts[groups].max()), v.shape[1:]
        if (rows + PRUNE_OVERHEAD) * live >= rows * neurons:
            return None
        kept = order[groups, :live]
        weight = self.network.layers[name].weights["weight"].index_select(0, kept.flatten())
        v = v.gather(2, kept.unsqueeze(1).expand(-1, rows, -1))
        return torch.bmm(v, weight.unflatten(0, kept.shape))


def signed(seeds: Tensor, both_signs: bool) -> Tensor:
    return torch.cat([seeds, -seeds], 1) if both_signs else seeds


def total(terms: Mapping[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum(0)
