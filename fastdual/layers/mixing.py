"""Affine layers without weights that mix all the entries along an axis. Both are self-adjoint."""

import math

import torch
from torch import Tensor

from fastdual.graph.tensors import in_blocks
from fastdual.layers.base import Affine


class Centre(Affine):
    """z minus its mean along the last axis."""

    @property
    def fan(self) -> tuple[int, int]:
        return self.node.shape[-1], self.node.shape[-1]

    def terms(self, *sizes: Tensor) -> Tensor:
        return sizes[0] + sizes[0].mean(-1, keepdim=True)

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] - inputs[0].mean(-1, keepdim=True)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return (self.forward(v),)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return (1 - 2 / self.node.shape[-1]) * radii[0] + radii[0].mean(-1, keepdim=True)


class Fourier(Affine):
    """`scale` times the `part` ("real" or "imag") of the plain DFT over `axes`, which count from
    the end. Its matrix holds cos θ or −sin θ, with θ = 2π Σ_axes jk/n, and so is symmetric.
    """

    @property
    def fan(self) -> tuple[int, int]:
        """An FFT is off by O(√n·log n) roundings of Σ|z|, which this many exceed."""
        count = 4 * math.prod(self.node.shape[axis] for axis in self.node.options["axes"])
        return count, count

    def terms(self, *sizes: Tensor) -> Tensor:
        """An FFT passes every entry through every output, even where the matrix has a 0."""
        total = sizes[0].sum(self.node.options["axes"], keepdim=True)
        return (abs(self.node.options["scale"]) * total).expand_as(sizes[0])

    def forward(self, *inputs: Tensor) -> Tensor:
        options = self.node.options
        spectrum = torch.fft.fftn(inputs[0], dim=options["axes"])
        return options["scale"] * getattr(spectrum, options["part"])

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        return (self.forward(v),)

    def magnitude(self, *radii: Tensor) -> Tensor:
        """|cos θ| = Σ_h c_h cos hθ over one period of θ, and each cos hθ reads the DFT at h·j.

        That costs one FFT and a sum over the period, and never builds the Kronecker matrix.
        """
        options, like = self.node.options, radii[0]
        axes = options["axes"]
        last = tuple(range(-len(axes), 0))
        spectrum = torch.fft.fftn(like, dim=axes).real.movedim(axes, last)
        lengths = spectrum.shape[-len(axes) :]
        period = math.lcm(*lengths)
        turns = torch.arange(period, device=like.device)
        theta = turns.double() * (2 * math.pi / period)
        wave = (theta.cos() if options["part"] == "real" else theta.sin()).abs()
        # The wave is even, so h and −h have the same coefficient and read the same entry.
        harmonics = turns[: period // 2 + 1]
        copies = 1 + (2 * harmonics % period != 0)
        c = (torch.fft.rfft(wave).real * copies / period).to(like.dtype)
        flat, total = spectrum.flatten(-len(axes)), torch.zeros_like(spectrum)
        for part in in_blocks(harmonics, like.numel()):
            index = torch.zeros_like(part).unsqueeze(1)
            for n in lengths:
                along = part[:, None] * turns[:n] % n
                index = (index[:, :, None] * n + along[:, None]).flatten(1)
            read = flat.index_select(-1, index.flatten()).unflatten(-1, index.shape)
            total = total + (c[part] @ read).unflatten(-1, lengths)
        return abs(options["scale"]) * total.movedim(last, axes).relu()
