"""The ready-made classifiers. The package's docstring lists their common options."""

from __future__ import annotations

from functools import partial
from typing import Unpack

from torch import Tensor, nn

from fastdual.models.parts import FourierMixing, Head, Options, SelfAttention, Stack


class Transformer(nn.Module):
    """An encoder with multi-head self-attention (Vaswani et al. 2017).

    `padding` is true at the tokens to ignore.
    """

    def __init__(
        self,
        tokens: int,
        width: int,
        classes: int,
        *,
        heads: int = 2,
        pooling: str = "mean",
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.encoder = Stack(tokens, width, lambda: SelfAttention(width, heads), **options)
        self.head = Head(tokens, width, classes, pooling)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        padding = None if padding is None else padding.bool()
        return self.head(self.encoder(x, padding), padding)


class FourierTransformer(nn.Module):
    """An encoder with a DFT in place of attention: FNet (Lee-Thorp et al. 2022).

    gain: if given, each feature of each DFT's result has a learned factor, which starts at this.
    """

    def __init__(
        self,
        tokens: int,
        width: int,
        classes: int,
        *,
        gain: float | None = None,
        pooling: str = "mean",
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self.encoder = Stack(tokens, width, lambda: FourierMixing(width, gain), **options)
        self.head = Head(tokens, width, classes, pooling)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


class FourierEncoderDecoder(nn.Module):
    """A Fourier encoder of `tokens`, and a Fourier decoder of `target_tokens` that the head reads.

    In place of cross-attention, a decoder block takes one DFT of the encoder's output followed by
    its own tokens, and keeps its own rows. Without `target`, the decoder starts from its positions.
    """

    def __init__(
        self,
        tokens: int,
        width: int,
        classes: int,
        *,
        target_tokens: int = 4,
        gain: float | None = None,
        pooling: str = "mean",
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        mix = partial(FourierMixing, width, gain)
        self.encoder = Stack(tokens, width, mix, **options)
        self.decoder = Stack(target_tokens, width, mix, joined=True, **options)
        self.head = Head(target_tokens, width, classes, pooling)

    def forward(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        if target is None:
            target = source.new_zeros(source.shape[0], *self.decoder.positions.shape)
        return self.head(self.decoder(target, memory=self.encoder(source)))
