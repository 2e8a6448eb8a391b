"""Dual layers, and the affine kind. A layer lives for one call and keeps nothing between passes.

Duals have the shape (groups, rows, *node.shape): each group belongs to one example, and each row
to one objective. For y = f(z) and the dual v̂ arriving at y, a layer hands back v and a term h with

    v̂·f(z) − v·z ≤ h    for every z in its input's box.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.graph import Node, one_hot
from fastdual.interval import Interval

PROBE_ELEMENTS = 1 << 20


class Layer(ABC):
    """A node together with its weights for one call."""

    def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
        self.node = node
        self.weights = weights

    @property
    def workspace(self) -> int:
        """The entries in one example's temporaries, if they are far more than the node has."""
        return 0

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

    def ends(self, *boxes: Interval) -> Interval | None:
        """The image of boxes, where the layer can give it end by end.

        A centre and a radius lose a small end beside a large one, and with it a variance's sign.
        """
        return None
