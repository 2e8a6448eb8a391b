"""Shares one time limit among pieces of work."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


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
