"""Looks for the point of a box at which v̂·f(z) − v·z is greatest."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crosscheck.testing.samples import Sampler, between
from crosscheck.testing.trial import Trial

STARTS, GRADIENT_STEPS, COORDINATES = 24, 8, 9
GRID, ZOOMS, ZOOM_GRID = 50, 3, 9
QUICK_STARTS, QUICK_GRID = 16, 14


def worst_points(
    trial: Trial, handed: Sequence[Tensor] | None, sampler: Sampler, thorough: bool = True
) -> tuple[Tensor, ...]:
    """(batch, rows, *input shape) for each input. `handed` is v, or None for v = 0.

    Unless `thorough`, they are the best of a few points that all the rows share.
    """
    points = _Search(trial, handed, sampler).run(thorough)
    # The trial's box is rounded to its dtype, and a saved point must lie in the sample's own.
    ends = zip(points, trial.sample.lower, trial.sample.upper, strict=True)
    return tuple(z.clamp(lower[:, None], upper[:, None]) for z, lower, upper in ends)


class _Search:
    """One search for each example and row at once, over the inputs joined into one flat vector."""

    def __init__(self, trial: Trial, handed: Sequence[Tensor] | None, sampler: Sampler) -> None:
        self.trial, self.sampler = trial, sampler
        self.lower, self.upper = (
            _joined([end[:, None] for end in ends]) for ends in zip(*trial.boxes, strict=True)
        )
        self.z = _joined(trial.points)
        self.v = trial.v.double().flatten(2)
        self.w = torch.zeros_like(self.z) if handed is None else _joined(handed)

    def run(self, thorough: bool) -> list[Tensor]:
        if self.trial.subject.entrywise:
            self._zoom_in_on_each_entry(*((GRID, ZOOMS) if thorough else (QUICK_GRID, 0)))
            return self._split(self.z)
        self.best = self._value(self.z[None])[0]
        self._sample(STARTS if thorough else QUICK_STARTS)
        if thorough:
            self._ascend()
            self._move_single_coordinates()
        return self._split(self.z)

    def _zoom_in_on_each_entry(self, points: int, zooms: int) -> None:
        def best_of(z: Tensor) -> Tensor:
            value = (self.v * self._outputs(z) - self.w * z).nan_to_num(nan=-math.inf)
            return z.expand_as(value).gather(0, value.max(0, keepdim=True).indices)[0]

        shares = torch.linspace(0, 1, points, dtype=torch.float64).reshape(-1, 1, 1, 1)
        kinks = self.trial.subject.kinks(self.trial.subject.shape).flatten(1)[:, None, None]
        grid = between(self.lower, self.upper, shares), kinks.clamp(self.lower, self.upper)
        self.z, spacing = best_of(torch.cat(grid)), (self.upper - self.lower) / (points - 1)
        moves = torch.linspace(-1, 1, ZOOM_GRID, dtype=torch.float64).reshape(-1, 1, 1, 1)
        for _ in range(zooms):
            self.z = best_of((self.z + moves * spacing).clamp(self.lower, self.upper))
            spacing = spacing * 2 / (ZOOM_GRID - 1)

    def _sample(self, starts: int) -> None:
        """Try corners, inner points, and the corner that −v·z prefers."""
        shares = self.sampler.uniform(starts, *self.lower.shape)
        shares[: starts // 2].round_()
        shares[0], shares[1], shares[-1] = 0.0, 1.0, 0.5
        self._offer(between(self.lower, self.upper, shares))
        self._offer(torch.where(self.w > 0, self.lower, self.upper)[None])

    def _ascend(self) -> None:
        z = self.z
        for step in range(GRADIENT_STEPS):
            with torch.enable_grad():
                z = z.detach().requires_grad_()
                value = self._value(z[None])
                (gradient,) = torch.autograd.grad(value.sum(), z)
            self._keep(z.detach(), value.detach()[0])
            move = gradient.nan_to_num().sign() * (self.upper - self.lower) * 0.6 ** (step + 1)
            z = (z + move).clamp(self.lower, self.upper)
        self._offer(z[None])

    def _move_single_coordinates(self) -> None:
        """This needs no gradient, so it crosses kinks and flat parts."""
        size = self.z.shape[-1]
        for index in self.sampler.uniform(size).argsort()[:COORDINATES].tolist():
            shares = self.sampler.uniform(4, *self.z.shape[:2])
            shares[0], shares[1] = 0.0, 1.0
            moved = self.z.repeat(len(shares), 1, 1, 1)
            moved[..., index] = between(self.lower[..., index], self.upper[..., index], shares)
            self._offer(moved)

    def _offer(self, candidates: Tensor) -> None:
        value, chosen = self._value(candidates).max(0)
        index = chosen[None, ..., None].expand(1, *self.z.shape)
        self._keep(candidates.expand(-1, *self.z.shape).gather(0, index)[0], value)

    def _keep(self, z: Tensor, value: Tensor) -> None:
        self.z = z.where((value > self.best)[..., None], self.z)
        self.best = self.best.maximum(value)

    def _value(self, z: Tensor) -> Tensor:
        y = self._outputs(z)
        value = _row_dots(self.v, y.nan_to_num()) - _row_dots(self.w, z)
        if not (admitted := self.trial.admits(y)).all():
            value = value.where((admitted | (self.v == 0)).all(-1), -math.inf)
        return value.where(~value.isnan(), -math.inf)

    def _outputs(self, z: Tensor) -> Tensor:
        return self.trial.f(*self._split(z)).flatten(3)

    def _split(self, z: Tensor) -> list[Tensor]:
        shapes = self.trial.subject.case.shapes
        parts = z.split([math.prod(shape) for shape in shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.double().flatten(2) for tensor in tensors], 2)


def _row_dots(rows: Tensor, z: Tensor) -> Tensor:
    """Of (batch, rows, n) and (count, batch, rows or 1, n). A matrix product sums quickest."""
    if z.shape[2] == 1:
        return torch.einsum("brn,cbn->cbr", rows, z[:, :, 0])
    return (rows * z) @ z.new_ones(z.shape[-1])
