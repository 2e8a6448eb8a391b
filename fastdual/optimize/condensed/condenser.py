"""Builds a network's condensed LP layer by layer, and maps its parameters to and from layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork, unit_duals, walk
from fastdual.dual.budget import Budget, slices
from fastdual.graph.interval import Interval
from fastdual.graph.node import Node
from fastdual.graph.tensors import row_dot
from fastdual.layers import Affine
from fastdual.optimize.condensed.lp import CondensedLP, Rows, true_first
from fastdual.optimize.inputs import UnitRegion, scale_of


@dataclass(frozen=True)
class Neurons:
    """Some neurons of one layer in each example, padded with others to an equal number."""

    index: Tensor  # (examples, count), flat and distinct
    real: Tensor  # False on the padding

    @staticmethod
    def where(chosen: Tensor) -> Neurons:
        count = int(chosen.sum(1).max())
        index = true_first(chosen)[:, :count]
        return Neurons(index, chosen.gather(1, index))

    def read(self, tensor: Tensor, padding: float = 0.0) -> Tensor:
        """(examples, rows, *shape) as (examples, rows, count)."""
        index = self.index[:, None].expand(-1, tensor.shape[1], -1)
        return tensor.flatten(2).gather(2, index).where(self.real[:, None], padding)

    def write(self, tensor: Tensor, values: Tensor) -> Tensor:
        """A copy of (examples, 1 or rows, *shape), with (examples, rows, count) put in."""
        flat = tensor.flatten(2).expand(-1, values.shape[1], -1)
        index = self.index[:, None].expand_as(values)
        values = values.where(self.real[:, None], flat.gather(2, index))
        return flat.scatter(2, index, values).unflatten(2, tensor.shape[2:])

    def read_box(self, box: Interval) -> Interval:
        return Interval(
            self.read(box.lower[:, None], -1)[:, 0], self.read(box.upper[:, None], 1)[:, 0]
        )


def unstable(box: Interval) -> Tensor:
    """As (examples, size). An infinite box has no triangle, and its example no finite bound."""
    return ((box.lower < 0) & (box.upper > 0) & (box.upper - box.lower).isfinite()).flatten(1)


class Condenser:
    def __init__(self, network: DualNetwork, budget: Budget, with_inner: bool) -> None:
        self.network, self.budget, self.like = network, budget, network.like
        self.lp = CondensedLP.empty(UnitRegion.of(network.supports.values()), self.like, with_inner)
        self.neurons: dict[str, Neurons] = {}  # the unstable ones, by ReLU
        self._on: dict[str, Tensor] = {}

    def add_relu(
        self, relu: Node, box: Interval, candidates: Neurons, rows: Rows, inner: Interval | None
    ) -> None:
        """Add the `candidates` that are unstable in `box`. `rows` and `inner` are theirs."""
        still = Neurons.where(unstable(box).gather(1, candidates.index) & candidates.real)
        neurons = Neurons(candidates.index.gather(1, still.index), still.real)
        t, y, constant = rows.pick(
            torch.arange(len(self.like), device=self.like.device), still.index
        )
        rows = Rows(
            t.mul_(still.real[..., None]), y.mul_(still.real[..., None]), constant * still.real
        )
        self.lp = self.lp.with_block(rows, neurons.read_box(box), inner and still.read_box(inner))
        self.neurons[relu.name] = neurons
        self._on[relu.name] = ((box.lower >= 0) & (box.upper > 0)).to(box.lower.dtype)[:, None]

    def rows_of(self, node: Node, neurons: Neurons) -> Rows:
        """These neurons as functions of t and y. The padding gets its own neurons' rows."""
        layer = self.network.layers.get(node.name)
        if neurons.index.shape[1] == 0:
            return Rows(self.lp.z.t[:, :0], self.lp.z.y[:, :0], self.lp.z.constant[:, :0])
        chunks = (neurons.index[:, rows] for rows in self._chunks(neurons.index.shape[1]))
        rows = _stacked([self._express(unit_duals(node, layer, i, self.like)) for i in chunks])
        if not isinstance(layer, Affine):
            return rows
        return rows._replace(
            constant=rows.constant + layer.bias(self.like).flatten()[neurons.index]
        )

    def express(self, node: Node, c: Tensor) -> Rows:
        """c·node as a function of t and y, for c of shape (examples, rows, size)."""
        seeds = (c[:, rows].unflatten(2, node.shape) for rows in self._chunks(c.shape[1]))
        return _stacked([self._express({node.name: seed}) for seed in seeds])

    def _chunks(self, rows: int) -> list[slice]:
        widest = max(node.size for node in self.network.graph.nodes.values())
        return slices(rows, max(1, self.budget.rows(widest) // len(self.like)))

    def _express(self, duals: dict[str, Tensor]) -> Rows:
        shape = next(iter(duals.values())).shape[:2]
        supports, found = self.network.supports, {}

        def step(name: str, v: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
            if name in supports:
                found[name] = (v * scale_of(supports[name])[:, None]).flatten(2)
                return (), row_dot(v, supports[name].centre[:, None])
            if name in self.neurons:
                found[name] = self.neurons[name].read(v)
                return (v * self._on[name],), None
            return self.network.affine_step(name, v)

        def joined(sizes: dict[str, int]) -> Tensor:
            zeros = self.like.new_zeros
            parts = [found[k] if k in found else zeros(*shape, n) for k, n in sizes.items()]
            return parts[0] if len(parts) == 1 else torch.cat([zeros(*shape, 0), *parts], 2)

        terms = walk(self.network.graph, duals, step)
        return Rows(
            joined({name: support.centre[0].numel() for name, support in supports.items()}),
            joined({name: neurons.index.shape[1] for name, neurons in self.neurons.items()}),
            sum(terms.values(), self.like.new_zeros(shape)),
        )

    def gather(self, by_relu: Mapping[str, Tensor], rows: int) -> Tensor:
        """Tensors (examples, 1 or rows, *shape) as one over the unstable neurons; 0 if missing."""
        joined = self.like.new_zeros(len(self.like), rows, self.lp.neurons)
        for (name, neurons), block in zip(self.neurons.items(), self.lp.blocks, strict=True):
            if name in by_relu:
                joined[..., block] = neurons.read(by_relu[name])
        return joined

    def scatter(self, values: Tensor) -> dict[str, Tensor]:
        """The reverse of `gather`, with zeros on the stable neurons."""
        return {
            name: neurons.write(torch.zeros_like(self._on[name]), values[..., block])
            for (name, neurons), block in zip(self.neurons.items(), self.lp.blocks, strict=True)
        }


def _stacked(parts: list[Rows]) -> Rows:
    return (
        parts[0] if len(parts) == 1 else Rows(*(torch.cat(p, 1) for p in zip(*parts, strict=True)))
    )
