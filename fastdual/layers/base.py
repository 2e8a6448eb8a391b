"""Dual layers, and the affine kind. A layer lives for one call and keeps nothing between passes.

Duals have the shape (groups, rows, *node.shape): each group belongs to one example, and each row
to one objective. For y = f(z) and the dual v̂ arriving at y, a layer hands back v and a term h with

    v̂·f(z) − v·z ≤ h    for every z in its input's box.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.node import Layer
from fastdual.graph.tensors import in_blocks, largest, one_hot, per_example
from fastdual.layers.forms import Form


class Affine(Layer):
    """y = Σ W_j z_j + b. Only `forward` is required; the other methods are there for speed."""

    has_dual = True
    # Each output reads one input entry, and no entry is read twice, so a box maps onto a box.
    one_to_one: ClassVar[bool] = False

    def matrix_form(self) -> Form | None:
        """What is special about W. Ask through `form_of`."""
        return None

    @property
    def repeats_entries(self) -> bool:
        """Whether it copies entries into a node at least as large, so that its input gets rows."""
        return False

    @property
    def too_many_for_rows(self) -> bool:
        """Whether its box should be the image of its inputs' boxes, which then get the rows."""
        return False

    def with_rounding(self, box: Interval, *centres: Tensor) -> Interval:
        """The node's finished box, widened if inputs around these centres cancel in it."""
        return box

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        """W_jᵀv for each input j. v is (count, *node.shape)."""
        zeros = [v.new_zeros(len(v), *shape) for shape in self.node.input_shapes]
        return torch.func.vjp(self.forward, *zeros)[1](v)

    def without_bias(self, *inputs: Tensor) -> Tensor:
        """Σ W_j z_j. Subtracting b from `forward` would lose a z that is far smaller than b."""
        if not self.may_have_bias:
            return self.forward(*inputs)
        zeros = inputs[0].new_zeros(len(inputs[0]), *self.node.shape)
        return torch.func.vjp(lambda v: tuple(self.transpose(v)), zeros)[1](inputs)[0]

    def magnitude(self, *radii: Tensor) -> Tensor:
        """Σ |W_j| r_j, for radii of shape (batch, *input shape)."""
        like = radii[0]
        widest = max(self.node.size, *(r.shape[1:].numel() for r in radii))
        outputs = torch.arange(self.node.size, device=like.device)
        blocks = [
            torch.stack(
                [
                    r.reshape(len(r), -1) @ rows.reshape(len(block), -1).abs().T
                    for r, rows in zip(radii, self.rows(block, like), strict=True)
                ]
            ).sum(0)
            for block in in_blocks(outputs, widest)
        ]
        return torch.cat(blocks, 1).reshape(len(like), *self.node.shape)

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        """The rows of each W_j for these flat output indices, as (count, *input shape)."""
        units = one_hot(outputs, self.node.size, like)
        return self.transpose(units.reshape(len(outputs), *self.node.shape))

    def bias(self, like: Tensor) -> Tensor:
        """b, as (1, *node.shape)."""
        return self.forward(*(like.new_zeros(1, *shape) for shape in self.node.input_shapes))

    @property
    def may_have_bias(self) -> bool:
        return True

    def ends(self, *boxes: Interval) -> Interval | None:
        """The image of boxes, where the layer can give it end by end.

        Centre ± radius loses a small end to rounding, which could make a variance negative.
        """
        return None

    def terms(self, *sizes: Tensor) -> Tensor:
        """For inputs of these sizes, the size of the numbers that each output is summed from.

        The layer's rounding is relative to it.
        """
        return self.magnitude(*sizes) + self.bias_terms(sizes[0])

    def bias_terms(self, like: Tensor) -> Tensor:
        return self.bias(like).abs()

    def any_terms(self, *sizes: Tensor) -> Tensor:
        """`terms` for a `forward` of which nothing is known, so each output may sum any input."""
        like = sizes[0]
        gain = 1 + self.magnitude(*(torch.ones_like(size[:1]) for size in sizes)).amax()
        widest = torch.stack([largest(size) for size in sizes]).amax(0)
        return per_example(gain * widest + self.bias(like).abs().amax(), self.node.shape)

    def outward_ends(self, share: float, underflow: Tensor, *boxes: Interval) -> Interval | None:
        """`ends` over the reals, where the layer can bound the rounding of each end on its own.

        A sum is off by at most `share` of its terms, and by `underflow` (batch,) if any is tiny.
        """
        return None


class SumOfProducts(Affine):
    """Each output is computed as its formula reads: weights times entries, and a bias, summed."""

    def outward_ends(self, share: float, underflow: Tensor, *boxes: Interval) -> Interval | None:
        # A rounded sum is the exact sum of entries that have each moved by a share of themselves.
        wider = (Interval(l - _part(share, l), u + _part(share, u)) for l, u in boxes)
        if not self.is_built_in or (ends := self.ends(*wider)) is None:
            return None
        # An end that is exactly 0 stays so, since a square root or a ReLU may depend on it.
        least = torch.stack([_least_nonzero(end) for box in boxes for end in box]).amin(0)
        at_risk = least.clamp(max=1) * self._least_weight < 2 * torch.finfo(least.dtype).tiny
        room = share * self.bias_terms(least) + per_example(underflow * at_risk, self.node.shape)
        return Interval(ends.lower - room, ends.upper + room)

    @cached_property
    def _least_weight(self) -> Tensor | float:
        weights = [_least_nonzero(w[None]) for w in self.weights.values() if w.is_floating_point()]
        return torch.cat(weights).amin().clamp(max=1) if weights else 1.0


class Weighted(SumOfProducts):
    """A layer with one `weight`, in which it is linear too, and perhaps a `bias`."""

    @abstractmethod
    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        """The output without the bias, if the layer had this weight."""

    def without_bias(self, *inputs: Tensor) -> Tensor:
        if not self.is_built_in:
            return super().without_bias(*inputs)
        return self.linear(inputs[0], self.weights["weight"])

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self.linear(radii[0], self.weights["weight"].abs())

    def ends(self, *boxes: Interval) -> Interval | None:
        if not self.is_built_in:
            return None
        (lower, upper), weight = boxes[0], self.weights["weight"]
        positive = weight.relu()
        rising = self.linear(torch.cat([lower, upper]), positive)
        falling = self.linear(torch.cat([upper, lower]), weight - positive)
        return Interval(*(rising + falling + self.bias(lower)).chunk(2))


def form_of(layer: Layer | None) -> Form | None:
    """None for a user's subclass too, whose rows must go through its own `transpose`."""
    return layer.matrix_form() if isinstance(layer, Affine) and layer.is_built_in else None


def _part(share: float, end: Tensor) -> Tensor:
    """At least share·|end|, even where that underflows: a large weight would magnify the loss."""
    size, number = end.abs(), torch.finfo(end.dtype)
    return share * size + size.detach().sign() * (number.tiny * number.eps)


def _least_nonzero(tensor: Tensor) -> Tensor:
    sizes = tensor.detach().abs().reshape(len(tensor), -1)
    return sizes.where(sizes > 0, math.inf).amin(1)
