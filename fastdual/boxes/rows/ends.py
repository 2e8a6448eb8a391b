"""The dual's own box for chosen neurons of one node, by one backward row for each end."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.kernel.rows import KernelRows
from fastdual.boxes.rows.dense import rows_are_shared
from fastdual.boxes.rows.in_torch import TorchRows
from fastdual.dual.budget import Budget
from fastdual.graph.interval import Interval

# An end m ± H is widened by this many roundings, so that rounding alone never beats an interval.
ROUNDINGS = 16


class BoxRows:
    """Each method gives the neurons' flat indices, and the ends of their boxes."""

    def __init__(self, network: CentredNetwork, name: str, radius: Tensor, budget: Budget) -> None:
        """`radius` is the screen's. No term cancels in it, so a row's rounding scales with it."""
        self.name, self.rounding, self.radius = name, network.rounding, radius.flatten()
        self.middle = network.middle[name].flatten()
        target, self.scale = _source_of_rows(network, name)
        self.shared = rows_are_shared(network, target)
        self.symmetric = network.symmetric
        if self.shared:
            inputs = network.supports.keys() & network.graph.ancestors(target)
            self.symmetric = all(network.supports[own].symmetric for own in inputs)
        kernel = None if self.shared else KernelRows.of(network, target, budget)
        self.rows = kernel or TorchRows(network, target, budget)

    def both_ends(self, neurons: Tensor, padded: bool) -> tuple[Tensor, Interval]:
        """If `padded`, with room for the rounding of every end, and not only of those near 0."""
        ones = None if self.symmetric else torch.ones_like(self.middle)
        index, above = self._deviation(neurons, ones)
        below = above if ones is None else self._deviation(neurons, -ones)[1]
        middle = self.middle[index]
        lower, upper = middle - below, middle + above
        if padded:
            size = middle.abs() + above.abs() + below.abs()
            room = ROUNDINGS * torch.finfo(middle.dtype).eps * size
            lower = (lower - room).masked_fill(~room.isfinite(), -math.inf)
            upper = (upper + room).masked_fill(~room.isfinite(), math.inf)
        return index, Interval(lower, upper)

    def until_stable(self, neurons: Tensor, screen: Interval) -> tuple[Tensor, Interval]:
        """First the end that faces 0, which can show stability, and the other only if it fails."""
        if self.symmetric or self.shared:  # a shared row has one sign for all examples
            return self.both_ends(neurons, padded=False)
        to_zero = 1 - 2 * (self.middle > 0).to(self.middle.dtype)
        index, deviation = self._deviation(neurons, to_zero)
        middle, sign = self.middle[index], to_zero[index]
        near = middle + sign * deviation
        far = screen.lower.flatten()[index].where(sign > 0, screen.upper.flatten()[index])
        (unstable,) = (sign * near > 0).nonzero(as_tuple=True)
        if len(unstable):
            left = neurons.new_zeros(neurons.numel()).index_fill_(0, index[unstable], True)
            deviation = self._deviation(left, -to_zero)[1]
            far = far.index_copy(0, unstable, middle[unstable] - sign[unstable] * deviation)
        return index, Interval(far.where(sign > 0, near), near.where(sign > 0, far))

    def _deviation(self, neurons: Tensor, signs: Tensor | None) -> tuple[Tensor, Tensor]:
        """H(sign·e), with a flat tensor of signs. The order of the neurons is always the same."""
        if signs is not None and self.scale is not None:
            signs = signs.view(-1, len(self.scale))
            signs = signs.where(self.scale >= 0, -signs).flatten()
        index, deviation = self.rows.deviation(neurons, signs)
        if self.scale is not None:
            deviation = deviation * self.scale[index % len(self.scale)].abs()
        return index, self.rounding.row_deviation(
            self.name, index, self.middle, self.radius, deviation
        )


def _source_of_rows(network: CentredNetwork, name: str) -> tuple[str, Tensor | None]:
    """Skip the reshapes, scales and shifts before a node, keeping the product of the scales."""
    scale = None
    while network.rescales(name):
        node = network.graph.nodes[name]
        if (factor := network.scale(name)) is not None:
            factor = factor.expand(node.shape).flatten()
            scale = factor if scale is None else scale * factor
        name = node.inputs[0]
    return name, scale
