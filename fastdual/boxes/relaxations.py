"""A relaxation in centred coordinates: y − m_y lies within a gap of a linear map of z − m_z."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.graph.tensors import laid_like, row_dot
from fastdual.layers.nonlinear import FusedStep, HandedBack, PerGroup, Planes


@dataclass(frozen=True)
class _Skewed:
    """Two planes as (slope·δ) ± (skew·δ + gap) in δ = z − m. Parallel ones have no skew."""

    slope: Tensor
    skew: Tensor | None
    gap: Tensor

    @property
    def symmetric(self) -> bool:
        return self.skew is None


class CentredLines(_Skewed):
    """Of an entrywise function."""

    def backward(self, v: Tensor, per_group: PerGroup, overwrite: bool) -> HandedBack:
        size, slope = v.abs(), laid_like(v, per_group(self.slope))
        handed = v.mul_(slope) if overwrite else v * slope
        if self.skew is not None:
            handed = handed.addcmul_(size, laid_like(v, per_group(self.skew)))
        return (handed,), row_dot(size, per_group(self.gap))

    def greatest_gap(self, box: Interval, middle: Tensor) -> Tensor:
        """Half the greatest distance between the lines, over the box of z."""
        if self.skew is None:
            return self.gap
        return self.gap + torch.maximum(*(self.skew * (end - middle) for end in box))

    @cached_property
    def live(self) -> tuple[Tensor, Tensor]:
        """For each example, its neurons sorted with the nonzero slopes first, and their count."""
        live = self.slope != 0 if self.skew is None else (self.slope != 0) | (self.skew != 0)
        return live.argsort(dim=1, descending=True, stable=True), live.sum(1)


class CentredVectors(_Skewed):
    """Of a function of vectors, whose entries are a last axis of `slope` and `skew`."""

    def backward(self, v: Tensor, per_group: PerGroup) -> HandedBack:
        size, handed = v.abs(), v.unsqueeze(-1) * per_group(self.slope)
        if self.skew is not None:
            handed = handed.addcmul_(size.unsqueeze(-1), per_group(self.skew))
        return (handed,), row_dot(size, per_group(self.gap))


@dataclass(frozen=True)
class CentredPlanes:
    """Planes with a row axis, ± `gap`. For outputs that sum to 1, γ is `shares`·v̂."""

    planes: Planes
    gap: Tensor
    symmetric: bool
    shares: Tensor | None

    def backward(self, v: Tensor, per_group: PerGroup) -> HandedBack:
        if self.shares is not None:
            v = v - (v * per_group(self.shares)).sum(-1, keepdim=True)
        handed = self.planes.hand_back(v, lambda tensor: per_group(tensor.squeeze(1)))
        return handed, row_dot(v.abs(), per_group(self.gap))


@dataclass(frozen=True)
class CentredStep:
    """A fused layer's own step, moved to the middle points of its inputs and its output."""

    step: FusedStep  # over boxes with a row axis
    inputs: Sequence[Tensor]
    output: Tensor

    symmetric = False

    def backward(self, v: Tensor, per_group: PerGroup) -> HandedBack:
        step = self.step.for_groups(lambda tensor: per_group(tensor.squeeze(1)))
        handed, h = step.backward(v)
        moved = [row_dot(w, per_group(m)) for w, m in zip(handed, self.inputs, strict=True)]
        h = h + torch.stack(moved).sum(0) - row_dot(v, per_group(self.output))
        return handed, h if step.errors is None else h + row_dot(v.abs(), step.errors.output)
