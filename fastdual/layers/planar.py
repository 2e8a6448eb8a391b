"""Layers that list their planes. α holds a weight for each: the lower planes', then the upper's.

The weights of a side are divided by their sum, so any α in [0, 1] mixes valid planes.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import Shape
from fastdual.layers.elementwise import Entrywise, Lines, Plane, Sides
from fastdual.layers.nonlinear import Errors, Family, Nonlinear, PerGroup, Planes, by_sign

TIE = 4  # heights that differ by this many roundings count as equal


class Planar(Nonlinear):
    # The positions of a lower and an upper plane of equal slopes, which "wong-kolter" takes.
    # Without such a pair it does as "crown" does.
    parallel: ClassVar[tuple[int, int] | None] = None

    @abstractmethod
    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        """The (slope, offset) of planes below f and of planes above f on the box.

        Every box gets the same number of them. Numbers and tensors broadcast.
        """

    @abstractmethod
    def dot(self, slope: Tensor, z: Tensor) -> Tensor: ...

    @abstractmethod
    def mix(
        self, below: Sequence[tuple[Tensor, Plane]], above: Sequence[tuple[Tensor, Plane]]
    ) -> Planes:
        """The weighted sum of each side's planes."""

    def listed(self, box: Interval) -> Sides:
        """`planes`, with every slope and offset a tensor of its full shape."""
        like = box.lower
        shape = (*like.shape[: -len(self.node.input_shapes[0])], *self.node.shape)

        def full(given: Tensor | float, shape: Sequence[int]) -> Tensor:
            return torch.as_tensor(given, dtype=like.dtype, device=like.device).expand(*[shape])

        below, above = (
            [(full(slope, like.shape), full(offset, shape)) for slope, offset in side]
            for side in self._sides(*box)
        )
        return below, above

    def _sides(self, lower: Tensor, upper: Tensor) -> Sides:
        below, above = ([*side] for side in self.planes(lower, upper))
        # A bare (slope, offset) of two examples would unpack along the batch, as two planes.
        if not (below and above and all(isinstance(p, tuple | list) for p in below + above)):
            raise ValueError(
                f"{type(self).__name__}.planes must give a plane on each side, in two lists: "
                "[(slope, offset), ...], [(slope, offset), ...]"
            )
        return below, above

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """A box around f on [lower, upper]. This one is read off the planes."""
        below, above = self.listed(Interval(lower, upper))
        least = (self.dot(a, torch.where(a > 0, lower, upper)) + b for a, b in below)
        most = (self.dot(a, torch.where(a > 0, upper, lower)) + b for a, b in above)
        return reduce(torch.maximum, least), reduce(torch.minimum, most)

    def image(self, *boxes: Interval) -> Interval:
        return Interval(*self.interval(*boxes[0]))

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        size = super().hidden_size(image, *boxes)
        if type(self).interval is not Planar.interval:
            return size
        # The image is read off the planes, in which slope·z can cancel the offset.
        planes = (plane for side in self.listed(boxes[0]) for plane in side)
        terms = (self.dot(a.abs(), boxes[0].size) + b.abs() for a, b in planes)
        return size + reduce(torch.maximum, terms)

    def over(self, *boxes: Interval) -> Family:
        return _Mixtures(self, boxes[0], self.listed(boxes[0]))

    def crown_position(self, least_area: Tensor, box: Interval) -> Tensor:
        """Which plane of a side "crown" takes, given the position of that with the least area."""
        return least_area

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        point = like.new_ones(1, *self.node.input_shapes[0])
        below, above = self._sides(point, point)
        return len(below), len(above)

    def alpha_shape(self, like: Tensor) -> Shape:
        return (sum(self.plane_counts(like)), *self.node.shape)


class Curve(Entrywise, Planar):
    """y = f(z) entry by entry. An author writes `forward` and `planes`, which here are lines."""

    listed = Planar.listed

    def alpha_near(self, slopes: Tensor, box: Interval) -> Tensor:
        weights = []
        for wanted, side in zip(slopes.split(1, 2), self.listed(box), strict=True):
            distances = (torch.stack([a for a, _ in side], 2) - wanted).abs()
            nearest = distances.min(2, keepdim=True).indices
            weights.append(torch.zeros_like(distances).scatter_(2, nearest, 1.0))
        return torch.cat(weights, 2)

    def dot(self, slope: Tensor, z: Tensor) -> Tensor:
        return slope * z

    def mix(
        self, below: Sequence[tuple[Tensor, Plane]], above: Sequence[tuple[Tensor, Plane]]
    ) -> Planes:
        return Lines(
            *(
                weighted_sum([(weight, plane[part]) for weight, plane in side])
                for side in (below, above)
                for part in (0, 1)
            )
        )


class Vector(Planar):
    """y = f(z) for each vector z along the last axis, which the output does not have.

    A slope has the input's shape, and an offset the output's.
    """

    @property
    def fan(self) -> tuple[int, int]:
        return self.node.input_shapes[0][-1], self.node.input_shapes[0][-1]

    def dot(self, slope: Tensor, z: Tensor) -> Tensor:
        return (slope * z).sum(-1)

    def mix(
        self, below: Sequence[tuple[Tensor, Plane]], above: Sequence[tuple[Tensor, Plane]]
    ) -> Planes:
        slopes = [
            weighted_sum([(w[..., None], a) for w, (a, _) in side]) for side in (below, above)
        ]
        offsets = [weighted_sum([(w, b) for w, (_, b) in side]) for side in (below, above)]
        return VectorPlanes(slopes[0], offsets[0], slopes[1], offsets[1])

    def parallel_pair(self, below: Plane, above: Plane, box: Interval) -> tuple[Plane, Plane]:
        """Two planes of the mean slope, each moved outwards as far as the box requires."""
        skew = (above[0] - below[0]) / 2
        slope = below[0] + skew
        shift = self.dot(skew, torch.where(skew > 0, box.upper, box.lower))
        return (slope, below[1] - shift), (slope, above[1] + shift)


@dataclass(frozen=True)
class VectorPlanes(Planes):
    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor

    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return (
            (self.lower_slope * inputs[0]).sum(-1) + self.lower_offset,
            (self.upper_slope * inputs[0]).sum(-1) + self.upper_offset,
        )

    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        return (by_sign(v.unsqueeze(-1), per_group(self.lower_slope), per_group(self.upper_slope)),)

    def are_parallel(self) -> bool:
        return torch.equal(self.lower_slope, self.upper_slope)


@dataclass(frozen=True)
class _Mixtures(Family):
    layer: Planar
    box: Interval
    sides: Sides

    @property
    def axis(self) -> int:
        return -1 - len(self.layer.node.shape)

    def choose(self, policy: str | float) -> Tensor:
        like, parallel = self.sides[0][0][1].unsqueeze(self.axis), self.layer.parallel
        weights = []
        for index, side in enumerate(self.sides):
            position: Tensor | float
            if not isinstance(policy, str):
                position = policy * (len(side) - 1)
            elif policy == "wong-kolter" and parallel is not None:
                position = parallel[index] % len(side)
            else:
                nearest = self._least_area(side, 1 - 2 * index)
                position = self.layer.crown_position(nearest, self.box)
            weights.append(weights_at(position, len(side), like, self.axis))
        return torch.cat(weights, self.axis)

    @torch.no_grad()
    def _least_area(self, side: Sequence[Plane], sign: int) -> Tensor:
        """The plane nearest to f at the middle of the box, as in CROWN (Zhang et al. 2018)."""
        centre = self.box.centre
        heights = torch.stack([self.layer.dot(a, centre) + b for a, b in side], self.axis)
        # Rounding must not decide a tie, such as that at a kink: the flattest of the best wins.
        room = TIE * torch.finfo(centre.dtype).eps * heights.abs().amax(self.axis, keepdim=True)
        heights = sign * heights
        best = heights >= heights.amax(self.axis, keepdim=True) - room
        steepness = torch.stack([self.layer.dot(a, a) for a, _ in side], self.axis)
        return steepness.masked_fill(~best, torch.inf).min(self.axis, keepdim=True).indices

    def relax(self, alpha: Tensor) -> Planes:
        return self.layer.mix(*self._weighted(alpha))

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Planes, Tensor]:
        """Each plane brings its own error into the mixture, even where their slopes cancel."""

        def error(plane: Plane) -> Tensor:
            return self.layer.dot(plane[0].abs(), errors.inputs[0]) + errors.share * plane[1].abs()

        sides = self._weighted(alpha)
        with torch.no_grad():
            below, above = (weighted_sum([(w, error(p)) for w, p in side]) for side in sides)
        # Mixing is a sum too, and an author may list any number of planes.
        mixing = 1 + max(map(len, sides)) / self.layer.roundings
        return self.layer.mix(*sides), mixing * below.maximum(above) + errors.output

    def _weighted(self, alpha: Tensor) -> list[list[tuple[Tensor, Plane]]]:
        weights = simplex_weights(alpha, [len(side) for side in self.sides], self.axis)
        pairs = zip(weights, self.sides, strict=True)
        return [list(zip(own, side, strict=True)) for own, side in pairs]


def weights_at(position: Tensor | float, count: int, like: Tensor, axis: int) -> Tensor:
    """All the weight on one plane, or on the two around a fractional position."""
    planes = torch.arange(count, dtype=like.dtype, device=like.device)
    planes = planes.reshape(-1, *[1] * (-1 - axis))
    return (1 - (planes - position).abs()).relu() + torch.zeros_like(like)


def simplex_weights(alpha: Tensor, counts: Sequence[int], axis: int) -> list[Sequence[Tensor]]:
    """For each side, the weights of its planes. All zeros stand for equal weights."""
    sides = (side + (side.sum(axis, keepdim=True) == 0) for side in alpha.split(list(counts), axis))
    return [side.div_(side.sum(axis, keepdim=True)).unbind(axis) for side in sides]


def weighted_sum(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    total = terms[0][0] * terms[0][1]
    for weight, tensor in terms[1:]:
        total = torch.addcmul(total, weight, tensor)
    return total
