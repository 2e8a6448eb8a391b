"""The true minimum of a piecewise-linear network, by branch and bound over HiGHS's simplex.

This is the MILP of Tjeng et al. (2019). In the reduced LP an unstable neuron is ẑ = u·a + l·b and
z = u·a. Its binary variable says that a = 0 or b = 0, so a branch fixes one of these columns.
"""

import heapq
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.boxes import lp_boxes
from exact.lp.model import ReducedModel
from exact.lp.proved import Prover
from exact.milp.node import Answer, NodeLP
from exact.milp.relus import require_piecewise_linear, with_relus_only
from exact.problem.arrays import Array, as_vector
from exact.problem.errors import SolverError, checked_seconds
from exact.problem.network import Network, Point
from exact.problem.regions import Box, Regions, Substitutions, checked_regions
from exact.problem.relaxation import Relaxation
from exact.problem.support import pull_inside

# The gap that counts as closed, as a share of the objective's largest coefficient.
_GAP = 1e-8
# How far below 0 a point must be to end the search, as a share of the objective's terms. Nearer,
# it might not survive a replay in float32.
_CLEARLY_NEGATIVE = 1e-5
_SETTLED = 1e-10  # a neuron with min(a, b) below this is on its graph


@dataclass(frozen=True, eq=False)
class Optimum:
    """`lower` is at most the true minimum, over the reals. `upper` is the network's own value at
    `point`, in float64.
    """

    lower: float
    upper: float
    point: Point
    nodes: int
    timed_out: bool


class MILP:
    """A network over a box or an ℓ∞ or ℓ1 ball, with one binary for each unstable neuron.

    `boxes` are trusted, and the tighter the faster. Without them, each bound takes one LP.
    """

    def __init__(
        self, network: Network, region: Regions, boxes: Mapping[str, Box] | None = None
    ) -> None:
        self.network, self.regions = network, checked_regions(network, region)
        require_piecewise_linear(network)
        if any(isinstance(one, Substitutions) for one in self.regions.values()):
            raise ValueError("the MILP takes no ℓ0 ball and no substitutions; use the LP")
        boxes = lp_boxes(network, region) if boxes is None else boxes
        relaxation = Relaxation(network, region, boxes)
        if relaxation.is_conic:
            raise ValueError("the MILP takes boxes and ℓ∞ and ℓ1 balls, but not an ℓ2 ball")
        # Whatever overflows here leaves a row that is not finite, which `NodeLP` refuses.
        with np.errstate(over="ignore", invalid="ignore"):
            relaxation = with_relus_only(relaxation)
            self.model, self.prover = ReducedModel(relaxation), Prover(relaxation)

    def minimise(
        self,
        c: ArrayLike,
        offset: ArrayLike = 0.0,
        *,
        time_limit: float = math.inf,
        sign_only: bool = False,
        cutoff: float = math.inf,
    ) -> Optimum:
        """min c·output + offset. If c has several rows, the minimum of the largest of them.

        With `sign_only` the search stops once lower > 0 or upper < 0. It also stops once
        lower > `cutoff`.
        """
        deadline = time.monotonic() + checked_seconds(time_limit)
        size = self.network.sizes[self.network.output]
        rows = np.stack([as_vector(row, "the objective c", size) for row in np.atleast_2d(c)])
        offsets = as_vector(np.zeros(len(rows)) + np.asarray(offset), "the offset", len(rows))
        enough = min(cutoff, 0) if sign_only else cutoff
        return _Search(self, rows, offsets, sign_only, enough).run(deadline)


@dataclass(order=True)
class _Node:
    bound: float
    allowed: np.ndarray = field(compare=False)
    # The last branch, as (side, binary), and the multiplier that it was chosen by.
    branch: tuple[int, int] | None = field(default=None, compare=False)
    price: float = field(default=1.0, compare=False)


class _Search:
    """Dives from each node, since a child is a few pivots from its parent."""

    def __init__(
        self, milp: MILP, rows: Array, offsets: Array, sign_only: bool, enough: float
    ) -> None:
        self.milp, self.rows, self.offsets, self.sign_only = milp, rows, offsets, sign_only
        self.enough = enough
        self.lp = NodeLP(milp.model, milp.prover, rows, offsets)
        self.upper, self.refuted = math.inf, False
        self.point: Point = {}
        self._try(np.zeros(milp.model.columns.width))
        # Pseudo-costs (Bénichou et al. 1971), as (side, binary): what each branch has gained per
        # unit of multiplier, and how often it was tried.
        self.gains, self.trials = np.zeros((2, 2, self.lp.binaries.shape[1]))

    @property
    def cutoff(self) -> float:
        return min(self.upper - _GAP * self.lp.unit, self.enough)

    def run(self, deadline: float) -> Optimum:
        waiting: list[_Node] = []
        # To prove a sign every node must be visited, so the nearest one is the cheapest.
        # Otherwise the node with the lowest bound goes first.
        push = list.append if self.sign_only else heapq.heappush
        pop = list.pop if self.sign_only else heapq.heappop
        node: _Node | None = _Node(-math.inf, np.ones(self.gains.shape, dtype=bool))
        closed, count = math.inf, 0
        while node and not self.refuted:
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                break
            children = []
            if node.bound <= self.cutoff:
                children = self._visit(node, seconds)
                count += 1
            if children:
                node = children[0]
                push(waiting, children[1])
            else:
                closed = min(closed, node.bound)
                node = pop(waiting) if waiting else None
        lower = min([closed, *(left.bound for left in [node, *waiting] if left)])
        if not lower <= self.upper + 100 * _GAP * self.lp.unit:
            raise SolverError(
                f"the MILP's bound {lower:.9g} is above the network's value {self.upper:.9g} at a "
                "point of the region: a box is invalid"
            )
        timed_out = lower <= self.cutoff and not self.refuted and time.monotonic() >= deadline
        return Optimum(min(lower, self.upper), self.upper, self.point, count, timed_out)

    def _visit(self, node: _Node, seconds: float) -> list[_Node]:
        """Raise the node's bound, and return its children. A node that failed keeps its bound."""
        answer = self.lp.solve(node.allowed, self.cutoff, seconds)
        if node.branch is not None and math.isfinite(node.bound):
            gain = min(answer.bound, self.cutoff) - node.bound
            self.gains[node.branch] += max(gain, 0) / node.price
            self.trials[node.branch] += 1
        node.bound = max(node.bound, answer.bound)
        if node.bound <= self.cutoff and answer.columns is not None:
            self._try(answer.columns)
        return self._children(node, answer) if node.bound <= self.cutoff else []

    def _children(self, node: _Node, answer: Answer) -> list[_Node]:
        if answer.columns is None or answer.multipliers is None:
            return []
        a, b, triangle = self.lp.binaries
        shares = answer.columns[[a, b]]
        loose = node.allowed.all(0) & (shares.min(0) > _SETTLED)
        if not loose.any():
            return []
        # The multiplier of a + b ≤ 1 is what the triangle's top edge costs the bound.
        prices = np.abs(answer.multipliers[triangle]) + 1e-9 * self.lp.unit * shares.min(0)
        usual = (self.gains.sum() + 0.1) / (self.trials.sum() + 1)
        expected = (self.gains + usual / 2) / (self.trials + 0.5)
        binary = int(np.where(loose, prices * np.sqrt(expected.prod(0)), -1).argmax())
        children = []
        for side in shares[:, binary].argsort().tolist():
            allowed = node.allowed.copy()
            allowed[side, binary] = False
            children.append(_Node(node.bound, allowed, (side, binary), prices[binary]))
        return children

    def _try(self, columns: Array) -> None:
        """Run the network on the inputs among these columns, and keep the best point."""
        network, regions = self.milp.network, self.milp.regions
        inputs = self.milp.model.columns.inputs(np.nan_to_num(columns))
        inputs = {name: pull_inside(regions[name], z) for name, z in inputs.items()}
        output = network.forward(inputs)[network.output]
        value = float((self.rows @ output + self.offsets).max())
        if value < self.upper or math.isinf(self.upper):
            self.upper = math.inf if math.isnan(value) else value
            self.point = network.point(inputs)
            terms = float((np.abs(self.rows) @ np.abs(output)).max())
            self.refuted = self.sign_only and value < -_CLEARLY_NEGATIVE * terms
