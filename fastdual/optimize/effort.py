"""Shares one time limit among the pieces of the optimiser's work."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fastdual.optimize.settings import Optimizer


class Clock:
    def __init__(self, seconds: float | None, work: float) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self._work = work

    @contextmanager
    def share(self, work: float) -> Iterator[float]:
        """The deadline for this much of the work. Time that it does not use goes to the rest."""
        started = time.monotonic()
        yield started + self._seconds * work / max(self._work, work)
        self._seconds -= time.monotonic() - started
        self._work -= work


@dataclass(frozen=True)
class Effort:
    """The settings of one job, and how much of the clock's work each example's part of it is."""

    settings: Optimizer
    clock: Clock
    work: float = 1.0

    def times(self, factor: float) -> Effort:
        return replace(self, work=self.work * factor)

    def undecided(self) -> Effort:
        """For an upper bound, whose sign decides nothing."""
        return replace(self, settings=replace(self.settings, decide=False))

    def deadlines(self, examples: int, chunks: Sequence[slice]) -> Iterator[tuple[slice, float]]:
        """Each chunk of these examples' rows, with its deadline. The loop's body is timed."""
        for rows in chunks:
            share = (rows.stop - rows.start) / chunks[-1].stop
            with self.clock.share(self.work * examples * share) as deadline:
                yield rows, deadline

    def forgo(self, examples: int) -> None:
        """Leave these examples' time to the other jobs."""
        with self.clock.share(self.work * examples):
            pass
