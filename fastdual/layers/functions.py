"""Logarithms, powers, erf and the hyperbolic functions, each as the data that `Arcs` asks for."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.arcs import Arcs, without_gradient


class Log(Arcs):
    """Tangents. A box that reaches 0 bounds nothing."""

    breaks = ()

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log()

    def derivative(self, z: Tensor) -> Tensor:
        return z.reciprocal()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower > 0

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return boxes[0].lower >= 1


class Logit(Arcs):
    """Tangents. A box that reaches 0 or 1 bounds nothing."""

    breaks = (0.5,)

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log() - (-inputs[0]).log1p()

    def derivative(self, z: Tensor) -> Tensor:
        return (z * (1 - z)).reciprocal()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower > 0) & (upper < 1)

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """The two logarithms cancel around 1/2."""
        return 1 + super().hidden_size(image, *boxes)


class Power(Arcs):
    """Tangents, for any constant exponent. A box bounds nothing if it goes below 0 under a
    fractional exponent, or reaches 0 under a negative one.

    The weight `exponent` may differ between neurons.
    """

    # One rounding of the exponent is |log f| roundings of f, which is at most 745.
    roundings = 1024

    def forward(self, *inputs: Tensor) -> Tensor:
        z, exponent = inputs[0], self.weights["exponent"]
        # The power of a negative number has no gradient in the exponent, so its sign goes apart.
        size = without_gradient(z, z == 0).abs() ** exponent
        return size * torch.where(z < 0, self._of_minus_one(), 1.0)

    def derivative(self, z: Tensor) -> Tensor:
        exponent = self.weights["exponent"]
        size = (exponent * z.abs() ** (exponent - 1)).where(exponent != 0, 0.0)
        return size * torch.where(z < 0, -self._of_minus_one(), 1.0)

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        has_no_pole = (self.weights["exponent"] >= 0) | (lower > 0) | (upper < 0)
        return has_no_pole & ((lower >= 0) | ~self._of_minus_one().isnan())

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return self.is_defined(*boxes[0]) & ((boxes[0].lower >= 0) | (self._of_minus_one() == 1))

    def _of_minus_one(self) -> Tensor:
        """±1, or NaN unless the exponent is whole, and too small to have been rounded to that."""
        exponent = self.weights["exponent"].detach()
        is_whole = (exponent % 1 == 0) & (exponent.abs() < 1 / torch.finfo(exponent.dtype).eps)
        return (1 - 2 * (exponent % 2)).where(is_whole, math.nan)


class Erf(Arcs):
    """Tangents."""

    bends_within = 3.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].erf()

    def derivative(self, z: Tensor) -> Tensor:
        return 2 / math.sqrt(math.pi) * (-z.square()).exp()

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """torch's vectorised erf is accurate only relative to 1."""
        return 1 + super().hidden_size(image, *boxes)


class Sinh(Arcs):
    """Tangents."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].sinh()

    def derivative(self, z: Tensor) -> Tensor:
        return z.cosh()


class Cosh(Arcs):
    """Tangents."""

    breaks = ()

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].cosh()

    def derivative(self, z: Tensor) -> Tensor:
        return z.sinh()


class Asinh(Arcs):
    """Tangents."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].asinh()

    def derivative(self, z: Tensor) -> Tensor:
        return z.hypot(z.new_ones(())).reciprocal()


class Acosh(Arcs):
    """Tangents. A box that goes below 1 bounds nothing."""

    breaks = ()
    inside = 2.0

    def forward(self, *inputs: Tensor) -> Tensor:
        return without_gradient(inputs[0], inputs[0] == 1).acosh()

    def derivative(self, z: Tensor) -> Tensor:
        return (z - 1).rsqrt() * (z + 1).rsqrt()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return lower >= 1


class Atanh(Arcs):
    """Tangents. A box that reaches ±1 bounds nothing."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0].atanh()

    def derivative(self, z: Tensor) -> Tensor:
        return ((1 - z) * (1 + z)).reciprocal()

    def is_defined(self, lower: Tensor, upper: Tensor) -> Tensor:
        return (lower > -1) & (upper < 1)
