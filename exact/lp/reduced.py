"""Solves the reduced LP of `model.py` for one objective after another."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.model import ReducedModel
from exact.lp.solution import Hints, Solution, sound_solution
from exact.lp.substitution import chunks
from exact.lp.warm import WarmModel
from exact.problem.arrays import Array
from exact.problem.errors import checked_seconds
from exact.problem.network import checked_objective
from exact.problem.relaxation import Relaxation


class ReducedLP:
    """One warm HiGHS model for many objectives. Takes boxes and ℓ∞ and ℓ1 balls.

    `time_limit` is in seconds per objective. A box becomes a row only once a solution breaks it,
    which never happens to a box that the other rows imply.
    """

    def __init__(self, relaxation: Relaxation, time_limit: float = math.inf) -> None:
        if relaxation.is_conic:
            raise ValueError("the region is an ℓ2 ball, which is not an LP: use solve_lp")
        self.relaxation = relaxation
        self._time_limit = checked_seconds(time_limit)
        self._model = ReducedModel(relaxation)
        self._pending = {
            name: ~relaxation.enforced(name)
            for name in relaxation.boxes
            if relaxation.box_rows and name not in relaxation.network.planar_sources
        }
        lower = self._model.columns.lower
        self._solver = WarmModel(lower, np.ones(lower.size))
        self._blocks_sent = 0
        self._send_rows()

    def minimise(self, c: ArrayLike, layer: str | None = None) -> Solution:
        """min c·layer over the whole relaxation. The layer is the output unless named."""
        objective, layer = checked_objective(self.relaxation.network, c, layer)
        columns = self._model.columns
        cost = np.zeros(columns.width)
        for name, dual in columns.substitute(layer, objective).items():
            if name in columns.basis:
                cost += dual @ columns.basis[name]
        unit = float(np.abs(cost).max()) or 1.0
        self._solver.set_objective(cost / unit)
        self._solver.allow(self._time_limit)
        activations = columns.activations(self._solver.solve())
        while self._add_broken_boxes(activations):
            activations = columns.activations(self._solver.solve())
        return sound_solution(self.relaxation, objective, layer, activations, self._hints(unit))

    def _send_rows(self) -> bool:
        """Give the solver the rows that it lacks. Returns whether there were any."""
        blocks = self._model.blocks[self._blocks_sent :]
        for block in blocks:
            self._solver.add_rows(block.matrix, block.lower, block.upper)
        self._blocks_sent += len(blocks)
        return bool(blocks)

    def _add_broken_boxes(self, activations: dict[str, Array]) -> bool:
        for name, pending in self._pending.items():
            if pending.any():
                broken = pending & self.relaxation.broken(name, activations[name])
                for neurons in chunks(np.flatnonzero(broken)):
                    self._model.add_box(name, neurons)
                    pending[neurons] = False
        return self._send_rows()

    def _hints(self, objective_unit: float) -> Hints:
        model, duals = self._model, objective_unit * self._solver.duals()
        hints = Hints.zero(self.relaxation)
        for target, parts in (hints.handed_back, model.ties), (hints.beta, model.boxes):
            for name, neurons, block in parts:
                target[name][neurons] = duals[block.rows] * block.factor
        for name, block in model.planes.items():
            hull = self.relaxation.hulls[name]
            signed = (duals[block.rows] * block.factor).reshape(hull.offsets.shape)
            hints.add_planes(self.relaxation, name, -hull.signs * signed)
        for name, block in model.sums.items():
            hints.gamma[name] = -duals[block.rows]
        return hints


def minimiser(relaxation: Relaxation) -> Callable[[Array], Solution]:
    """The fastest way to minimise many objectives on a relaxation's output."""
    if not relaxation.is_conic:
        return ReducedLP(relaxation).minimise
    # Imported here because cvxpy takes a second to load, and only ℓ2 balls need it.
    from exact.lp.full import FullLP

    return FullLP(relaxation).minimise
