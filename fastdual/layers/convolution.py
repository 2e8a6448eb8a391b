"""Convolutions in one to three dimensions. Nodes have the shape (*leading, channels, *spatial)."""

from abc import abstractmethod
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fastdual.layers.base import Affine

CONVOLVE: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
CONVOLVE_TRANSPOSED: dict[int, Callable[..., Tensor]] = {
    1: F.conv_transpose1d,
    2: F.conv_transpose2d,
    3: F.conv_transpose3d,
}


class Convolution(Affine):
    """Options: `stride`, `dilation`, `groups`, and `padding` as (before, after) for each axis."""

    @property
    def rank(self) -> int:
        return len(self.node.options["stride"])

    @abstractmethod
    def _apply(self, z: Tensor, weight: Tensor) -> Tensor:
        """The linear part, on (count, channels, *spatial)."""

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self._linear(inputs[0], self.weights["weight"])
        bias = self.weights.get("bias")
        return y if bias is None else y + bias.reshape(-1, *[1] * self.rank)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self._linear(radii[0], self.weights["weight"].abs())

    def _linear(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._apply(self._maps(z), weight).reshape(len(z), *self.node.shape)

    def _maps(self, z: Tensor) -> Tensor:
        return z.reshape(-1, *z.shape[-self.rank - 1 :])

    def _gather(self, z: Tensor, weight: Tensor) -> Tensor:
        """Pad, then convolve."""
        options = self.node.options
        padding = [before for before, _ in options["padding"]]
        if any(before != after or before < 0 for before, after in options["padding"]):
            z, padding = pad_axes(z, options["padding"]), [0] * self.rank
        return CONVOLVE[self.rank](
            z, weight, None, options["stride"], padding, options["dilation"], options["groups"]
        )

    def spread(self, v: Tensor, weight: Tensor) -> Tensor:
        """The transpose of the convolution with no padding: every entry that a kernel touches."""
        options = self.node.options
        return CONVOLVE_TRANSPOSED[self.rank](
            v, weight, None, options["stride"], 0, 0, options["groups"], options["dilation"]
        )

    def _scatter(self, v: Tensor, weight: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The transpose of `_gather`, onto maps whose last axes are those of `shape`."""
        full = self.spread(v, weight)
        edges = zip(self.node.options["padding"], shape[-self.rank :], full.shape[2:], strict=True)
        return pad_axes(full, [(-before, want + before - got) for (before, _), want, got in edges])


class Conv(Convolution):
    def _apply(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._gather(z, weight)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        (shape,) = self.node.input_shapes
        return (self._scatter(self._maps(v), self.weights["weight"], shape).reshape(-1, *shape),)


class ConvTranspose(Convolution):
    """`padding` is what is cropped from the full output; a negative value adds zeros."""

    def _apply(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._scatter(z, weight, self.node.shape)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        (shape,) = self.node.input_shapes
        return (self._gather(self._maps(v), self.weights["weight"]).reshape(-1, *shape),)


def pad_axes(z: Tensor, padding: list[tuple[int, int]]) -> Tensor:
    """Add zeros (before, after) to each of the last axes, or crop where the amount is negative."""
    # Grow first: F.pad refuses to crop more than the axis has, whatever it adds at the other end.
    amounts = [amount for pair in reversed(padding) for amount in pair]
    if any(amount > 0 for amount in amounts):
        z = F.pad(z, [max(amount, 0) for amount in amounts])
    for axis, (before, after) in enumerate(padding, z.dim() - len(padding)):
        z = z.narrow(axis, max(-before, 0), z.shape[axis] + min(before, 0) + min(after, 0))
    return z
