"""Real inputs with low objectives. The true minimum lies between the LP and their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

import exact
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import to_numpy
from crosscheck.common.report import Array
from crosscheck.decide.attack import Attack
from crosscheck.decide.goal import Goal
from crosscheck.decide.search import Search
from exact.problem.support import pull_inside

ATTACK = Attack("each", steps=40, starts=6)


@dataclass(frozen=True)
class RealPoints:
    """`attacks` has the attack's input for each objective of each example, counted through."""

    case: Case
    attacks: Mapping[int, Tensor]

    @staticmethod
    def of(case: Case) -> RealPoints:
        """The attack moves one input, so a network with several is left to the LP's minimisers."""
        if len(case.regions) > 1:
            return RealPoints(case, {})
        goal = Goal.of_rows(case.graph, case.regions[0], case.c)
        search = Search(goal, scope="case", minimum=True).run([("attack", ATTACK)])
        return RealPoints(case, search.points)

    def lowest(
        self, example: int, objective: int, solutions: Sequence[exact.Solution]
    ) -> dict[str, Array]:
        """Every layer's value at the best of the attack's input and these LPs' minimisers."""
        network, c = self.case.network, to_numpy(self.case.c[example, objective])
        inputs = [solution.input for solution in solutions]
        attack = self.attacks.get(example * self.case.c.shape[1] + objective)
        if attack is not None:
            (region,) = self.case.exact_regions(example).values()
            inputs.append(pull_inside(region, to_numpy(attack).ravel()))
        return min(map(network.forward, inputs), key=lambda point: c @ point[network.output])
