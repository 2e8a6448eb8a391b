"""Real inputs with low objectives. The true minimum lies between the LP and their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from crosscheck.bridge.case import Case
from crosscheck.bridge.network import to_numpy
from crosscheck.common.report import Array
from exact.problem.network import Point


@dataclass(frozen=True)
class RealPoints:
    case: Case

    @staticmethod
    def of(case: Case) -> RealPoints:
        return RealPoints(case)

    def lowest(self, example: int, objective: int, others: Sequence[Point]) -> dict[str, Array]:
        """Every layer's value at the best of the attack's input and these others."""
        network, c = self.case.network, to_numpy(self.case.c[example, objective])
        return min(map(network.forward, others), key=lambda point: c @ point[network.output])
