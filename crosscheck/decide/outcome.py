"""What a search ends with, and the clock that it keeps to. Neither needs torch."""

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
    """Also holds how far the work has come, for the answer to give if time runs out now."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.stage, self.progress = "start", "no bound was computed"

    @property
    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    @property
    def timed_out(self) -> Outcome:
        return Outcome("timed-out", self.stage, reason=f"{self.progress}; try a longer --timeout")
