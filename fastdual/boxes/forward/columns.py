"""Every node as a linear function of the inputs and of the relaxations' errors.

An entrywise layer is y − m = slope·δ + e, where δ is its input's deviation from the middle point
and |e| ≤ skew·δ + gap. So each node has

    z − m = Gᵀt + ρ,    |t| ≤ width,  |ρ| ≤ rest

with an entry of t for each free input and for each relaxed neuron's e. This is Algorithm 1 of
Wong & Kolter 2018. The rest takes what only rounding causes: docs/rounding.md has the argument.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.dual.budget import Budget, slices
from fastdual.dual.rounding import Outward
from fastdual.graph.interval import Interval
from fastdual.graph.tensors import is_differentiated, one_hot, per_example, true_first
from fastdual.layers import Affine, Entrywise


@dataclass
class Source:
    """The entries of t that start at one node. Tensors are (batch, count), padded with zeros."""

    name: str
    start: int  # the number of entries before these
    index: Tensor  # their flat places in the node
    width: Tensor
    gap: Tensor
    skew: Tensor | None
    # With a skew, δ at these neurons, as (batch, start, count). The blocks fill it as they pass.
    inflow: Tensor | None = None

    @property
    def stop(self) -> int:
        return self.start + self.index.shape[1]


@dataclass
class Block:
    """Some columns of one source. They are kept as far as they have got, if there is room."""

    source: Source
    part: slice
    furthest: int  # the position of the last node that they have passed
    kept: dict[str, Tensor] | None = None

    @property
    def place(self) -> slice:
        return slice(self.source.start + self.part.start, self.source.start + self.part.stop)


class Columns:
    """It follows the sweep: a node can be asked for once the layers before it have their lines."""

    def __init__(
        self, network: CentredNetwork, boxes: Mapping[str, Interval], budget: Budget
    ) -> None:
        self.network, self.boxes, self.budget = network, boxes, budget
        self.order = list(network.graph.nodes)
        self.position = {name: i for i, name in enumerate(self.order)}
        self.sources: dict[str, Source] = {}
        self.blocks: list[Block] = []
        self.count = 0
        self._listed = 0
        self._rests: dict[str, Tensor] = {}
        # Outward: a bound on Σ|G|·width in which nothing cancels, and the share of it that is lost.
        self._terms: dict[str, Tensor] = {}
        self._share = 0.0
        self._all_terms: Tensor | float = 0.0
        self._kept_entries = 0

    def list_up_to(self, target: str) -> None:
        """Find the sources before a node. It moves no column."""
        network = self.network
        for name in self.order[self._listed : self.position[target] + 1]:
            if name in network.supports:
                width = network.supports[name].sizes().deviation.expand_as(network.middle[name])
                # A width of 0 can still have a gradient.
                self._add(name, (width != 0) | is_differentiated(width), width, width, None)
            elif name in network.lines:
                lines, width = network.lines[name], self._greatest_error(name)
                self._add(name, self._is_relaxed(name), width, lines.gap, lines.skew)
            self._listed += 1

    def _is_relaxed(self, name: str) -> Tensor:
        layer = self.network.layers[name]
        assert isinstance(layer, Entrywise)
        return layer.is_relaxed(*self.boxes[layer.node.inputs[0]])

    def _greatest_error(self, name: str) -> Tensor:
        lines, (source,) = self.network.lines[name], self.network.graph.nodes[name].inputs
        width = lines.greatest_gap(self.boxes[source], self.network.middle[source])
        if lines.skew is not None and (error := self.network.rounding.error(source)) is not None:
            width = width + lines.skew.abs() * error
        return width

    def _add(self, name: str, chosen: Tensor, *parts: Tensor | None) -> None:
        chosen = chosen.flatten(1)
        if not (count := int(chosen.sum(1).max())):
            return
        index = true_first(chosen)[:, :count]
        real = chosen.gather(1, index)
        width, gap, skew = (
            None if part is None else part.flatten(1).gather(1, index).where(real, 0)
            for part in parts
        )
        assert width is not None
        assert gap is not None
        source = self.sources[name] = Source(name, self.count, index, width, gap, skew)
        widest = max(node.size for node in self.network.graph.nodes.values())
        most = max(1, self.budget.rows(widest) // len(index))
        self.blocks += [Block(source, part, self.position[name]) for part in slices(count, most)]
        self.count = source.stop

    def at(self, target: str, with_inflows: bool) -> Iterator[tuple[Block, Tensor]]:
        """Each block that reaches a node, with its part of G there as (batch, columns, size)."""
        for block in self.blocks:
            values, done = block.kept, block.furthest
            if values is None:
                values, done = self._units(block), self.position[block.source.name]
            else:
                self._kept_entries -= sum(map(torch.numel, values.values()))
            block.kept = None
            for name in self.order[done + 1 : self.position[target] + 1]:
                if with_inflows and self.position[name] > block.furthest:
                    self._record_inflow(block, name, values)
                self._push(name, values)
            block.furthest = self.position[target]
            entries = sum(map(torch.numel, values.values()))
            if self._kept_entries + entries <= self.budget.kept_entries:
                block.kept, self._kept_entries = values, self._kept_entries + entries
            if target in values:
                yield block, values[target].flatten(2)

    def _units(self, block: Block) -> dict[str, Tensor]:
        source = block.source
        node = self.network.graph.nodes[source.name]
        units = one_hot(source.index[:, block.part], node.size, source.width)
        return {source.name: units.unflatten(2, node.shape)}

    def _record_inflow(self, block: Block, name: str, values: Mapping[str, Tensor]) -> None:
        source, before = self.sources.get(name), self.network.graph.nodes[name].inputs
        if source is None or source.skew is None or before[0] not in values:
            return
        if source.inflow is None:
            batch, count = source.index.shape
            source.inflow = source.width.new_zeros(batch, source.start, count)
        source.inflow[:, block.place] = at_neurons(values[before[0]].flatten(2), source.index)

    def _push(self, name: str, values: dict[str, Tensor]) -> None:
        graph = self.network.graph
        node, layer = graph.nodes[name], self.network.layers.get(name)
        if not (present := [values[j] for j in node.inputs if j in values]):
            return
        leading = present[0].shape[:2]
        if isinstance(layer, Affine):
            inputs = (
                values[j].flatten(0, 1)
                if j in values
                else present[0].new_zeros(leading.numel(), *shape)
                for j, shape in zip(node.inputs, node.input_shapes, strict=True)
            )
            values[name] = layer.without_bias(*inputs).unflatten(0, leading)
        else:
            values[name] = present[0] * self.network.lines[name].slope.unsqueeze(1)
        for j in node.inputs:
            if graph.consumers[j][-1] == name:
                values.pop(j, None)

    @torch.no_grad()
    def rest(self, target: str) -> Tensor:
        """What the columns leave out of a node's deviation, their own rounding included."""
        for name in self.order[len(self._rests) : self.position[target] + 1]:
            self._rests[name] = self._next_rest(name)
            if isinstance(self.network.rounding, Outward):
                self._add_terms(name, self.network.rounding)
        if target not in self._terms:
            return self._rests[target]
        return self._rests[target] * (1 + self._share) + self._share * self._terms[target]

    def _next_rest(self, name: str) -> Tensor:
        layer, before = self.network.layers.get(name), self.network.graph.nodes[name].inputs
        if layer is None:
            return torch.zeros_like(self.network.middle[name])
        if isinstance(layer, Affine):
            return layer.magnitude(*(self._rests[j] for j in before))
        without_column = self._greatest_error(name).abs().masked_fill(self._is_relaxed(name), 0)
        return without_column + self._steepest(name) * self._rests[before[0]]

    def _add_terms(self, name: str, rounding: Outward) -> None:
        layer, before = self.network.layers.get(name), self.network.graph.nodes[name].inputs
        terms = rounding.sizes[name]
        if isinstance(layer, Affine):
            terms = layer.terms(*(self._terms[j] for j in before)).maximum(terms)
        elif layer is not None:
            # A line's error is measured from the middle point, so it can span two sizes.
            terms = self.network.lines[name].gap.abs() + self._steepest(name) * (
                self._terms[before[0]].maximum(2 * rounding.sizes[before[0]])
            )
        # An entry of G that underflows is multiplied by a width, which is at most its terms.
        self._all_terms = self._all_terms + (terms.flatten(1) + 1).sum(1) * terms.shape[1:].numel()
        lost = per_example(self._all_terms * torch.finfo(terms.dtype).tiny, terms.shape[1:])
        self._terms[name] = terms + lost
        self._share = rounding.share_after(layer, self._share)

    def _steepest(self, name: str) -> Tensor:
        lines = self.network.lines[name]
        return lines.slope.abs() if lines.skew is None else lines.slope.abs() + lines.skew.abs()


def at_neurons(columns: Tensor, index: Tensor) -> Tensor:
    """(batch, columns, size) at each example's own neurons (batch, count)."""
    return columns.gather(2, index.unsqueeze(1).expand(-1, columns.shape[1], -1))
