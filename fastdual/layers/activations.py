"""The curved activations of `torch.nn` and of ONNX, each as the data that `Arcs` asks for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval, rounded_towards
from fastdual.layers.arcs import Arcs


class Elu(Arcs):
    """Tangents. SELU and CELU are this, between two scalings.

    The option `alpha` scales eᶻ − 1, which it is below 0.
    """

    bends_within = 8.0

    def forward(self, *inputs: Tensor) -> Tensor:
        z = inputs[0]
        return z.where(z > 0, self.node.options["alpha"] * z.clamp(max=0).expm1())

    def derivative(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, 1.0, self.node.options["alpha"] * z.exp())

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower < 0) & (lower != upper)


class Softplus(Arcs):
    """Tangents. LogSigmoid and every β are this, between two scalings.

    Above the option `threshold` it is z itself, as in torch, so it has a small jump there.
    """

    bends_within = 8.0

    def forward(self, *inputs: Tensor) -> Tensor:
        z = inputs[0]
        return z.where(z > self._threshold(z), z.logaddexp(z.new_zeros(())))

    def derivative(self, z: Tensor) -> Tensor:
        return torch.where(z > self._threshold(z), 1.0, z.sigmoid())

    def breaks_near(self, lower: Tensor, upper: Tensor) -> Sequence[Tensor | float]:
        last = self._threshold(lower)
        return last, last.nextafter(last.new_tensor(math.inf))

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return bool(self.node.options["threshold"] >= 0)

    def _threshold(self, like: Tensor) -> Tensor:
        """A float is above this one exactly if it is above the real threshold."""
        return rounded_towards(-math.inf, self.node.options["threshold"], like)


class Gated(Arcs):
    """z times a gate between 0 and 1. The two terms of its derivative cancel at its minimum."""

    bends_within = 8.0

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        return boxes[0].size + super().hidden_size(image, *boxes)

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return boxes[0].lower >= 0


class Silu(Gated):
    """Tangents."""

    breaks = -2.3993572805154677, 2.3993572805154677  # z·tanh(z/2) = 2

    def forward(self, *inputs: Tensor) -> Tensor:
        return F.silu(inputs[0])

    def derivative(self, z: Tensor) -> Tensor:
        return z.sigmoid() * (1 + z * (-z).sigmoid())


class Mish(Gated):
    """Tangents."""

    breaks = -2.2563763963607931, 1.4905711794854285

    def forward(self, *inputs: Tensor) -> Tensor:
        return F.mish(inputs[0])

    def derivative(self, z: Tensor) -> Tensor:
        softplus = z.logaddexp(z.new_zeros(()))
        return softplus.tanh() + z * z.sigmoid() / softplus.cosh().square()


class Hardswish(Gated):
    """Tangents."""

    breaks = -3.0, 3.0
    bends_within = 3.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * ((inputs[0] + 3).clamp(0, 6) / 6)

    def derivative(self, z: Tensor) -> Tensor:
        return (z / 3 + 0.5).where(z.abs() < 3, (z > 0).to(z.dtype))

    def is_relaxed(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower < 3) & (upper > -3) & (lower != upper)


class Softsign(Arcs):
    """Tangents."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] / (1 + inputs[0].abs())

    def derivative(self, z: Tensor) -> Tensor:
        return (1 + z.abs()).reciprocal().square()
