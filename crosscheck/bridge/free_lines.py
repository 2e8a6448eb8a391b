"""Lines whose slopes a rule or the optimiser chose freely, as further rows of the LP.

A curve lists a few lines, and any other tangent can take the dual above the LP of those. So the
LP gets the free lines of every pass that it is compared with.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.passes import Pass
from crosscheck.common.report import Array
from exact.audit.planes import Violation, violation_of
from fastdual.graph import Node
from fastdual.layers import Curve, Entrywise


@dataclass(frozen=True)
class SharedLP:
    """Objectives of one example that have the same LP. `slopes` is (2, lines, size) by curve."""

    objectives: list[int]
    slopes: Mapping[str, Array]

    def violations(self, relaxation: exact.Relaxation) -> dict[str, Violation]:
        """The audit of the curves that have free lines, in a relaxation that has them as rows."""
        found = {
            name: violation_of(relaxation.network, relaxation.regions, name, relaxation.hulls[name])
            for name in self.slopes
        }
        return {name: violation for name, violation in found.items() if violation is not None}

    def listed_in(self, case: Case) -> Case:
        """The case of these objectives, with dual layers that list the free lines too.

        Its α has a weight for each of the LP's rows, so the LP's multipliers carry over.
        """
        layers = dict(case.layers or {})
        for name in self.slopes:
            own = case.problem.layers[name]
            assert isinstance(own, Entrywise)
            layers[own.node.op] = _also_listing(type(own), self.slopes)
        network = case.network.with_lines(self.slopes)
        return replace(case, network=network, c=case.c[:, self.objectives], layers=layers or None)


def shared_lps(case: Case, passes: Collection[Pass], example: int) -> list[SharedLP]:
    """One LP for all objectives if the passes give them the same lines, or else one for each."""
    each = []
    for objective in range(case.c.shape[1]):
        lines: dict[str, list[Array]] = {}
        for one in passes:
            for name, slopes in one.slopes_of(example, objective).items():
                if name in case.network.curves:
                    lines.setdefault(name, []).append(slopes)
        each.append(SharedLP([objective], {name: np.stack(own, 1) for name, own in lines.items()}))
    first = each[0].slopes
    if all(np.array_equal(lp.slopes[name], first[name]) for lp in each for name in first):
        return [SharedLP(list(range(len(each))), first)]
    return each


def _also_listing(entrywise: type[Entrywise], slopes: Mapping[str, Array]) -> type[Curve]:
    """A dual layer with the lines of `entrywise`, and after them those of its node's slopes."""

    class WithFreeLines(Curve):
        def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
            super().__init__(node, weights)
            self.own = entrywise(node, weights)

        def forward(self, *inputs: Tensor) -> Tensor:
            return self.own.forward(*inputs)

        def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
            return self.own.image(fastdual.Interval(lower, upper))

        def planes(self, lower: Tensor, upper: Tensor) -> tuple[list, list]:
            below, above = map(list, self.own.listed(fastdual.Interval(lower, upper)))
            for side, free in enumerate(slopes.get(self.node.name, ())):
                for flat in free:
                    slope = lower.new_tensor(flat).reshape(self.node.shape).expand_as(lower)
                    offset = self.own.offsets_of(slope, lower, upper)[side]
                    (below, above)[side].append((slope, offset))
            return below, above

    return WithFreeLines
