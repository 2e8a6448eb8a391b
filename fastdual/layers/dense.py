"""Affine layers with weights: matrix products, and entrywise scale and shift."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.interval import Interval
from fastdual.layers.base import Affine


class Linear(Affine):
    """y = z Wᵀ + b along the last axis."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return F.linear(inputs[0], self.weights["weight"], self.weights.get("bias"))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return (v @ self.weights["weight"],)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return F.linear(radii[0], self.weights["weight"].abs())

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        if len(self.node.shape) > 1:
            return super().rows(outputs, like)
        return (self.weights["weight"].index_select(0, outputs),)


class BatchedMatmul(Affine):
    """y = z W for a stack of matrices W whose leading axes broadcast to those of z."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] @ self.weights["weight"]

    def magnitude(self, *radii: Tensor) -> Tensor:
        return radii[0] @ self.weights["weight"].abs()


class ScaleShift(Affine):
    """y = scale∘z + shift. Either weight may be absent; both broadcast to the node's shape."""

    one_to_one = True

    def forward(self, *inputs: Tensor) -> Tensor:
        (scaled,) = self.transpose(inputs[0])
        return scaled + self.weights["shift"] if "shift" in self.weights else scaled

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return (v * self.weights["scale"] if "scale" in self.weights else v,)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return torch.abs(self.transpose(radii[0])[0])

    def ends(self, *boxes: Interval) -> Interval:
        left, right = map(self.forward, boxes[0])
        return Interval(left.minimum(right), left.maximum(right))
