"""Backward rows at full size, for the neurons of one node. A group is an example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.relaxations import CentredLines
from fastdual.boxes.rows.attention import attentions_before, joined, matmul_planes, unit_step
from fastdual.dual.backward import unit_duals, walk
from fastdual.layers import Affine
from fastdual.layers.forms import Antisymmetric, Dense

# Copying a row of W costs as much as multiplying it with this many duals.
PRUNE_OVERHEAD = 30
# In a narrower W the copies of the duals cost more than the products that are saved.
PRUNE_FROM_WIDTH = 256


class DenseRows:
    def __init__(self, network: CentredNetwork, target: str) -> None:
        self.network, self.node = network, network.graph.nodes[target]
        self.attentions = attentions_before(network, target)
        self.graph = joined(network.graph, self.attentions)
        self.is_matmul = target not in self.attentions and bool(matmul_planes(network, target))
        passed = self.graph.ancestors(target)
        if self.is_matmul or isinstance(network.forms[target], Antisymmetric):
            passed.remove(target)
        self.width = max(network.graph.nodes[name].size for name in passed)

    def by_group(self, neurons: Tensor) -> Tensor:
        return neurons.flatten(1)

    def flat_index(self, groups: Tensor, columns: Tensor) -> Tensor:
        return columns.add(groups, alpha=self.node.size)

    def deviation(self, groups: Tensor, columns: Tensor, signs: Tensor | None) -> Tensor:
        """H(sign·e) for each row."""
        network, name = self.network, self.node.name
        if self.is_matmul:
            duals, terms = unit_step(network, name, groups, columns, signs)
        else:
            seeds = unit_duals(self.node, network.layers.get(name), columns, network.middle[name])
            duals, terms = {node: signed(rows, signs) for node, rows in seeds.items()}, {}

        def per_group(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, groups).unsqueeze(1)

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if name in self._prunable and (handed := self._prune(name, v, groups)) is not None:
                return (handed,), None
            if name in self.attentions:
                return self.attentions[name].step(groups, v)
            return network.step(name, v, per_group)

        return total(terms | walk(self.graph, duals, step))

    def shared_deviation(
        self, wanted: Tensor, signs: Tensor | None, capacity: int
    ) -> tuple[Tensor, Tensor]:
        """The flat indices of `wanted` (batch, neurons) and their H, by one row for each neuron.

        All examples take the first one's `signs`.
        """
        network, name = self.network, self.node.name

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if name in network.supports:
                return (), network.supports[name].of_shared_rows(v[0])
            handed, term = network.step(name, v, lambda tensor: tensor)
            return handed, None if term is None else term.expand(len(wanted), -1)

        def run(part: Tensor) -> Tensor:
            seeds = unit_duals(self.node, network.layers.get(name), part, network.middle[name])
            own = None if signs is None else signs[part]
            return total(walk(network.graph, {k: signed(v, own) for k, v in seeds.items()}, step))

        columns = wanted.any(0).nonzero()[:, 0]
        if not len(columns):
            return columns, network.middle[name].new_zeros(0)
        deviations = torch.cat([run(part[None]) for part in columns.split(capacity)], 1)
        examples, places = wanted[:, columns].nonzero(as_tuple=True)
        return self.flat_index(examples, columns[places]), deviations[examples, places]

    @cached_property
    def _prunable(self) -> dict[str, tuple[Tensor, CentredLines]]:
        """For each wide dense layer that only a nonlinearity reads, W and that one's lines."""
        graph, lines = self.network.graph, self.network.lines
        return {
            name: (form.weight, lines[readers[0]])
            for name, readers in graph.consumers.items()
            if isinstance(form := self.network.forms[name], Dense)
            and len(graph.nodes[name].shape) == len(readers) == 1
            and readers[0] in lines
            and form.weight.shape[1] >= PRUNE_FROM_WIDTH
            and form.weight.is_cpu
            and not form.is_sparse
        }

    def _prune(self, name: str, v: Tensor, groups: Tensor) -> Tensor | None:
        """vW without the rows of W whose neurons are off in that example, where that pays."""
        weight, lines = self._prunable[name]
        order, counts = lines.live
        live, (rows, neurons) = int(counts[groups].max()), v.shape[1:]
        if (rows + PRUNE_OVERHEAD) * live >= rows * neurons:
            return None
        kept = order[groups, :live]
        weight = weight.index_select(0, kept.flatten())
        v = v.gather(2, kept.unsqueeze(1).expand(-1, rows, -1))
        return torch.bmm(v, weight.unflatten(0, kept.shape))


def rows_are_shared(network: CentredNetwork, target: str) -> bool:
    """Whether the node is affine in inputs that are boxes, so all examples have the same rows."""
    return all(
        network.supports[name].takes_shared_rows
        if name in network.supports
        else isinstance(network.layers[name], Affine)
        for name in network.graph.ancestors(target)
    )


def signed(seeds: Tensor, signs: Tensor | None) -> Tensor:
    return seeds if signs is None else seeds * signs.view(*signs.shape, *[1] * (seeds.dim() - 2))


def total(terms: Mapping[str, Tensor]) -> Tensor:
    parts = list(terms.values())
    return torch.stack(parts).sum(0) if len(parts) > 2 else reduce(torch.add, parts)
