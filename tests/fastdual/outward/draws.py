"""Seeded numbers and regions that are hard to round."""

import math
import random

import numpy as np
import torch

from fastdual import Ball, Box, Constrained
from fastdual.regions import Substitutions

DECADES = 20
HEADROOM = 100  # keeps the ends of a region finite
SCALES = ("ordinary",) * 3 + ("mixed",) * 3 + ("extreme",) * 2 + ("underflowing", "boundless")


class Draws(random.Random):
    """One network's source of chance. `dtype` is its region's, and `stored` its weights'."""

    def __init__(self, seed):
        super().__init__(seed)
        self.arrays = np.random.default_rng(seed)
        self.dtype = self.choice([torch.float32, torch.float64])
        self.stored = self.choice([self.dtype, self.dtype, torch.float64])
        self.scales = self.choice(SCALES)
        self.has_plain_regions, self.wants_planes = seed % 5 != 3, seed % 3 == 0

    def chance(self, probability):
        return self.random() < probability

    def uniforms(self, shape, low=0.0, high=1.0):
        return torch.tensor(self.arrays.uniform(low, high, tuple(shape)))

    def normals(self, shape):
        return torch.tensor(self.arrays.normal(size=tuple(shape)))

    def scale(self):
        if self.scales == "ordinary" or self.chance(0.1 if self.scales == "extreme" else 0.6):
            return 1.0
        number = torch.finfo(self.dtype)
        if self.scales == "underflowing" and self.chance(0.7):
            # Such a number is subnormal or lost, or its square is. A later one may magnify that.
            return number.tiny ** self.choice([0.5, 1]) * number.eps ** self.uniform(-0.3, 1.3)
        if self.scales == "boundless":
            return (number.max / HEADROOM) ** self.choice([1, 0.5, self.uniform(-1, 1)])
        return 10 ** self.uniform(-DECADES, DECADES)

    def numbers(self, shape, scale=None):
        """float64 numbers, among them ties, zeros, and neighbours that cancel."""
        values = self.normals(shape)
        if self.chance(0.15):
            values = (2 * values).round() / 2
        if self.chance(0.2):
            values = values.abs()  # A monotone network attains its bounds.
        if self.chance(0.15):
            values = values * (self.uniforms(shape) < 0.6)
        if self.chance(0.25):
            scales = [self.scale() for _ in range(values.numel())]
            values = values * torch.tensor(scales, dtype=torch.float64).reshape(shape)
        else:
            values = values * (self.scale() if scale is None else scale)
        if self.chance(0.15) and shape and shape[-1] > 1:
            values[..., 1] = -values[..., 0] * self.nearly_one()
        return values

    def nearly_one(self):
        return 1 + self.choice([0, 0, 1, -1, 100]) * torch.finfo(self.dtype).eps

    def thinness(self):
        """A width as a share of its centre, down to a rounding."""
        return torch.finfo(self.dtype).eps ** self.uniform(0.1, 1.05)

    def region(self, shape):
        """`shape` has the batch axis."""
        if self.has_plain_regions:
            return self._box_or_ball(shape)
        if len(shape) == 3 and self.chance(0.7):
            return self._substitutions(shape)
        if self.chance(0.3):
            return self._few_changes(shape)
        return self._constrained(self._box_or_ball(shape))

    def _substitutions(self, shape):
        x = self.numbers(shape)
        options = self.numbers((*shape[:2], self.randint(1, 3), shape[2]))
        options = x[:, :, None] + options * self.choice([1, 0.1, self.thinness()])
        budget = self.uniforms(shape[:1], 0, 4).long()
        return Substitutions(x.to(self.dtype), options.to(self.dtype), budget)

    def _few_changes(self, shape):
        first, second = self._ends(shape)
        lower, upper = first.minimum(second), first.maximum(second)
        x = lower.lerp(upper, self.uniforms(shape, -0.3, 1.3).clamp(0, 1)).to(self.dtype)
        clip = lower.minimum(x).to(self.stored), upper.maximum(x).to(self.stored)
        return Ball(x, self.uniforms(shape[:1], 0, 4), 0, clip)

    def _constrained(self, region):
        """Conditions that the centre keeps to, some of them only just."""
        centre, (lower, upper) = region.centre.double(), region.hull()
        A = self.normals((len(centre), self.randint(1, 4), centre[0].numel()))
        if self.chance(0.5):
            scaled = self.numbers(A.shape).to(self.stored).double()
            # Numbers near the ends of the range would make b infinite.
            A = scaled.where((scaled.abs() * centre.abs().max().clamp(min=1) < 1e300), A)
        terms = A * centre.flatten(1)[:, None]
        reach = (A.abs() * (upper - lower).flatten(1)[:, None]).sum(2).clamp(max=1e300)
        slack = self.choice([0.0, 0.01, 0.1]) * reach + 1e-14 * terms.abs().sum(2)
        slack = slack + A.abs().sum(2) * 1e-322 + 1e-320
        rounding = torch.finfo(self.dtype)
        if isinstance(region, Box):  # whose real centre is no float
            size = upper.double().maximum(-lower.double()) + rounding.tiny
            slack = slack + (A.abs() * (2 * rounding.eps * size).flatten(1)[:, None]).sum(2)
        return Constrained(region, A, terms.sum(2) + slack)

    def _box_or_ball(self, shape):
        if self.chance(0.35):
            return self._ball(shape)
        first, second = self._ends(shape)
        if self.chance(0.25):
            others, chosen = self._ends(shape), self.uniforms(shape) < 0.5
            first, second = first.where(chosen, others[0]), second.where(chosen, others[1])
        return Box(first.minimum(second).to(self.dtype), first.maximum(second).to(self.dtype))

    def _ends(self, shape):
        end = self.numbers(shape)
        match self.choice(["point", "thin", "thin", "wide", "wide", "lopsided", "at a kink"]):
            case "point":
                return end, end
            case "thin":
                return end, end * (1 + self.thinness() * self.uniforms(shape))
            case "wide":
                return end, end + self.numbers(shape) / 2
            case "lopsided":
                return end, end * self.thinness() * self.normals(shape)
            case _:
                return end, torch.full_like(end, self.choice([0.0, 0.0, 0.5, -0.5]))

    def _ball(self, shape):
        x, p = self.numbers(shape).to(self.dtype), self.choice([math.inf, math.inf, 1, 2, 2])
        size = x.abs().max().item()
        reach = self.choice([0.0, 0.1, 0.3 * self.scale(), size * self.thinness(), size, size / 3])
        eps = reach
        if self.chance(0.3):
            each = shape if p == math.inf and self.chance(0.5) else shape[:1]
            eps = (reach * self.uniforms(each)).to(self.stored)
        if self.chance(0.5):
            return Ball(x, eps, p)
        if self.chance(0.5):
            room = [reach * self.choice([0.0, self.random(), self.random()]) for _ in range(2)]
            high = self.choice([x.max().item() + room[1]] * 3 + [math.inf])
            return Ball(x, eps, p, (x.min().item() - room[0], high))
        below, above = (reach * self.uniforms(shape, -0.2, 1.2).relu() for _ in range(2))
        return Ball(x, eps, p, ((x - below).to(self.stored), (x + above).to(self.stored)))
