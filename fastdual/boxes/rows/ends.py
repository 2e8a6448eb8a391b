"""The dual's own box for chosen neurons of one node, by one backward row for each end."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.forward.rows import ForwardRows
from fastdual.boxes.kernel.rows import KernelRows
from fastdual.boxes.rows.dense import rows_are_shared
from fastdual.boxes.rows.in_torch import TorchRows
from fastdual.dual.budget import Budget
from fastdual.graph.interval import Interval

# An end m ± H is widened by this many roundings, so that rounding alone never beats an interval.
ROUNDINGS = 16
# An active neuron's far end gets a row if its screen is this many times wider than its near end.
# Otherwise screens would grow with every layer, and with them the rows and the room for rounding.
LOOSEST_FAR_END = 256


class BoxRows:
    """Each method gives the neurons' flat indices, and the ends of their boxes."""

    def __init__(
        self,
        network: CentredNetwork,
        name: str,
        radius: Tensor,
        budget: Budget,
        forward: ForwardRows | None = None,
    ) -> None:
        """`radius` is the screen's. No term cancels in it, so a row's rounding scales with it.

        Given the node's columns, the rows come from those.
        """
        self.network, self.budget, self.forward = network, budget, forward
        self.name, self.rounding, self.radius = name, network.rounding, radius.flatten()
        self.middle = network.middle[name].flatten()
        self.target, self.scale = (name, None) if forward else network.source_of_rows(name)
        self.shared = rows_are_shared(network, self.target)
        self.symmetric = network.symmetric
        if self.shared:
            inputs = network.supports.keys() & network.graph.ancestors(self.target)
            self.symmetric = all(network.supports[own].symmetric for own in inputs)

    @cached_property
    def rows(self) -> KernelRows | TorchRows:
        arguments = self.network, self.target, self.budget
        return (None if self.shared else KernelRows.of(*arguments)) or TorchRows(*arguments)

    def both_ends(self, neurons: Tensor, padded: bool) -> tuple[Tensor, Interval]:
        """If `padded`, with room for the rounding of every end, and not only of those near 0."""
        if self.symmetric and not self.forward:
            index, middle, above = self._deviation(neurons, None)
            below = above
        else:
            index, both = (self.forward or self.rows).both_deviations(neurons)
            if self.scale is not None:
                both = both.where(self.scale[index % len(self.scale)] >= 0, both.flip(0))
            index, middle, both = self._finished(index, both)
            above, below = both
        lower, upper = middle - below, middle + above
        if padded:
            size = middle.abs() + above.abs() + below.abs()
            room = ROUNDINGS * torch.finfo(middle.dtype).eps * size
            lower = (lower - room).masked_fill(~room.isfinite(), -math.inf)
            upper = (upper + room).masked_fill(~room.isfinite(), math.inf)
        return index, Interval(lower, upper)

    def until_stable(self, neurons: Tensor, screen: Interval) -> tuple[Tensor, Interval]:
        """First the end that faces 0, which can show stability, and the other only if needed."""
        # A shared row has one sign for all examples, and a card would wait between the two ends.
        if self.symmetric or self.shared or self.forward or not neurons.is_cpu:
            return self.both_ends(neurons, padded=False)
        to_zero = 1 - 2 * (self.middle > 0).to(self.middle.dtype)
        index, middle, deviation = self._deviation(neurons, to_zero)
        sign = to_zero[index]
        near = middle + sign * deviation
        far = screen.lower.flatten()[index].where(sign > 0, screen.upper.flatten()[index])
        is_loose = (middle > 0) & (far - middle > LOOSEST_FAR_END * deviation.abs())
        (wanted,) = ((sign * near > 0) | is_loose).nonzero(as_tuple=True)
        if len(wanted):
            left = neurons.new_zeros(neurons.numel()).index_fill_(0, index[wanted], True)
            again, _, deviation = self._deviation(left, -to_zero)
            by_neuron = torch.empty_like(self.middle).index_copy_(0, again, deviation)
            ends = middle[wanted] - sign[wanted] * by_neuron[index[wanted]]
            far = far.index_copy(0, wanted, ends)
        return index, Interval(far.where(sign > 0, near), near.where(sign > 0, far))

    def _deviation(self, neurons: Tensor, signs: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The neurons, their middle points and H(sign·e), with a flat tensor of signs."""
        if signs is not None and self.scale is not None:
            signs = signs.view(-1, len(self.scale))
            signs = signs.where(self.scale >= 0, -signs).flatten()
        return self._finished(*self.rows.deviation(neurons, signs))

    def _finished(self, index: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.scale is not None:
            deviation = deviation * self.scale[index % len(self.scale)].abs()
        middle = self.middle[index]
        room = self.rounding.row_deviation(self.name, index, middle, self.radius, deviation)
        return index, middle, room
