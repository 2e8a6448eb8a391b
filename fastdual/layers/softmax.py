"""Softmax along the last axis, as p_i = 1/(1 + Σ_{j≠i} exp(d_ij)) with d_ij = s_j − s_i.

The differences are those of Bonaert et al. 2021, and the planes follow the convex bounds of Wei et
al. 2023. Both nodes may have the weight `keep`: booleans that broadcast to s, false if masked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.node import Layer, Node
from fastdual.layers.base import Affine
from fastdual.layers.convex import exp_chord_share
from fastdual.layers.forms import Antisymmetric
from fastdual.layers.nonlinear import PerGroup, Planes
from fastdual.layers.planar import Plane, Sides, Vector, VectorPlanes

# A softmax over n entries has n(n − 1)/2 differences. Past this n they come from the scores' boxes.
LONGEST_SOFTMAX = 32
# A tangent to 1/S touches at S ≥ (the greatest S)/STEEPEST, so that its slope stays in range.
STEEPEST = 16
# An exponent's rounding is relative to the exponent, which is up to 745 before exp underflows.
EXPONENT_ROUNDINGS = 4096
SCORE_ROUNDINGS = 4  # how many a score is taken to have been through
SWAMPED = 0.1  # the rounding error past which a difference is given up
NEGLIGIBLE = 100  # a score this far below another has no weight


def _pairs(keep: Tensor | None, size: int, like: Tensor) -> Tensor:
    """The d_ij that count: j is not i, and neither is masked."""
    others = ~torch.eye(size, dtype=torch.bool, device=like.device)
    return others if keep is None else others & keep.unsqueeze(-1) & keep.unsqueeze(-2)


def require_a_key(layer: Layer) -> None:
    if "keep" in layer.weights and not layer.weights["keep"].any(-1).all():
        raise ValueError(
            f"the mask of {layer.node.source} hides every key from some query, so its softmax is "
            "undefined; leave each query at least one key"
        )


class BetweenScores(Affine):
    """The exponents of a softmax, each a difference of two numbers that may be large."""

    def with_rounding(self, box: Interval, *centres: Tensor) -> Interval:
        """The box, widened by what rounding takes from large scores, such as those near −10⁹.

        Where that swamps a difference which counts, the box grows to the scores' own size. The
        planes are then level, so that no dual is multiplied by those scores and left to cancel.
        """
        if not self.is_built_in:
            return box
        size = self.magnitude(*(centre.detach().abs() for centre in centres))
        room = SCORE_ROUNDINGS * torch.finfo(size.dtype).eps * size
        counts = (box.lower - room < NEGLIGIBLE) & (box.upper + room > -NEGLIGIBLE)
        room = size.where(counts & (room > SWAMPED), room)
        return Interval(box.lower - room, box.upper + room)


class Differences(BetweenScores):
    """d_ij = s_j − s_i, from (..., n) to (..., n, n). It is 0 for a masked i or j."""

    @property
    def fan(self) -> tuple[int, int]:
        return 2, 2 * self.node.shape[-1]

    @property
    def too_many_for_rows(self) -> bool:
        return self.node.shape[-1] > LONGEST_SOFTMAX

    def matrix_form(self) -> Antisymmetric:
        return Antisymmetric()

    def _masked(self, d: Tensor) -> Tensor:
        return d * _pairs(self.weights.get("keep"), self.node.shape[-1], d)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._masked(inputs[0].unsqueeze(-2) - inputs[0].unsqueeze(-1))

    def transpose(self, v: Tensor) -> tuple[Tensor, ...]:
        v = self._masked(v)
        return (v.sum(-2) - v.sum(-1),)

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self._masked(radii[0].unsqueeze(-2) + radii[0].unsqueeze(-1))

    def rows(self, outputs: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        n, shape = self.node.shape[-1], self.node.input_shapes[0]
        own = outputs // n
        other = own // n * n + outputs % n
        counts = self._masked(like.new_ones(self.node.shape)).flatten()[outputs, None]
        rows = like.new_zeros(len(outputs), math.prod(shape))
        rows = rows.scatter_(1, other[:, None], counts).scatter_add_(1, own[:, None], -counts)
        return (rows.unflatten(1, shape),)


class Softmax(Vector):
    """Five planes on each side in the differences of the scores, and the equation Σp = 1.

    With S = Σ_j exp(d_ij), all are computed from logarithms, so none overflows.
    Below: a tangent to 1/S, with each exp(d_ij) replaced by its chord.
    Above: p = exp(−log S), with the chord of exp and a tangent plane of the convex log S.
    Each side lists: level, one of a parallel pair, and those that touch near l, between, and at u.
    """

    PLANES = 5, 5
    parallel = (1, 1)
    sums_to_one = never_negative = True
    roundings = EXPONENT_ROUNDINGS

    def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
        super().__init__(node, weights)
        require_a_key(self)

    def _exponents(self, d: Tensor) -> Tensor:
        pairs = _pairs(self.weights.get("keep"), self.node.shape[-1], d)
        own = torch.eye(self.node.shape[-1], dtype=torch.bool, device=d.device)
        return d.where(pairs, d.new_full((), -math.inf).where(~own, 0.0))

    def _probability(self, log_sum: Tensor) -> Tensor:
        p = (-log_sum).exp()
        return p * self.weights["keep"] if "keep" in self.weights else p

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._probability(self._exponents(inputs[0]).logsumexp(-1))

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward(upper), self.forward(lower)

    @property
    def fan(self) -> tuple[int, int]:
        """The steepest tangent magnifies the rounding of a sum over the keys."""
        return STEEPEST**2 // 4 * self.node.shape[-1], self.node.shape[-1]

    def plane_counts(self, like: Tensor) -> tuple[int, int]:
        return self.PLANES

    def planes(self, lower: Tensor, upper: Tensor) -> Sides:
        box = Interval(lower, upper)
        pairs = _pairs(self.weights.get("keep"), self.node.shape[-1], lower)
        points = (lower, box.centre, upper)
        exponents = [self._exponents(point) for point in points]
        log_sums = [e.logsumexp(-1) for e in exponents]
        gradients = [e.softmax(-1) * pairs for e in exponents]
        least, most = self._probability(log_sums[2]), self._probability(log_sums[0])
        spread = (log_sums[2] - log_sums[0]).relu()

        # The sum of the chords, over the greatest S, is 1 + chords·(d − u).
        chords = gradients[2] * exp_chord_share(upper - lower)
        at_zero = 1 - self.dot(chords, upper)

        def below(touch: Tensor) -> Plane:
            """`touch` is the tangent's S, over the greatest S."""
            steep = least / touch**2
            return -steep.unsqueeze(-1) * chords, 2 * least / touch - steep * at_zero

        def above(index: int) -> Plane:
            steep, gradient = most * exp_chord_share(spread), gradients[index]
            rise = log_sums[0] - log_sums[index] + self.dot(gradient, points[index])
            return -steep.unsqueeze(-1) * gradient, most + steep * rise

        ratio = (-spread).exp()
        touches = (ratio.clamp(min=1 / STEEPEST), (1 + ratio) / 2, torch.ones_like(ratio))
        tangents, chorded = [below(t) for t in touches], [above(i) for i in range(3)]
        pair, level = self.parallel_pair(tangents[1], chorded[1], box), lower.new_zeros(())
        return [(level, least), pair[0], *tangents], [(level, most), pair[1], *chorded]

    def planes_past(self, source: Layer) -> Callable[[Any], Planes] | None:
        return PlanesInScores if type(source) is Differences else None


@dataclass(frozen=True)
class PlanesInScores(Planes):
    """A softmax's planes read as planes in s, so that no dual as large as d is ever made."""

    planes: VectorPlanes

    @cached_property
    def _matrices(self) -> tuple[Tensor, Tensor | None]:
        below, above = (
            slope - torch.diag_embed(slope.sum(-1))
            for slope in (self.planes.lower_slope, self.planes.upper_slope)
        )
        return below, None if self.are_parallel() and not below.requires_grad else above - below

    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.planes.at(inputs[0].unsqueeze(-2) - inputs[0].unsqueeze(-1))

    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        below, excess = self._matrices
        handed = torch.einsum("...i,...ij->...j", v, per_group(below))
        if excess is not None:
            handed = handed + torch.einsum("...i,...ij->...j", v.relu(), per_group(excess))
        return (handed,)

    def are_parallel(self) -> bool:
        return self.planes.are_parallel()
