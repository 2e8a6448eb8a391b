"""Softmax as p = exp(s − log Σ exp s), which takes n numbers for n scores where `softmax` takes n².

It is three nodes, each of which may have the weight `keep`: booleans that broadcast to s, false if
masked. The planes follow the log-sum-exp bounds of Wei et al. 2023.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.node import Layer, Node
from fastdual.layers.convex import exp_chord_share
from fastdual.layers.nonlinear import PerGroup, Planes
from fastdual.layers.planar import Plane, Sides, Vector, VectorPlanes
from fastdual.layers.softmax import EXPONENT_ROUNDINGS, BetweenScores, require_a_key


class LogSumExp(Vector):
    """log Σ exp: tangent planes below, and above a tangent to log at a sum of the chords of exp.

    Below it lists: level, one of a parallel pair, and those that touch at l, between, and at u.
    Above: level, the other of the pair, and those that are lowest in the middle and at u.
    """

    parallel = (1, 1)
    roundings = EXPONENT_ROUNDINGS

    def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
        super().__init__(node, weights)
        require_a_key(self)

    @property
    def fan(self) -> tuple[int, int]:
        return self.node.input_shapes[0][-1], 1

    @property
    def reads_screen(self) -> bool:
        return self.node.options.get("reads_screen", False)

    def _masked(self, s: Tensor) -> Tensor:
        return s.where(self.weights["keep"], -math.inf) if "keep" in self.weights else s

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._masked(inputs[0]).logsumexp(-1)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(lower), self.forward(upper)

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """The greatest score can cancel the logarithm, which lies between 0 and log n."""
        own = 1 + math.log(self.node.input_shapes[0][-1]) + image.size
        return own + super().hidden_size(image, *boxes)

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        return 5, 4

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        box = Interval(lower, upper)
        points = (lower, box.centre, upper)
        values = [self.forward(point) for point in points]
        gradients = [self._masked(point).softmax(-1) for point in points]
        tangents = [
            (gradient, value - self.dot(gradient, point))
            for point, value, gradient in zip(points, values, gradients, strict=True)
        ]
        least, _, most = values

        # The sum of the chords, over the greatest sum, is 1 + chords·(s − u).
        chords = gradients[2] * exp_chord_share(upper - lower)
        at_zero = 1 - self.dot(chords, upper)

        def above(touch: Tensor) -> Plane:
            """`touch` is the tangent's sum, over the greatest."""
            return chords / touch.unsqueeze(-1), most + touch.log() + at_zero / touch - 1

        ratio = (least - most).clamp(max=0).exp()
        chorded = [above((1 + ratio) / 2), above(torch.ones_like(ratio))]
        pair, level = self.parallel_pair(tangents[1], chorded[0], box), lower.new_zeros(())
        return [(level, least), pair[0], *tangents], [(level, most), pair[1], *chorded]


class LogShares(BetweenScores):
    """t_i = s_i − L, from s (..., n) and its log-sum-exp L to (..., n, 1). It is 0 if masked.

    With the option `lone`, s is (1, n) and t is (n, 1).
    """

    @property
    def fan(self) -> tuple[int, int]:
        return 2, self.node.shape[-2]

    @property
    def may_have_bias(self) -> bool:
        return not self.is_built_in

    @property
    def too_many_for_rows(self) -> bool:
        return True

    def _masked(self, t: Tensor) -> Tensor:
        return t * self.weights["keep"] if "keep" in self.weights else t

    def forward(self, *inputs: Tensor) -> Tensor:
        t = self._masked(inputs[0] - inputs[1].unsqueeze(-1))
        return (t.squeeze(1) if self.node.options.get("lone") else t).unsqueeze(-1)

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        v = self._masked(v.reshape(len(v), *self.node.input_shapes[0]))
        return v, -v.sum(-1)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self.forward(radii[0], -radii[1])


class Shares(Vector):
    """A long softmax's last step, min(exp t, 1): tangents below, the chord above, and Σp = 1.

    No true t is above 0, but its box can be, and the limit then keeps p in [0, 1].
    Below it lists: level, one of a parallel pair, and those that touch near l, between, and near u.
    Above: level, the other of the pair, and the chord.
    """

    parallel = (1, 1)
    sums_to_one = never_negative = True
    roundings = EXPONENT_ROUNDINGS

    def _exp(self, t: Tensor) -> Tensor:
        return t.exp() * self.weights["keep"] if "keep" in self.weights else t.exp()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._exp(inputs[0].squeeze(-1).clamp(max=0))

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(lower), self.forward(upper)

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        return 5, 3

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        box, (least, most) = Interval(lower, upper), self.interval(lower, upper)
        last, rises = _last_tangent(upper.squeeze(-1)), lower.squeeze(-1) < 0

        def tangent(point: Tensor) -> Plane:
            touch = point.squeeze(-1).minimum(last)
            slope = self._exp(touch) * rises
            return slope.unsqueeze(-1), (slope * (1 - touch)).where(rises, least)

        left, right = (end.squeeze(-1).clamp(max=0) for end in box)
        steep = most * exp_chord_share(right - left) * rises
        chord = steep.unsqueeze(-1), most - steep * right
        tangents = [tangent(point) for point in (lower, box.centre, upper)]
        pair, level = self.parallel_pair(tangents[1], chord, box), lower.new_zeros(())
        return [(level, least), pair[0], *tangents], [(level, most), pair[1], chord]

    def planes_past(self, source: Layer) -> Callable[[Any], Planes] | None:
        is_plain = type(source) is LogShares and not source.node.options.get("lone")
        return PlanesInScoresAndTotal if is_plain and self.is_built_in else None


@dataclass(frozen=True)
class PlanesInScoresAndTotal(Planes):
    """The planes of `Shares`, read in s and L. A masked key has no slope, so it needs no mask."""

    planes: VectorPlanes

    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.planes.at((inputs[0] - inputs[1].unsqueeze(-1)).unsqueeze(-1))

    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        handed = self.planes.hand_back(v, per_group)[0].squeeze(-1)
        return handed, -handed.sum(-1)

    def are_parallel(self) -> bool:
        return self.planes.are_parallel()


def _last_tangent(upper: Tensor) -> Tensor:
    """A point −y ≤ 0 up to which the tangents of exp are at most 1 at u: eʸ ≥ 1 + u + y.

    y = √(2u) is one, and each step y ← log(1 + u + y) gives a smaller one.
    """
    excess = upper.relu()
    # Guard the root's argument, since its gradient at 0 is infinite.
    y = (2 * excess.where(excess > 0, 1.0)).sqrt() * (excess > 0)
    for _ in range(2):
        y = (excess + y).log1p()
    return -y
