"""Builds a network's condensed LP layer by layer, and maps its multipliers to and from layers."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.parameters import Parameters
from fastdual.graph.interval import Interval
from fastdual.graph.node import Node
from fastdual.layers.relu import Relu
from fastdual.optimize.condensed.lp import CondensedLP, Rows
from fastdual.optimize.condensed.substitution import Substitution
from fastdual.optimize.inputs import Inputs
from fastdual.optimize.neurons import Neurons

THINNEST = 1e-6  # the least radius of a cut's box, as a share of how far its neuron can move


def is_condensable(network: DualNetwork) -> bool:
    return all(isinstance(layer, Relu) for layer in network.nonlinear.values())


class Condenser(Substitution):
    """The LP has a block for each ReLU's unstable neurons, and after those one for each cut."""

    def __init__(self, network: DualNetwork, budget: Budget, with_inner: bool) -> None:
        super().__init__(network, budget)
        self.lp = CondensedLP.empty(Inputs(tuple(self.inputs.values())), self.like, with_inner)
        self._blocks: list[tuple[str, Neurons]] = []  # the layer whose box each block has

    def add_relu(
        self, relu: Node, box: Interval, candidates: Neurons, rows: Rows, inner: Interval | None
    ) -> None:
        """Add the `candidates` that are unstable in `box`. `rows` and `inner` are theirs."""
        lower, upper = candidates.read_box(box)
        still = Neurons.where((lower < 0) & (upper > 0) & candidates.real)
        neurons = Neurons(candidates.index.gather(1, still.index), still.real)
        rows = rows.pick(torch.arange(len(self.like), device=self.like.device), still.index)
        inner = inner and still.read_box(inner)
        self._add_block(relu.inputs[0], neurons, rows, neurons.read_box(box), inner)
        self.keep(relu.name, box, neurons)

    def with_cuts(self, boxes: Mapping[str, Interval], cuts: Mapping[str, Tensor]) -> Condenser:
        """A copy whose LP also keeps these neurons, (examples, size) by layer, in their boxes.

        So it does with any other neuron of these layers that was split at 0. Each becomes an
        unstable neuron around the middle of its box, whose output nothing reads.
        """
        own = copy(self)
        for name, cut in cuts.items():
            cut = cut | ((boxes[name].lower == 0) ^ (boxes[name].upper == 0)).flatten(1)
            for _, held in filter(lambda block: block[0] == name, self._blocks):
                cut = cut.scatter(1, held.index, cut.gather(1, held.index) & ~held.real)
            if cut.any():
                neurons = Neurons.where(cut)
                rows, box = own.padded(self.rows_of(name, neurons)), neurons.read_box(boxes[name])
                radius = box.radius.maximum(THINNEST * (1 + rows.t.abs().sum(2)))
                rows = rows._replace(constant=rows.constant - box.centre)
                own._add_block(name, neurons, rows, Interval(-radius, radius), None)
        return own

    def _add_block(
        self, layer: str, neurons: Neurons, rows: Rows, box: Interval, inner: Interval | None
    ) -> None:
        real = neurons.real
        rows = Rows(rows.t * real[..., None], rows.y * real[..., None], rows.constant * real)
        self.lp = self.lp.with_block(self.padded(rows), box, inner)
        self._blocks = [*self._blocks, (layer, neurons)]

    def padded(self, rows: Rows) -> Rows:
        """With zeros for the blocks that were added after these rows were made."""
        missing = self.lp.neurons - rows.y.shape[2]
        return rows._replace(y=F.pad(rows.y, (0, missing))) if missing else rows

    def multipliers(self, c: Rows, start: Parameters) -> Tensor:
        """The ν of the dual network with these parameters. A layer without an α gets CROWN's."""
        lp = self.lp
        crown = (lp.box.upper > -lp.box.lower).to(c.y.dtype)
        if not (start.alpha or start.beta):
            return lp.backward_pass(c, crown)[0]
        alpha, beta, unused = crown.expand_as(c.y).clone(), torch.zeros_like(c.y), dict(start.beta)
        for (name, neurons), block in zip(self.relus.items(), lp.blocks, strict=False):
            if isinstance(given := start.alpha.get(name), Tensor):
                alpha[..., block] = neurons.read(given)
        for (name, neurons), block in zip(self._blocks, lp.blocks, strict=True):
            if name in unused:
                beta[..., block] = read = neurons.read(unused[name])
                # Where two blocks hold one neuron, its β goes to the first.
                unused[name] = neurons.write(unused[name], 0 * read)
        return lp.backward_pass(c, alpha, beta)[0]

    def parameters(self, c: Rows, nu: Tensor, rows: slice) -> Parameters:
        """The reverse, for a range of the rows."""
        # An example that overflowed has neither, and must not spoil a warm start for the others.
        alpha, beta = (
            tensor.nan_to_num(0, 0, 0)
            for tensor in self.lp.parameters(Rows(*(part[:, rows] for part in c)), nu[:, rows])
        )

        def spread(name: str, neurons: Neurons, values: Tensor) -> Tensor:
            zeros = values.new_zeros(len(values), 1, *self.network.graph.nodes[name].shape)
            return neurons.write(zeros, values)

        alphas: dict[str, Tensor] = {}
        betas: dict[str, Tensor] = {}
        for (name, neurons), block in zip(self.relus.items(), self.lp.blocks, strict=False):
            alphas[name] = spread(name, neurons, alpha[..., block])
        for (name, neurons), block in zip(self._blocks, self.lp.blocks, strict=True):
            own = spread(name, neurons, beta[..., block])
            betas[name] = betas[name] + own if name in betas else own
        return Parameters(alphas, betas)
