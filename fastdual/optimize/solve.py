"""The optimiser's one loop. It runs a method on many rows, and drops those that are finished."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fastdual.graph.tensors import true_first
from fastdual.optimize.settings import Optimizer

# Streaming an example's matrix costs about as much as this many of its rows.
EXAMPLE_OVERHEAD = 8
# Finished rows are dropped once that leaves no more than this share of the work.
REPACK_BELOW = 0.7

Key = TypeVar("Key")
Places = tuple[Tensor, Tensor]  # an index into (examples, rows)


@dataclass
class Progress(Generic[Key]):
    """The best that has been found for each (example, row). No bound ever gets worse."""

    multipliers: dict[Key, Tensor]
    lower: Tensor  # the dual's value at these multipliers
    upper: Tensor  # the value of a feasible point, or ∞ while none is known
    ceiling: Tensor  # the value of a point that stays feasible when all boxes are LP-tight, or ∞
    stalled: Tensor  # the method expects no further gain
    step: int = 0
    history: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by step

    @staticmethod
    def start(multipliers: dict[Key, Tensor], lower: Tensor) -> Progress[Key]:
        # An overflow can have either sign, so +∞ proves no more than NaN.
        lower = lower.nan_to_num(-math.inf, -math.inf, -math.inf)
        own = {key: tensor.clone() for key, tensor in multipliers.items()}
        unknown = torch.full_like(lower, math.inf)
        return Progress(own, lower, unknown, unknown.clone(), torch.zeros_like(lower).bool())

    def offer(self, places: Places, multipliers: dict[Key, Tensor], lower: Tensor) -> None:
        better = (lower > self.lower[places]) & lower.isfinite()
        self.lower[places] = lower.where(better, self.lower[places])
        for key, tensor in multipliers.items():
            kept = self.multipliers[key]
            kept[places] = tensor.where(per_entry(better, tensor), kept[places])


class Method(ABC, Generic[Key]):
    """A way to raise the dual's value. `places` are those of its rows in `best`."""

    best: Progress[Key]
    round: int  # the steps between two looks at the progress

    @abstractmethod
    def advance(self, steps: int, places: Places) -> None:
        """Take these steps without waiting for the device, and record the result in `best`."""

    @abstractmethod
    def keep(self, examples: Tensor, rows: Tensor) -> None:
        """Go on with these examples, and with these rows (examples, count) of each."""


# The rows whose bound is good enough for the caller, however far from the optimum it is.
Enough = Callable[[Progress], Tensor]


def solve(method: Method, settings: Optimizer, deadline: float, enough: Enough) -> None:
    best = method.best
    examples = torch.arange(len(best.lower), device=best.lower.device)
    rows = torch.arange(best.lower.shape[1], device=examples.device).expand(len(examples), -1)
    while True:
        best.history[best.step] = best.lower.clone(), best.upper.clone()
        closed = best.upper - best.lower <= settings.tolerance * (1 + best.lower.abs())
        finished = closed | best.stalled | best.lower.isinf() | enough(best)
        running = ~finished[examples[:, None], rows]
        if best.step >= settings.steps or time.monotonic() >= deadline or not running.any():
            return
        if (kept := _repacked(running)) is not None:
            method.keep(*kept)
            examples, rows = examples[kept[0]], rows[kept[0][:, None], kept[1]]
        # Later on, looking this often would cost more than the steps that it can save.
        steps = min(method.round * (1 + min(best.step // 100, 3)), settings.steps - best.step)
        method.advance(steps, (examples[:, None], rows))
        best.step += steps


def _repacked(running: Tensor) -> tuple[Tensor, Tensor] | None:
    """The examples that still run, and for each its rows with the running ones first."""
    counts = running.sum(1)
    examples, most = counts.nonzero()[:, 0], int(counts.max())
    work = len(examples) * (most + EXAMPLE_OVERHEAD)
    if work > REPACK_BELOW * len(running) * (running.shape[1] + EXAMPLE_OVERHEAD):
        return None
    return examples, true_first(running[examples])[:, :most]


def per_entry(rows: Tensor, like: Tensor) -> Tensor:
    """(examples, rows) with axes added, so that it broadcasts against `like`."""
    return rows.reshape(*rows.shape, *[1] * (like.dim() - 2))
