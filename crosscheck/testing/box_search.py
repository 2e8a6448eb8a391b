"""Looks for the box, and the α, on which a layer's claim has the least slack.

A fault may be confined to a small patch of boxes. Nothing outside leads to a patch with sharp
edges, so `cover` tries boxes all over the plane of (l, u). Where the slack falls off smoothly,
`descend` follows it. Both only propose their worst boxes, and the ordinary checks judge them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from crosscheck.testing.checks_nonlinear import IMAGE
from crosscheck.testing.samples import DENSE_ROWS, FARTHEST, Sample, Sampler
from crosscheck.testing.search import worst_points
from crosscheck.testing.trial import Check, dot, finite_size
from fastdual.graph import one_hot
from fastdual.layers import Fused, Planes

ENTRIES_AT_ONCE = 6144  # in one batch of boxes, which then fits the cache
USUAL_PLANES = 10  # a layer that lists more gets fewer boxes in a batch
PROPOSED = 4
DESCENT_STEPS, DESCENT_SHARE = 32, 8  # a descent moves an eighth of a batch
FIRST_STRIDE, STRIDE_DECAY = 0.3, 0.85  # a step moves each end by about this share of the width


@dataclass(frozen=True)
class Slack:
    """How far a claim is from false at the sample's points, beside the size of its terms.

    Both are (batch, rows). An entrywise layer has the axes of its output too, since each of its
    entries is a box of its own.
    """

    sample: Sample
    amount: Tensor
    size: Tensor


@dataclass(frozen=True)
class BoxSearch:
    """For a check of the image or of the dual inequality, with one kind of α, in one dtype."""

    sampler: Sampler
    check: Check
    alpha: str
    dtype: torch.dtype

    def cover(self, thorough: bool) -> Sample:
        """One batch of scattered boxes. Unless `thorough`, few points are tried in each."""
        sample = self._scattered(batch_size(self.sampler))
        try:
            return self._worst(self._slack(sample, thorough))
        except Exception as error:
            return self._blamed(sample, error)

    def descend(self) -> Sample:
        """Each box takes random steps, and keeps those that leave it less slack."""
        sample = self._scattered(max(1, batch_size(self.sampler) // DESCENT_SHARE))
        # A box follows one claim, so that another that is always tight cannot hide its slope.
        rows = self.sampler.below(sample.v.shape[1], len(sample.v))
        sample = replace(sample.rows([0]), v=sample.v[torch.arange(len(rows)), rows][:, None])
        # Unless the layer is entrywise, a box keeps its best point as it moves, and tries few more.
        thorough = self.sampler.subject.entrywise
        try:
            slack = self._slack(sample, thorough)
            # Most relaxations get tight as a box shrinks, so most boxes divide by their width.
            power = self.sampler.below(3, *slack.amount.shape)
            for step in range(DESCENT_STEPS):
                sample = self._stepped(slack.sample, FIRST_STRIDE * STRIDE_DECAY**step)
                moved = self._slack(sample, thorough)
                better = self._per_width(moved, power) < self._per_width(slack, power)
                slack = _chosen(better[:, 0], moved, slack)
            return self._worst(self._slack(slack.sample, thorough=True))
        except Exception as error:
            return self._blamed(sample, error)

    def _blamed(self, sample: Sample, error: Exception) -> Sample:
        """If the layer raised the error, the check meets it on this sample too, and reports it."""
        if self.check.run(self.sampler.subject, sample) is None:
            raise error
        return sample

    def _scattered(self, batch: int) -> Sample:
        sampler, subject = self.sampler, self.sampler.subject
        if subject.entrywise:
            ones = torch.ones(batch, 1, *subject.shape, dtype=torch.float64)
            v = torch.cat([ones, -ones], 1)
        else:
            # Planes that hold for each output hold for any v̂, but a Fused step may not.
            v = sampler.duals(batch, DENSE_ROWS if issubclass(subject.layer, Fused) else 0)
        return sampler.sample(["scattered"], batch, self.alpha, self.dtype, v)

    @torch.no_grad()
    def _slack(self, sample: Sample, thorough: bool) -> Slack:
        trial = self.check.trial(self.sampler.subject, sample)
        self.sampler.searched[self.check.name] += len(sample.v)
        v, entrywise = trial.v.double(), trial.subject.entrywise
        total = torch.mul if entrywise else dot
        handed: Sequence[Tensor]
        if self.check is IMAGE:
            below, above = trial.layer.image(*trial.boxes).per_row()
            handed = [torch.zeros_like(z) for z in trial.points]
            h = total(v, torch.where(v > 0, above, below))
        else:
            family, alpha = trial.family()
            relaxation = family.relax(alpha)
            handed, h = relaxation.backward(trial.v)
            if entrywise:
                assert isinstance(relaxation, Planes)
                h = v * torch.where(v > 0, relaxation.upper_offset, relaxation.lower_offset)
        points = worst_points(trial, handed, self.sampler, thorough)
        y = trial.f(*points)
        amount, size = h - total(v, y), h.abs() + total(v.abs(), 1 + finite_size(y))
        for w, z, box in zip(handed, points, trial.boxes, strict=True):
            amount = amount + total(w, z)
            size = size + total(w.abs(), box.size[:, None])
        admitted = trial.admits(y) | (v == 0)
        claimed = (admitted if entrywise else admitted.flatten(2).all(2)) & size.isfinite()
        return Slack(replace(sample, point=points), amount.where(claimed, math.inf), size)

    def _stepped(self, sample: Sample, stride: float) -> Sample:
        sampler = self.sampler

        def step(like: Tensor) -> Tensor:
            return stride * sampler.normal(*like.shape)

        lower, upper, point = [], [], []
        for low, high, z in zip(sample.lower, sample.upper, sample.point, strict=True):
            ends = torch.stack([end + (high - low) * step(end) for end in (low, high)])
            low, high = sampler.as_box(ends.clamp(-FARTHEST, FARTHEST))
            lower.append(low)
            upper.append(high)
            point.append(z.clamp(low[:, None], high[:, None]))
        alpha = sample.alpha
        if isinstance(alpha, Tensor) and self.alpha == "random":
            alpha = (alpha + step(alpha)).clamp(0, 1)
        return Sample(tuple(lower), tuple(upper), tuple(point), sample.v, alpha, sample.dtype)

    def _per_width(self, slack: Slack, power: Tensor) -> Tensor:
        """A false claim counts by the size of its terms, so that no box shrinks into rounding."""
        widths = [u - l for l, u in zip(slack.sample.lower, slack.sample.upper, strict=True)]
        width = widths[0]
        if not self.sampler.subject.entrywise:
            width = torch.cat([w.flatten(1) for w in widths], 1).mean(1)
        return slack.amount / torch.where(slack.amount < 0, slack.size, width[:, None] ** power)

    def _worst(self, slack: Slack) -> Sample:
        """The examples with the least slack. An entrywise layer's dual picks the entry to blame."""
        share = (slack.amount / slack.size).nan_to_num(nan=math.inf)
        order = share.flatten(1).amin(1).argsort()[:PROPOSED]
        sample = slack.sample.examples(order.tolist())
        if not self.sampler.subject.entrywise:
            return sample
        share = share[order].flatten(2)
        blamed = one_hot(share.argmin(2), share.shape[2], share)
        return replace(sample, v=sample.v * blamed.reshape(sample.v.shape))


def batch_size(sampler: Sampler) -> int:
    subject = sampler.subject
    entries = sum(map(math.prod, subject.case.shapes))
    planes = math.prod(sampler.alpha_shape) / math.prod(subject.shape)
    return max(1, int(ENTRIES_AT_ONCE / entries / max(1, planes / USUAL_PLANES)))


def _chosen(better: Tensor, new: Slack, old: Slack) -> Slack:
    """`better` has a value for each example, or for each entry of an entrywise layer's example."""

    def pick(first: Tensor, second: Tensor) -> Tensor:
        between = [1] * (first.dim() - better.dim())
        return torch.where(better.reshape(len(better), *between, *better.shape[1:]), first, second)

    a, b = new.sample, old.sample
    sample = replace(
        b,
        lower=tuple(map(pick, a.lower, b.lower)),
        upper=tuple(map(pick, a.upper, b.upper)),
        point=tuple(map(pick, a.point, b.point)),
    )
    if isinstance(a.alpha, Tensor) and isinstance(b.alpha, Tensor):
        sample = replace(sample, alpha=pick(a.alpha, b.alpha))
    return Slack(sample, pick(new.amount, old.amount), pick(new.size, old.size))
