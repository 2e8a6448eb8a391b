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


class Search:
    """One search for each example and row at once, over the inputs joined into one flat vector."""

    def __init__(self, trial: Trial, handed: Sequence[Tensor] | None, sampler: Sampler) -> None:
        self.trial, self.sampler = trial, sampler
        self.lower, self.upper = (
            _joined([end[:, None] for end in ends]) for ends in zip(*trial.boxes, strict=True)
        )
        self.z = _joined(trial.points)
        self.v = trial.v.double().flatten(2)
        self.w = torch.zeros_like(self.z) if handed is None else _joined(handed)

    def run(self) -> tuple[Tensor, ...]:
        """(batch, rows, *input shape) for each input."""
        if self.trial.subject.entrywise:
            self._zoom_in_on_each_entry()
        else:
            self.best = self._value(self.z[None])[0]
            self._sample()
            self._ascend()
            self._move_single_coordinates()
        return tuple(self._split(self.z))

    def _zoom_in_on_each_entry(self) -> None:
        def best_of(z: Tensor) -> Tensor:
            value = (self.v * self._outputs(z) - self.w * z).nan_to_num(nan=-math.inf)
            return z.expand_as(value).gather(0, value.max(0, keepdim=True).indices)[0]

        shares = torch.linspace(0, 1, GRID, dtype=torch.float64).reshape(-1, 1, 1, 1)
        kinks = self.trial.subject.kinks(self.trial.subject.shape).flatten(1)[:, None, None]
        grid = between(self.lower, self.upper, shares), kinks.clamp(self.lower, self.upper)
        self.z, reach = best_of(torch.cat(grid)), (self.upper - self.lower) / (GRID - 1)
        moves = torch.linspace(-1, 1, ZOOM_GRID, dtype=torch.float64).reshape(-1, 1, 1, 1)
        for _ in range(ZOOMS):
            self.z = best_of((self.z + moves * reach).clamp(self.lower, self.upper))
            reach = reach * 2 / (ZOOM_GRID - 1)

    def _sample(self) -> None:
        """Corners, inner points, and the corner that −v·z prefers."""
        shares = self.sampler.uniform(STARTS, *self.lower.shape)
        shares[: STARTS // 2].round_()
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
        admitted = (self.trial.admits(y) | (self.v == 0)).all(-1)
        value = (self.v * y.nan_to_num()).sum(-1) - (self.w * z).sum(-1)
        return value.where(admitted & ~value.isnan(), -math.inf)

    def _outputs(self, z: Tensor) -> Tensor:
        return self.trial.f(*self._split(z)).flatten(3)

    def _split(self, z: Tensor) -> list[Tensor]:
        shapes = self.trial.subject.case.shapes
        parts = z.split([math.prod(shape) for shape in shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.double().flatten(2) for tensor in tensors], 2)
