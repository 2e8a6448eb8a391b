"""Writes a ReLU network's layers as affine functions of its inputs and its unstable neurons."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork, unit_duals, walk
from fastdual.dual.budget import Budget, slices
from fastdual.graph.interval import Interval
from fastdual.graph.tensors import row_dot
from fastdual.layers import Affine
from fastdual.optimize.condensed.lp import Rows
from fastdual.optimize.neurons import Neurons


class Substitution:
    """t are the inputs' coordinates, and y the outputs of the neurons that have been kept."""

    def __init__(self, network: DualNetwork, budget: Budget) -> None:
        self.network, self.budget, self.like = network, budget, network.like
        self.inputs = {name: support.coordinates() for name, support in network.supports.items()}
        self.relus: dict[str, Neurons] = {}  # the unstable neurons, by ReLU
        self._on: dict[str, Tensor] = {}

    def keep(self, relu: str, box: Interval, neurons: Neurons) -> None:
        """These neurons join y. The ReLU's others are on or off, as `box` says."""
        self.relus[relu] = neurons
        self._on[relu] = ((box.lower >= 0) & (box.upper > 0)).to(box.lower.dtype)[:, None]

    def rows_of(self, name: str, neurons: Neurons) -> Rows:
        """These neurons as functions of t and y. The padding gets its own neurons' rows."""
        node, layer = self.network.graph.nodes[name], self.network.layers.get(name)
        if neurons.index.shape[1] == 0:
            inputs = sum(own.size for own in self.inputs.values())
            neurons_before = sum(own.index.shape[1] for own in self.relus.values())
            tails = (inputs,), (neurons_before,), ()
            return Rows(*(self.like.new_zeros(len(self.like), 0, *tail) for tail in tails))
        chunks = (neurons.index[:, rows] for rows in self._chunks(neurons.index.shape[1]))
        rows = _stacked([self._express(unit_duals(node, layer, i, self.like)) for i in chunks])
        if not isinstance(layer, Affine):
            return rows
        bias = layer.bias(self.like).flatten()[neurons.index]
        return rows._replace(constant=rows.constant + bias)

    def express(self, name: str, c: Tensor) -> Rows:
        """c·layer as a function of t and y, for c of shape (examples, rows, size)."""
        shape = self.network.graph.nodes[name].shape
        seeds = (c[:, rows].unflatten(2, shape) for rows in self._chunks(c.shape[1]))
        return _stacked([self._express({name: seed}) for seed in seeds])

    def _chunks(self, rows: int) -> list[slice]:
        widest = max(node.size for node in self.network.graph.nodes.values())
        return slices(rows, max(1, self.budget.rows(widest) // len(self.like)))

    def _express(self, duals: dict[str, Tensor]) -> Rows:
        shape = next(iter(duals.values())).shape[:2]
        found = {}

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if name in self.inputs:
                found[name] = self.inputs[name].cost(v)
                return (), row_dot(v, self.inputs[name].origin[:, None].to(v.dtype))
            if name in self.relus:
                found[name] = self.relus[name].read(v)
                return (v * self._on[name],), None
            return self.network.affine_step(name, v)

        def joined(sizes: dict[str, int]) -> Tensor:
            zeros = self.like.new_zeros
            parts = [found[k] if k in found else zeros(*shape, n) for k, n in sizes.items()]
            return parts[0] if len(parts) == 1 else torch.cat([zeros(*shape, 0), *parts], 2)

        terms = walk(self.network.graph, duals, step)
        return Rows(
            joined({name: own.size for name, own in self.inputs.items()}),
            joined({name: neurons.index.shape[1] for name, neurons in self.relus.items()}),
            sum(terms.values(), self.like.new_zeros(shape)),
        )


def _stacked(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return Rows(*(torch.cat(part, 1) for part in zip(*parts, strict=True)))
