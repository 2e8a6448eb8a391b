"""What a verification ends with, and the clock that it keeps to."""

import time
from dataclasses import dataclass
from typing import Literal

VERIFY_THREAD = "dualcheck-verify"


@dataclass(frozen=True)
class Witness:
    """Flat inputs, and the original model's outputs there."""

    x: list[float]
    y: list[float]


@dataclass(frozen=True)
class Outcome:
    """`reason` says how far an undecided run got, and what to try."""

    verdict: Literal["sat", "unsat", "unknown", "timed-out"]
    stage: str
    witness: Witness | None = None
    reason: str = ""


class Clock:
    """Also holds the answer to give if time runs out now."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self.reached("start", "no bound was computed")

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def reached(self, stage: str, progress: str) -> None:
        self.timed_out = Outcome("timed-out", stage, reason=f"{progress}; try a longer --timeout")
