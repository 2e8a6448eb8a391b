"""Affine layers with weights: matrix products, and entrywise scale and shift."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval, is_short
from fastdual.graph.tensors import is_differentiated
from fastdual.layers.base import SumOfProducts, Weighted
from fastdual.layers.forms import Dense, Diagonal
from fastdual.layers.sparse import LEAST_ENTRIES, Sparse, nonzero_entries, sparse_node


class Linear(Weighted):
    """y = z Wᵀ + b along the last axis."""

    @property
    def fan(self) -> tuple[int, int]:
        return self.node.input_shapes[0][-1], self.node.shape[-1]

    @cached_property
    def _entries(self) -> Sparse | None:
        entries = nonzero_entries(self.weights["weight"]) if self.is_built_in else None
        return None if entries is None else Sparse(sparse_node(self.node), entries)

    @property
    def _sparse(self) -> Sparse | None:
        """W by its nonzero entries, if it has few. Even those that are 0 can have a gradient."""
        if self.weights["weight"].numel() < LEAST_ENTRIES:
            return None
        return None if is_differentiated(self.weights["weight"]) else self._entries

    def matrix_form(self) -> Dense | None:
        is_flat = self.node.size == self.node.shape[-1]
        return Dense(self.weights["weight"], self._sparse is not None) if is_flat else None

    def forward(self, *inputs: Tensor) -> Tensor:
        if sparse := self._sparse:
            return sparse.forward(*inputs) + self.weights.get("bias", 0.0)
        return F.linear(inputs[0], self.weights["weight"], self.weights.get("bias"))

    def bias(self, like: Tensor) -> Tensor:
        if "bias" in self.weights and self.is_built_in:
            return self.weights["bias"].expand(1, *self.node.shape)
        return super().bias(like)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        sparse = self._sparse
        return sparse.transpose(v) if sparse else (v @ self.weights["weight"],)

    def magnitude(self, *radii: Tensor) -> Tensor:
        sparse = self._sparse
        return sparse.magnitude(*radii) if sparse else super().magnitude(*radii)

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        sparse = self._sparse if weight is self.weights["weight"] else None
        return sparse.forward(z) if sparse else F.linear(z, weight)

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        if len(self.node.shape) > 1:
            return super().rows(outputs, like)
        return (self.weights["weight"].index_select(0, outputs),)


class BatchedMatmul(Weighted):
    """y = z W for a stack of matrices W whose leading axes broadcast to those of z."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ self.weights["weight"]

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        return z @ weight


class ScaleShift(SumOfProducts):
    """y = scale∘z + shift. Either weight may be absent; both broadcast to the node's shape.

    Where the shift is itself a sum that may cancel, `shift_terms` is the size of its terms.
    """

    one_to_one = True
    fan = 1, 1

    def matrix_form(self) -> Diagonal:
        return Diagonal(self.weights.get("scale"))

    def bias_terms(self, like: Tensor) -> Tensor:
        return super().bias_terms(like) + self.weights.get("shift_terms", 0.0)

    def forward(self, *inputs: Tensor) -> Tensor:
        (scaled,) = self.transpose(inputs[0])
        return scaled + self.weights["shift"] if "shift" in self.weights else scaled

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return (v * self.weights["scale"] if "scale" in self.weights else v,)

    def without_bias(self, *inputs: Tensor) -> Tensor:
        return self.transpose(inputs[0])[0] if self.is_built_in else super().without_bias(*inputs)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return torch.abs(self.transpose(radii[0])[0])

    def ends(self, *boxes: Interval) -> Interval:
        left, right = map(self.forward, boxes[0])
        return Interval(left.minimum(right), left.maximum(right))

    def outward_ends(self, share: float, underflow: Tensor, *boxes: Interval) -> Interval | None:
        """An end that no step has rounded stays, so that 1 − x keeps its 0 at x = 1."""
        wider = super().outward_ends(share, underflow, *boxes)
        if wider is None or "shift_terms" in self.weights:
            return wider
        one = underflow.new_ones(())
        scale, shift = self.weights.get("scale", one), self.weights.get("shift", 0 * one)
        is_plain = (scale.frexp().mantissa.abs() == 0.5) & is_short(scale) & is_short(shift)

        def kept(end: Tensor, otherwise: Tensor) -> Tensor:
            scaled = scale * end
            total = scaled + shift
            is_exact = (
                (scaled / scale == end) & (total - scaled == shift) & (total - shift == scaled)
            )
            return total.where(is_plain & is_exact, otherwise)

        (lower, upper), rises = boxes[0], scale > 0
        return Interval(
            kept(lower.where(rises, upper), wider.lower),
            kept(upper.where(rises, lower), wider.upper),
        )
