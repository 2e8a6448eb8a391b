"""Tells a caller what share of a long call is done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

Report = Callable[[float], object]


@dataclass(frozen=True)
class Meter:
    """One stretch of the call, from `start` to `stop`. What it reports never falls."""

    report: Report | None = None
    start: float = 0.0
    stop: float = 1.0
    _greatest: list[float] = field(default_factory=lambda: [0.0])  # shared by all stretches

    def part(self, first: float, last: float, total: float = 1) -> Meter:
        return replace(self, start=self._at(first / total), stop=self._at(last / total))

    def show(self, done: float, total: float = 1) -> None:
        if self.report is not None:
            self._greatest[0] = max(self._greatest[0], self._at(done / total))
            self.report(self._greatest[0])

    def _at(self, share: float) -> float:
        return self.stop if share >= 1 else self.start + share * (self.stop - self.start)
