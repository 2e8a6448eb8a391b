"""Convolutions in one to three dimensions. Nodes have the shape (*leading, channels, *spatial)."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.layers.base import Weighted
from fastdual.layers.forms import Axis, Filter
from fastdual.layers.spreading import Spreader
from fastdual.layers.unfolding import convolve, pad_axes

CONVOLVE_TRANSPOSED: dict[int, Callable[..., Tensor]] = {
    1: F.conv_transpose1d,
    2: F.conv_transpose2d,
    3: F.conv_transpose3d,
}


class Convolution(Weighted):
    """Options: `stride`, `dilation`, `groups`, and `padding` as (before, after) for each axis."""

    @property
    def rank(self) -> int:
        return len(self.node.options["stride"])

    @property
    def fan(self) -> tuple[int, int]:
        taps, channels = math.prod(self.weights["weight"].shape[2:]), -self.rank - 1
        return taps * self.node.input_shapes[0][channels], taps * self.node.shape[channels]

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self.linear(inputs[0], self.weights["weight"])
        bias = self.weights.get("bias")
        return y if bias is None else y + bias.reshape(-1, *[1] * self.rank)

    def bias(self, like: Tensor) -> Tensor:
        if "bias" in self.weights and self.is_built_in:
            return self.weights["bias"].reshape(-1, *[1] * self.rank).expand(1, *self.node.shape)
        return super().bias(like)

    @property
    def _axes(self) -> tuple[Axis, ...]:
        options, taps = self.node.options, self.weights["weight"].shape[2:]
        return tuple(map(Axis, taps, options["stride"], self._starts, options["dilation"]))

    @property
    def _has_one_map(self) -> bool:
        return math.prod(self.node.shape[: -self.rank - 1]) == 1

    def _maps(self, z: Tensor) -> Tensor:
        return z.reshape(-1, *z.shape[-self.rank - 1 :])

    def _gather(self, z: Tensor, weight: Tensor) -> Tensor:
        """Pad, then convolve."""
        options = self.node.options
        padding = self._starts
        if any(before != after or before < 0 for before, after in options["padding"]):
            z, padding = pad_axes(z, options["padding"]), [0] * self.rank
        return convolve(
            z, weight, options["stride"], padding, options["dilation"], options["groups"]
        )

    def _scatter(
        self, v: Tensor, weight: Tensor, starts: Sequence[int], lengths: Sequence[int]
    ) -> Tensor:
        """The part of the unpadded transposed convolution that has these starts and lengths."""
        options = self.node.options
        full = CONVOLVE_TRANSPOSED[self.rank](
            v, weight, None, options["stride"], 0, 0, options["groups"], options["dilation"]
        )
        edges = zip(starts, lengths, full.shape[2:], strict=True)
        return pad_axes(full, [(-start, start + want - got) for start, want, got in edges])

    @property
    def _starts(self) -> list[int]:
        return [before for before, _ in self.node.options["padding"]]


class Conv(Convolution):
    def matrix_form(self) -> Filter | None:
        if not self._has_one_map:
            return None
        return Filter(self.weights["weight"], self._axes, self.node.options["groups"], self.spread)

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        return self._gather(self._maps(z), weight).reshape(len(z), *self.node.shape)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        (shape,) = self.node.input_shapes
        if self._cuts_patches:
            patches = torch.einsum("bkij,kchw->bcihjw", self._maps(v), self.weights["weight"])
            return (patches.reshape(-1, *shape),)
        handed = self.spread(self._maps(v), self._starts, shape[-self.rank :])
        return (handed.reshape(-1, *shape),)

    def spread(self, v: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
        """Wᵀv on maps of any size, cut to these starts and lengths of the padded input."""
        if self._spreader is None:
            return self._scatter(v, self.weights["weight"], starts, lengths)
        return self._spreader(v, starts, lengths)

    @cached_property
    def _cuts_patches(self) -> bool:
        """Whether the windows tile the image, as a Vision Transformer's do."""
        options, kernel = self.node.options, self.weights["weight"].shape[2:]
        tiled = tuple(n * k for n, k in zip(self.node.shape[-2:], kernel, strict=False))
        return (
            (options["stride"], options["dilation"], options["groups"]) == (kernel, (1, 1), 1)
            and not any(map(any, options["padding"]))
            and tiled == self.node.input_shapes[0][-2:]
        )

    @cached_property
    def _spreader(self) -> Spreader | None:
        options, weight = self.node.options, self.weights["weight"]
        plain = options["dilation"] == (1, 1) and options["groups"] == 1 and min(self._starts) >= 0
        return Spreader(weight, options["stride"]) if plain and weight.is_cpu else None


class ConvTranspose(Convolution):
    """`padding` is what is cropped from the full output; a negative value adds zeros."""

    def matrix_form(self) -> Filter | None:
        if not self._has_one_map or self.node.options["groups"] > 1:
            return None
        weight = self.weights["weight"].transpose(0, 1)
        return Filter(weight, self._axes, 1, self.spread, transposed=True)

    def spread(self, v: Tensor, starts: Sequence[int], lengths: Sequence[int]) -> Tensor:
        """Wᵀv on maps of any size, read from `starts` on. Beyond v there are zeros."""
        axes = zip(self._axes, starts, lengths, v.shape[2:], strict=True)
        edges = [(-at, at + (n - 1) * axis.stride + axis.span - had) for axis, at, n, had in axes]
        stride, dilation = self.node.options["stride"], self.node.options["dilation"]
        return convolve(
            pad_axes(v, edges), self.weights["weight"], stride, [0] * self.rank, dilation
        )

    def linear(self, z: Tensor, weight: Tensor) -> Tensor:
        maps = self._scatter(self._maps(z), weight, self._starts, self.node.shape[-self.rank :])
        return maps.reshape(len(z), *self.node.shape)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        (shape,) = self.node.input_shapes
        return (self._gather(self._maps(v), self.weights["weight"]).reshape(-1, *shape),)
