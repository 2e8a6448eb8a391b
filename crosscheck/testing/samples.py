"""The numbers that a check reads, and the kinds of box that they are drawn from."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from crosscheck.testing.subject import EVERYWHERE, Subject
from fastdual.graph import Shape, one_hot
from fastdual.layers import Nonlinear

MODERATE = ("ordinary", "narrow", "tiny", "zero-width", "kink-touching", "whole", "mixed")
EVERY_BOX = (*MODERATE, "wide")
WIDE = 30.0
SCALES = 20  # "scaled" boxes go from 10⁻²⁰ to 10²⁰
# Powers of ten, around those at which exp, a square and a product leave each dtype's range.
HUGE = {
    torch.float32: (2, 2.5, 4, 8, 19, 20, 30, 36),
    torch.float64: (2.8, 3, 9, 20, 154, 160, 250),
}
FARTHEST = 32.0
# "scattered" boxes lie within one of these distances of a kink, so the usual sizes get the most.
SPREADS = (0.25, 1.0, 2.0, 4.0, 4.0, 4.0, 6.0, 8.0, 12.0, 16.0, FARTHEST)
SINGLE_OUTPUTS, DENSE_ROWS = 4, 3


@dataclass(frozen=True)
class Sample:
    """All in float64; a trial rounds them to `dtype`. The tuples have an entry for each input.

    lower, upper: (batch, *input shape)
    point: (batch, rows, *input shape), inside the box
    v: (batch, rows, *output shape), the dual arriving
    alpha: a policy, a number, or (batch, *alpha shape); or free slopes, as (batch, 2, *shape)
    expected: the reference's values at `point`, so that a replay needs no reference
    """

    lower: tuple[Tensor, ...]
    upper: tuple[Tensor, ...]
    point: tuple[Tensor, ...]
    v: Tensor
    alpha: Tensor | str | float = "crown"
    dtype: torch.dtype = torch.float64
    expected: Tensor | None = None

    def examples(self, kept: list[int]) -> Sample:
        alpha = self.alpha[kept] if isinstance(self.alpha, Tensor) else self.alpha
        return replace(self.with_inputs(lambda z: z[kept]), v=self.v[kept], alpha=alpha)

    def rows(self, kept: list[int]) -> Sample:
        return replace(self, point=tuple(z[:, kept] for z in self.point), v=self.v[:, kept])

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> Sample:
        lower, upper, point = (tuple(map(change, p)) for p in (self.lower, self.upper, self.point))
        return replace(self, lower=lower, upper=upper, point=point)


class Sampler:
    """Draws from a generator of its own, so the caller's random state is left alone."""

    def __init__(self, subject: Subject, seed: int) -> None:
        self.subject = subject
        self.generator = torch.Generator().manual_seed(seed)
        self.searched = Counter[str]()  # how many boxes were searched for each check

    def beyond_the_domain(self) -> Sampler:
        """One whose boxes go anywhere. It shares this one's generator and its count."""
        wider = copy.copy(self)
        wider.subject = replace(self.subject, case=replace(self.subject.case, domain=EVERYWHERE))
        return wider

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def below(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.generator)

    def sample(
        self,
        kinds: Sequence[str],
        each: int,
        alpha: str | float,
        dtype: torch.dtype,
        v: Tensor | None = None,
    ) -> Sample:
        """`each` boxes of each kind. α is a policy, "random", "vertex" or "slopes"."""
        batch = len(kinds) * each
        v = self.duals(batch) if v is None else v
        lower, upper, point = [], [], []
        for shape in self.subject.case.shapes:
            pairs = [torch.stack(self._ends(kind, (each, *shape), dtype)) for kind in kinds]
            low, high = self.as_box(torch.cat(pairs, 1))
            share = self.uniform(batch, v.shape[1], *shape)
            lower.append(low)
            upper.append(high)
            point.append(between(low[:, None], high[:, None], share))
        drawn = self._slopes(lower[0], upper[0]) if alpha == "slopes" else self._alpha(alpha, v)
        return Sample(tuple(lower), tuple(upper), tuple(point), v, drawn, dtype)

    def as_box(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        """From two stacked ends in either order, a lower and an upper one inside the domain."""
        first, second = self._into_domain(ends)
        return first.minimum(second), first.maximum(second)

    @cached_property
    def alpha_shape(self) -> Shape:
        layer = self.subject.build(torch.float64)
        like = torch.zeros((), dtype=torch.float64)
        return layer.alpha_shape(like) if isinstance(layer, Nonlinear) else ()

    def _ends(self, kind: str, shape: Shape, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The two ends of boxes of this kind, in either order."""
        if kind == "scattered":
            return self._scattered(shape)
        start = 1.5 * self.normal(*shape)
        if kind == "zero-width":
            point = start.where(self.uniform(*shape) < 0.7, self._kinks(shape))
            return point, point
        if kind in ("narrow", "tiny"):
            least, most = (-3, 0) if kind == "narrow" else (-12, -3)
            width = 10 ** (least + (most - least) * self.uniform(*shape))
            astride = self._kinks(shape) - width * self.uniform(*shape)
            start = start.where(self.uniform(*shape) < 0.7, astride)
            return start, start + width
        if kind == "kink-touching":
            return self._kinks(shape), start.where(self.uniform(*shape) < 0.7, self._kinks(shape))
        if kind == "whole":  # whole numbers tie with each other
            return start.round(), (1.5 * self.normal(*shape)).round()
        if kind == "mixed":
            options = [torch.stack(self._ends(k, shape, dtype)) for k in MODERATE if k != kind]
            chosen = self.below(len(options), *shape).expand(1, 2, *shape)
            first, second = torch.stack(options).gather(0, chosen)[0]
            return first, second
        if kind == "wide":
            first, second = WIDE * (2 * self.uniform(2, *shape) - 1) * self.uniform(*shape).sqrt()
            return first, second
        if kind == "scaled":  # each example at a scale of its own, and often lopsided
            powers = SCALES * (2 * self.uniform(2, shape[0], *[1] * (len(shape) - 1)) - 1)
            powers[1] = powers[1].where(self.uniform(*powers[1].shape) < 0.5, powers[0])
            first, second = self.normal(2, *shape) * 10**powers
            return first, second
        if kind == "huge":
            powers = start.new_tensor(HUGE[dtype])
            scale = 10 ** powers[torch.arange(shape[0]) % len(powers)]
            far = self.normal(2, *shape) * scale.reshape(-1, *[1] * (len(shape) - 1))
            return far[0], far[1].where(self.uniform(*shape) < 0.6, start)
        return start, 1.5 * self.normal(*shape)

    def _scattered(self, shape: Shape) -> tuple[Tensor, Tensor]:
        """Evenly over the plane of (l, u), and more near l = u, at kinks and at whole numbers."""
        each_example = (shape[0], *[1] * (len(shape) - 1))
        spread = torch.tensor(SPREADS, dtype=torch.float64)[self.below(len(SPREADS), *each_example)]
        shares = 2 * self.uniform(2, *shape) - 1
        # A fault in a layer that reads several entries may need all their boxes to be alike.
        alike = (2 * self.uniform(2, *each_example) - 1) + shares / 100
        shares = alike.where(self.uniform(*each_example) < 0.15, shares)
        kink, luck = self._kinks(shape), self.uniform(*shape)
        first, second = kink + spread * shares
        near = first + 10 ** (-3 * self.uniform(*shape))
        second = near.where(luck < 0.1, kink.where(luck > 0.96, second))
        return first.round().where(self.uniform(*shape) < 0.04, first), second  # −0.0 among them

    def _kinks(self, shape: Shape) -> Tensor:
        kinks = self.subject.kinks(shape)
        return kinks.gather(0, self.below(len(kinks), 1, *shape))[0]

    def _into_domain(self, z: Tensor) -> Tensor:
        """Reflect at the domain's ends: clamping alone would pile most boxes up there."""
        low, high = self.subject.case.domain
        z = z.where(z >= low, 2 * low - z)
        if math.isfinite(high - low):
            z = low + (z - low) % (2 * (high - low))
        return z.where(z <= high, 2 * high - z).clamp(low, high)

    def duals(self, batch: int, dense_rows: int = DENSE_ROWS) -> Tensor:
        """Rows for single outputs, whose faults no other's slack can hide, and then dense rows."""
        size = math.prod(self.subject.shape)
        outputs = self.uniform(batch, size).argsort(1)[:, :SINGLE_OUTPUTS]
        dense = self.normal(batch, dense_rows, size)
        single = one_hot(outputs, size, dense) * 2 ** (2 * self.uniform(*outputs.shape, 1) - 1)
        return torch.cat([single, -single, dense], 1).unflatten(2, self.subject.shape)

    def _slopes(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Mostly those of secants within the box, so that their lines can touch f inside it."""
        shape = (len(lower), 2, *lower.shape[1:])
        z = between(lower[:, None], upper[:, None], self.uniform(2, *shape))
        y = self.subject.build(torch.float64).forward(z.flatten(0, 2)).reshape(z.shape)
        secants = ((y[1] - y[0]) / (z[1] - z[0])).nan_to_num(0.0, 0.0, 0.0)
        anything = self.normal(*shape) * 10 ** (3 * self.uniform(*shape) - 2)
        return secants.where(self.uniform(*shape) < 0.7, anything)

    def _alpha(self, alpha: str | float, v: Tensor) -> Tensor | str | float:
        if alpha not in ("random", "vertex"):
            return alpha
        layer = self.subject.build(torch.float64)
        weights = self.uniform(len(v), *self.alpha_shape)
        if alpha == "random":
            return weights
        if not hasattr(layer, "plane_counts"):
            return weights.round()
        sides = weights.split(list(layer.plane_counts(v)), 1)
        return torch.cat([side == side.amax(1, keepdim=True) for side in sides], 1).double()


def between(lower: Tensor, upper: Tensor, share: Tensor) -> Tensor:
    return torch.lerp(lower, upper, share).clamp(lower, upper)
