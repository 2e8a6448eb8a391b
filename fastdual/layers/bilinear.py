"""Products of two activations, between the four planes of McCormick 1976.

With x = x₀ + δx and y = y₀ + δy in boxes of radii r and s, and any t in [−1, 1],

    t(s·δx + r·δy) − rs  ≤  δx·δy  ≤  t(r·δy − s·δx) + rs

The planes are those at t = −1 and t = 1. α holds their weights, the lower side's first.
"wong-kolter" takes t = 0, the parallel planes. Every t encloses the same volume, so "crown" does
too, unless a factor is never negative. Such a factor (a probability, a 1/σ) mostly lies near the
lower end of its box, and "crown" then takes the planes that are exact there. In attention, Σp = 1
also cancels most of what their skew costs. Shi et al. 2020 first bounded attention by such planes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import Shape
from fastdual.layers.nonlinear import Errors, Family, Nonlinear, PerGroup, Planes
from fastdual.layers.planar import simplex_weights, weights_at


class Product(Nonlinear):
    """x∘y, between McCormick's four planes.

    The inputs have the node's rank, and their axes of length 1 broadcast.
    """

    planes_per_side = 2

    @property
    def term_shape(self) -> Shape:
        """One entry for each product of two numbers."""
        return self.node.shape

    @property
    def fan(self) -> tuple[int, int]:
        terms = math.prod(self.term_shape)
        return terms // self.node.size, terms // min(map(math.prod, self.node.input_shapes))

    @property
    def planes_type(self) -> type[ProductPlanes]:
        return ProductPlanes

    def as_terms(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The two inputs, laid out to broadcast to the terms."""
        return x, y

    def total(self, a: Tensor, b: Tensor) -> Tensor:
        """For each output the sum of its terms a∘b, of two tensors that broadcast to the terms."""
        return a * b

    def pull(self, v: Tensor, slope: Tensor, position: int) -> Tensor:
        """The dual of one input, from the slopes of the terms in it."""
        return (v * slope).sum_to_size(*v.shape[:2], *self.node.input_shapes[position])

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def image(self, *boxes: Interval) -> Interval:
        corners = torch.stack([x * y for x in boxes[0] for y in boxes[1]])
        return Interval(corners.amin(0), corners.amax(0))

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        return (boxes[0].lower >= 0) & (boxes[1].lower >= 0)

    def over(self, *boxes: Interval) -> Family:
        x, y = boxes
        return McCormick(
            self, *self.as_terms(x.centre, y.centre), *self.as_terms(x.radius, y.radius)
        )

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        return self.planes_per_side, self.planes_per_side

    def alpha_shape(self, like: Tensor) -> Shape:
        return (2 * self.planes_per_side, *self.term_shape)


class Normalise(Product):
    """The last step of a normalisation, x∘(1/σ): McCormick's planes, and a level one on each side.

    The level ones stand at the option `limit`, which the result never exceeds in size.
    """

    planes_per_side = 3
    needs_output_box = True

    def image(self, *boxes: Interval) -> Interval:
        limit = self.node.options["limit"]
        return Interval(*(end.clamp(-limit, limit) for end in super().image(*boxes)))


class Side(NamedTuple):
    """The terms' slopes in x and in y."""

    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class McCormick(Family):
    layer: Product
    x: Tensor
    y: Tensor
    r: Tensor
    s: Tensor

    @property
    def axis(self) -> int:
        return -1 - len(self.layer.term_shape)

    def choose(self, policy: str | float) -> Tensor:
        count = self.layer.planes_per_side
        like = self.x.new_zeros(*self.x.shape[: self.axis + 1], *[1] * -self.axis)
        positions: list[Tensor | float]
        if not isinstance(policy, str):
            positions = [policy * (count - 1)] * 2
        elif policy == "wong-kolter":
            positions = [self._or_level(like + 0.5, 0)] * 2
        else:
            low_x, low_y = (
                (centre >= radius).flatten(self.axis + 1).all(-1).reshape(like.shape).to(like.dtype)
                for centre, radius in ((self.x, self.r), (self.y, self.s))
            )
            below, above = (1 - low_x.maximum(low_y)) / 2, (1 - low_x) * (1 + low_y) / 2
            positions = [self._or_level(below, -1), self._or_level(above, 1)]
        return torch.cat([weights_at(p, count, like, self.axis) for p in positions], self.axis)

    def _or_level(self, position: Tensor, sign: int) -> Tensor:
        """`position`, or the level plane's where that is tighter at the middle of the box."""
        if not isinstance(self.layer, Normalise):
            return position
        height = (self.r * self.s + sign * self.x * self.y).unsqueeze(self.axis)
        return torch.where(height > self.layer.node.options["limit"], 2.0, position)

    def relax(self, alpha: Tensor) -> Planes:
        x, y, r, s, total = self.x, self.y, self.r, self.s, self.layer.total
        sides, offsets = [], []
        weights = simplex_weights(alpha, self.layer.plane_counts(alpha), self.axis)
        for sign, (first, second, *level) in zip((-1, 1), weights, strict=True):
            t, share = second - first, first + second
            side = Side(share * y - sign * t * s, share * x + t * r)
            offset = total(sign * share * r, s) - total(t * r, y) - total(x, side.x)
            if level:
                offset = offset + sign * level[0] * self.layer.node.options["limit"]
            sides.append(side)
            offsets.append(offset)
        return self.layer.planes_type(self.layer, sides[0], offsets[0], sides[1], offsets[1])

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Planes, Tensor]:
        """Whatever α is, a term's slope in one factor is at most the size of the other."""
        planes = self.relax(alpha)
        assert isinstance(planes, ProductPlanes)
        with torch.no_grad():
            of_x, of_y = self.layer.as_terms(*errors.inputs)
            total = self.layer.total
            slopes = total(of_x, self.y.abs() + self.s) + total(self.x.abs() + self.r, of_y)
            offset = planes.lower_offset.abs().maximum(planes.upper_offset.abs())
            return planes, slopes + errors.share * offset + errors.output


@dataclass(frozen=True)
class ProductPlanes(Planes):
    layer: Product
    lower: Side
    lower_offset: Tensor
    upper: Side
    upper_offset: Tensor

    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self.layer.as_terms(*inputs)
        total = self.layer.total
        below, above = (total(x, a.x) + total(a.y, y) for a in (self.lower, self.upper))
        return below + self.lower_offset, above + self.upper_offset

    def are_parallel(self) -> bool:
        return all(map(torch.equal, self.lower, self.upper))

    @cached_property
    def _excess(self) -> Side | None:
        if (
            not self.lower.x.requires_grad
            and not self.lower.y.requires_grad
            and self.are_parallel()
        ):
            return None
        return Side(self.upper.x - self.lower.x, self.upper.y - self.lower.y)

    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        pull = self.layer.pull
        handed = [pull(v, per_group(slope), position) for position, slope in enumerate(self.lower)]
        if self._excess is not None:
            positive = v.relu()
            for position, slope in enumerate(self._excess):
                handed[position] = handed[position] + pull(positive, per_group(slope), position)
        return handed
