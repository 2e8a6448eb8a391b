"""The pieces of the ready-made classifiers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

T = TypeVar("T")


class Options(TypedDict, total=False):
    depth: int
    hidden: int
    activation: str
    norm: str
    norm_first: bool


class PatchEmbedding(nn.Module):
    """Images (batch, channels, height, width) to one token for each patch × patch square.

    This is the input layer of the Vision Transformer (Dosovitskiy et al. 2021).
    """

    def __init__(self, channels: int, patch: int, width: int) -> None:
        super().__init__()
        self.project = nn.Conv2d(channels, width, patch, stride=patch)

    def forward(self, images: Tensor) -> Tensor:
        return self.project(images).flatten(2).transpose(1, 2)


class Centre(nn.Module):
    """LayerNorm without the division by the deviation, as in Shi et al. (2020)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - x.mean(-1, keepdim=True)) * self.weight + self.bias


NORMS: Mapping[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "centre": Centre,
    "none": nn.Identity,
}
ACTIVATIONS: Mapping[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} does not split into {heads} heads")
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        q, k, v = (
            project(x).reshape(-1, x.shape[1], self.heads, x.shape[2] // self.heads).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        keep = None if padding is None else ~padding[:, None, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2))


class FourierMixing(nn.Module):
    """Re(W_N X W_E) with unitary W. Given a memory, X is the memory followed by the tokens."""

    def __init__(self, width: int, gain: float | None) -> None:
        super().__init__()
        self.gain = None if gain is None else nn.Parameter(torch.full((width,), float(gain)))

    def forward(self, x: Tensor, memory: Tensor | None) -> Tensor:
        if memory is None:
            y = torch.fft.fft2(x, norm="ortho").real
        else:
            y = torch.fft.fft2(torch.cat([memory, x], 1), norm="ortho").real[:, memory.shape[1] :]
        return y if self.gain is None else y * self.gain


class Block(nn.Module):
    """Residual steps: `mix` the tokens, `join` them with an encoder's if given, then an MLP."""

    def __init__(
        self,
        width: int,
        mix: nn.Module,
        join: nn.Module | None,
        hidden: int | None = None,
        activation: str = "relu",
        norm: str = "layer",
        norm_first: bool = False,
    ) -> None:
        super().__init__()
        make_norm = _chosen(NORMS, "norm", norm)
        hidden = 2 * width if hidden is None else hidden
        self.norm_first = norm_first
        self.mix, self.mix_norm = mix, make_norm(width)
        self.join = join
        self.join_norm = nn.Identity() if join is None else make_norm(width)
        nonlinearity = _chosen(ACTIVATIONS, "activation", activation)()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nonlinearity, nn.Linear(hidden, width))
        self.mlp_norm = make_norm(width)

    def forward(self, x: Tensor, padding: Tensor | None, memory: Tensor | None) -> Tensor:
        x = self._residual(x, self.mix_norm, self.mix, padding)
        if self.join is not None:
            x = self._residual(x, self.join_norm, self.join, memory)
        return self._residual(x, self.mlp_norm, self.mlp)

    def _residual(self, x: Tensor, norm: nn.Module, f: nn.Module, *more: Tensor | None) -> Tensor:
        return x + f(norm(x), *more) if self.norm_first else norm(x + f(x, *more))


class Stack(nn.Module):
    """Adds learned positions to the tokens, and runs the blocks."""

    def __init__(
        self,
        tokens: int,
        width: int,
        mix: Callable[[], nn.Module],
        joined: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        settings: dict[str, Any] = dict(options)
        depth = settings.pop("depth", 1)
        if depth < 1:
            raise ValueError(f"depth is {depth}; give at least one block")
        self.blocks = nn.ModuleList(
            Block(width, mix(), mix() if joined else None, **settings) for _ in range(depth)
        )

    def forward(
        self, x: Tensor, padding: Tensor | None = None, memory: Tensor | None = None
    ) -> Tensor:
        tokens, width = self.positions.shape
        if x.shape[2:] != (width,) or x.shape[1] > tokens:
            raise ValueError(
                f"the model takes (batch, {tokens}, {width}) or fewer tokens, not {tuple(x.shape)}"
            )
        x = x + (self.positions if x.shape[1] == tokens else self.positions[: x.shape[1]])
        for block in self.blocks:
            x = block(x, padding, memory)
        return x


class Head(nn.Module):
    def __init__(self, tokens: int, width: int, classes: int, pooling: str) -> None:
        super().__init__()
        self.pooling = pooling
        self.tokens = tokens
        features = {"mean": width, "flatten": tokens * width, "first": width}
        self.linear = nn.Linear(_chosen(features, "pooling", pooling), classes)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        if self.pooling == "flatten" and x.shape[1] != self.tokens:
            raise ValueError(f"pooling='flatten' takes {self.tokens} tokens, not {x.shape[1]}")
        if self.pooling == "first":
            return self.linear(x[:, 0])
        if padding is None:
            return self.linear(x.mean(1) if self.pooling == "mean" else x.flatten(1))
        real = (~padding).to(x.dtype).unsqueeze(2)
        if self.pooling == "mean":
            return self.linear((x * (real / real.sum(1, keepdim=True))).sum(1))
        return self.linear((x * real).flatten(1))


def _chosen(choices: Mapping[str, T], option: str, name: str) -> T:
    if name not in choices:
        raise ValueError(f"{option} is {name!r}; choose one of {', '.join(choices)}")
    return choices[name]
