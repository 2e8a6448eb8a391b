"""The kinds of dual layer. A layer lives for one call and keeps nothing between passes.

Duals have the shape (groups, rows, *node.shape): each group belongs to one example, and each row
to one objective. For y = f(z) and the dual v̂ arriving at y, a layer hands back v and a term h with

    v̂·f(z) − v·z ≤ h    for every z in its input's box.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.graph import Node, one_hot, row_dot

PROBE_ELEMENTS = 1 << 20


class Layer(ABC):
    """A node together with its weights for one call."""

    def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
        self.node = node
        self.weights = weights

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor:
        """(batch, *input shape) for each input to (batch, *node.shape)."""


class Affine(Layer):
    """y = Σ W_j z_j + b. Only `forward` is required; the other methods are there for speed."""

    # Each output reads one input entry, and no entry is read twice, so a box maps onto a box.
    one_to_one: ClassVar[bool] = False

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        """W_jᵀv for each input j. v is (count, *node.shape)."""
        zeros = [v.new_zeros(len(v), *shape) for shape in self.node.input_shapes]
        return torch.func.vjp(self.forward, *zeros)[1](v)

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
            for block in outputs.split(max(1, PROBE_ELEMENTS // widest))
        ]
        return torch.cat(blocks, 1).reshape(len(like), *self.node.shape)

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        """The rows of each W_j for these flat output indices, as (count, *input shape)."""
        units = one_hot(outputs, self.node.size, like)
        return self.transpose(units.reshape(len(outputs), *self.node.shape))

    def bias(self, like: Tensor) -> Tensor:
        """b, as (1, *node.shape)."""
        return self.forward(*(like.new_zeros(1, *shape) for shape in self.node.input_shapes))


@dataclass(frozen=True)
class Lines:
    """lower_slope·z + lower_offset ≤ f(z) ≤ upper_slope·z + upper_offset on the box of z.

    Each field is a tensor that broadcasts against the box.
    """

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor

    def at(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The heights of the lower and the upper line."""
        return (
            torch.addcmul(self.lower_offset, self.lower_slope, z),
            torch.addcmul(self.upper_offset, self.upper_slope, z),
        )

    def range(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The least height of the lower line and the greatest of the upper one, on a box."""
        left, right = self.at(lower), self.at(upper)
        return torch.minimum(left[0], right[0]), torch.maximum(left[1], right[1])

    def are_parallel(self) -> bool:
        return torch.equal(self.lower_slope, self.upper_slope)

    def backward(self, v: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """v = [v̂]₊aᵁ − [v̂]₋aᴸ and h = [v̂]₊bᵁ − [v̂]₋bᴸ, with −[v̂]₋ written as v̂ − [v̂]₊.

        Two clamped halves would give a false gradient at v̂ = 0.
        """
        positive = v.relu()
        handed = (v * self.lower_slope).addcmul_(positive, self.upper_slope - self.lower_slope)
        h = row_dot(v, self.lower_offset) + row_dot(positive, self.upper_offset - self.lower_offset)
        return (handed,), h


class Elementwise(Layer):
    """y = f(z) entry by entry. An author gives the two bounding lines and what α means."""

    @abstractmethod
    def lines(self, lower: Tensor, upper: Tensor, alpha: Tensor) -> Lines:
        """Lines that enclose f on [lower, upper], for any α in [0, 1]. The arguments broadcast."""

    @abstractmethod
    def alpha(self, policy: str, lower: Tensor, upper: Tensor) -> Tensor:
        """α under the policy "wong-kolter" (parallel lines) or "crown" (least area)."""

    @abstractmethod
    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The range of f on [lower, upper]."""

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        """False where f is affine on the box: there α is unused and a tighter box gains nothing."""
        return lower != upper
