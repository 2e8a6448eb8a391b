"""A node's screen and rows from its columns. The rows are the ones that a backward pass gives.

The dual that a row brings to a relaxed neuron is that neuron's column, plus what the skews of later
neurons add. So a row passes the relaxed neurons alone, and never the network.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from fastdual.boxes.forward.columns import Columns, Source, at_neurons
from fastdual.dual.progress import Meter
from fastdual.graph.tensors import true_first


class ForwardRows:
    """`with_inflows` must be the same for all the nodes of one sweep, or turn false for good."""

    def __init__(self, columns: Columns, target: str, with_inflows: bool, meter: Meter) -> None:
        self.meter = meter
        self.columns, self.target, self.with_inflows = columns, target, with_inflows
        self.like = columns.network.middle[target].flatten(1)

    @cached_property
    def rest(self) -> Tensor:
        return self.columns.rest(self.target).flatten(1)

    @cached_property
    def radius(self) -> Tensor:
        """(batch, size): at least each neuron's H, which it is under parallel lines over a box."""
        radius = self.rest
        for block, values in self.columns.at(self.target, self.with_inflows):
            self.meter.show(block.place.start, self.columns.count)
            width = block.source.width[:, None, block.part]
            radius = torch.baddbmm(radius.unsqueeze(1), width, values.abs()).squeeze(1)
        return radius

    @property
    def radius_is_exact(self) -> bool:
        network = self.columns.network
        return network.symmetric and all(
            s.box_radius is not None for s in network.supports.values()
        )

    def both_deviations(self, neurons: Tensor) -> tuple[Tensor, Tensor]:
        """The flat indices of the true `neurons`, and H(e) and H(−e) for each, as (2, rows)."""
        neurons = neurons.flatten(1)
        if self.radius_is_exact:
            (index,) = neurons.flatten().nonzero(as_tuple=True)
            return index, self.radius.flatten()[index].expand(2, -1)
        places = true_first(neurons)[:, : int(neurons.sum(1).max())]
        v = self.like.new_zeros(len(places), self.columns.count, places.shape[1])
        for block, values in self.columns.at(self.target, self.with_inflows):
            v[:, block.place] = at_neurons(values, places)
        both = torch.stack([self._deviation(v), self._deviation(-v)]) + self.rest.gather(1, places)
        examples, ranks = neurons.gather(1, places).nonzero(as_tuple=True)
        return examples * neurons.shape[1] + places[examples, ranks], both[:, examples, ranks]

    def _deviation(self, v: Tensor) -> Tensor:
        """H for the rows whose duals at the sources are v (batch, columns, rows)."""
        total = v.new_zeros(len(v), v.shape[2])
        for source in reversed(self.columns.sources.values()):
            v, own = v[:, : source.start], v[:, source.start :]
            total = total + self._term(source, own)
            if source.inflow is not None and source.skew is not None:
                v = torch.baddbmm(v, source.inflow, own.abs() * source.skew.unsqueeze(2))
        return total

    def _term(self, source: Source, v: Tensor) -> Tensor:
        network = self.columns.network
        support = network.supports.get(source.name)
        if support is None or support.box_radius is not None:
            return torch.bmm(source.gap.unsqueeze(1), v.abs()).squeeze(1)
        node, rows = network.graph.nodes[source.name], v.mT
        places = source.index.unsqueeze(1).expand_as(rows)
        rows = rows.new_zeros(*rows.shape[:2], node.size).scatter(2, places, rows)
        return support(rows.unflatten(2, node.shape), lambda tensor: tensor.unsqueeze(1))
