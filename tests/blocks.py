"""Small seeded Transformer blocks. They are built as graphs, since tracing each would be slow.

Each graph's `original` is the same block in torch's own functions.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fastdual
from fastdual.graph.constants import literal
from fastdual.importers.lower import lowering, nonlinear
from fastdual.importers.lower.builder import Builder
from fastdual.importers.lower.fourier import Spectrum

KINDS = ("attention", "fourier")
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "abs": torch.abs,
}
CLASSES = 3


class InTorch:
    linear, add, matmul, permute = map(
        staticmethod, (F.linear, torch.add, torch.matmul, torch.permute)
    )

    def reshape(self, x, shape):
        return x.reshape(-1, *shape)

    def norm(self, x, gain, bias):
        return F.layer_norm(x, gain.shape, gain, bias)

    def softmax(self, scores, keep):
        return scores.masked_fill(~keep, -math.inf).softmax(-1)

    def fourier(self, x):
        return torch.fft.fft2(x, norm="ortho").real

    def activate(self, x, name):
        return ACTIVATIONS[name](x)

    def begin(self, name):
        pass


class InGraph:
    add, matmul, permute = map(staticmethod, (lowering.add, lowering.matmul, lowering.permute))

    def __init__(self):
        self.builder = Builder()

    def linear(self, x, weight, bias):
        return lowering.linear(x, literal(weight), literal(bias))

    def reshape(self, x, shape):
        return lowering.reshape(x, (1, *shape))

    def norm(self, x, gain, bias):
        return nonlinear.layer_norm(x, 1, literal(gain), literal(bias), 1e-5)

    def softmax(self, scores, keep):
        return nonlinear.softmax(scores, -1, None if keep.all() else literal(keep))

    def fourier(self, x):
        return Spectrum(x, (1, 2), math.prod(x.shape) ** -0.5).part(0)

    def activate(self, x, name):
        options = {"approximate": "none"} if name == "gelu" else {}
        return nonlinear.elementwise(name, x, **options)

    def begin(self, name):
        self.builder.begin(name, name)


@dataclass(frozen=True)
class Block:
    """Mixing and a feed-forward layer, each with a residual and a LayerNorm, then a linear head."""

    kind: str
    seed: int
    tokens: int
    width: int
    heads: int
    pre_norm: bool
    activation: str
    mask: str | None
    memory: int  # the tokens of a second input, which gives the keys and values; 0 for none
    eps: float

    @staticmethod
    def random(kind, seed):
        rng, attends = random.Random(f"{kind}{seed}"), kind == "attention"
        heads = rng.choice([1, 2]) if attends else 1
        return Block(
            kind,
            seed,
            tokens=rng.choice([2, 3] if attends else [2, 3, 4, 5]),
            width=4 if heads == 2 else rng.choice([3, 4]),
            heads=heads,
            pre_norm=seed % 2 == 1,
            activation=list(ACTIVATIONS)[seed % len(ACTIVATIONS)],
            mask=(None, "causal", "padding")[seed % 3] if attends else None,
            memory=3 if attends and seed % 4 == 2 else 0,
            eps=rng.choice([0.01, 0.03, 0.1, 0.2]),
        )

    @property
    def shapes(self):
        return [(count, self.width) for count in (self.tokens, self.memory) if count]

    def graph(self):
        ops = InGraph()
        inputs = [ops.builder.input(f"x{i}", s, (1, *s)) for i, s in enumerate(self.shapes)]
        output = self.run(ops, *inputs)
        return ops.builder.finish(output, {}.get, lambda *x: self.run(InTorch(), *x))

    def regions(self):
        generator = torch.Generator().manual_seed(self.seed + 1)
        centres = (torch.randn(1, *shape, generator=generator).double() for shape in self.shapes)
        return tuple(fastdual.Ball(x, self.eps) for x in centres)

    def run(self, ops, x, memory=None):
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*shape):
            return torch.randn(*shape, generator=generator).double()

        def linear(name, z, outputs):
            ops.begin(name)
            weight = normal(outputs, z.shape[-1]) / math.sqrt(z.shape[-1])
            return ops.linear(z, weight, 0.3 * normal(outputs))

        def norm(name, z):
            ops.begin(f"{name}.norm")
            return ops.norm(z, 1 + 0.2 * normal(self.width), 0.2 * normal(self.width))

        def split(name, z, order):
            shape = z.shape[1], self.heads, self.width // self.heads
            return ops.permute(ops.reshape(linear(name, z, self.width), shape), order)

        def attend(z):
            keys = z if memory is None else memory
            q, k = split("q", z, (0, 2, 1, 3)), split("k", keys, (0, 2, 3, 1))
            v = split("v", keys, (0, 2, 1, 3))
            keep = torch.ones(self.tokens, keys.shape[1], dtype=torch.bool)
            keep[:, -1] = self.mask != "padding"
            ops.begin("scores")
            scores = ops.matmul(q, k)
            ops.begin("softmax")
            p = ops.softmax(scores, keep.tril() if self.mask == "causal" else keep)
            ops.begin("mixed")
            mixed = ops.permute(ops.matmul(p, v), (0, 2, 1, 3))
            return linear("out", ops.reshape(mixed, self.shapes[0]), self.width)

        def transform(z):
            ops.begin("fourier")
            return ops.fourier(z)

        def feed(z):
            hidden = linear("up", z, self.width + 1)
            ops.begin("activation")
            return linear("down", ops.activate(hidden, self.activation), self.width)

        for name, step in ("mix", attend if self.kind == "attention" else transform), ("ff", feed):
            branch = step(norm(name, x) if self.pre_norm else x)
            ops.begin(f"{name}.residual")
            x = ops.add(x, branch) if self.pre_norm else norm(name, ops.add(x, branch))
        return linear("head", ops.reshape(x, (self.tokens * self.width,)), CLASSES)
