"""The stages of `verify`, cheapest first. Each stage sees every region before the next begins."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.decide.falsify import nearest_points
from crosscheck.decide.goal import Goal, require_match
from crosscheck.decide.outcome import Clock, Outcome
from crosscheck.decide.splitting import split_inputs
from crosscheck.vnnlib import Query
from fastdual.boxes import only_relus
from fastdual.graph import TooManyUnstableError

FEW_INPUTS = 12
# Steps for each box and for the rows, and the share of the time left that they may take.
QUICK, THOROUGH = (5, 30, 0.2), (60, 300, 0.4)


@torch.no_grad()
def verify(
    graph: fastdual.Graph, query: Query, clock: Clock, device: torch.device | str = "cpu"
) -> Outcome:
    require_match(query, graph)
    if not query.regions:
        return Outcome("unsat", "reading", reason="no input satisfies the query's own bounds")
    ends = torch.tensor(np.stack([region.outer for region in query.regions], 1), device=device)
    require_faithful(graph, fastdual.Box(*ends.reshape(2, -1, *graph.input_shapes[0])))
    runs = [_Run(Goal(graph, region, device), clock) for region in query.regions]
    stages: list[tuple[str, Callable[[_Run], Outcome | None]]] = [
        ("attack", partial(_Run.attack, starts=2, steps=20)),
        ("crown", _Run.crown),
        ("optimized", partial(_Run.optimize, effort=QUICK)),
        ("attack", partial(_Run.attack, starts=16, steps=60)),
        ("optimized", partial(_Run.optimize, effort=THOROUGH)),
        ("search", _Run.search),
    ]
    unknown = None
    for name, stage in stages:
        for run in runs:
            if not clock.left:
                return clock.timed_out
            outcome = stage(run)
            if outcome is not None:
                if outcome.verdict in ("sat", "timed-out"):
                    return outcome
                name, unknown = outcome.stage, outcome if outcome.verdict == "unknown" else unknown
        runs = [run for run in runs if run.goal.open.any()]
        if not runs:
            return Outcome("unsat", name)
        clock.reached(name, min(runs, key=lambda run: float(run.bounds.min())).progress)
    return unknown or clock.timed_out


class _Run:
    """One region. `bounds` has the best lower bound on each case's largest row."""

    def __init__(self, goal: Goal, clock: Clock) -> None:
        self.goal, self.clock = goal, clock
        self.box = goal.box(goal.lower, goal.upper)
        self.few_inputs = int(goal.free.sum()) <= FEW_INPUTS
        self.bounds = goal.lower.new_full(goal.open.shape, -torch.inf)
        self.boxes: dict[str, fastdual.Interval] = {}

    @property
    def progress(self) -> str:
        return (
            f"{int(self.goal.open.sum())} of {len(self.bounds)} case(s) are open and the bound is "
            f"{self.bounds.min():.4g}, where unsat needs more than 0"
        )

    def attack(self, starts: int, steps: int) -> Outcome | None:
        starts, samples = (4 * starts, 500 * starts) if self.few_inputs else (starts, 0)
        for points in nearest_points(self.goal, self.clock, starts, steps, samples):
            if found := self.goal.witness(points):
                return Outcome("sat", "attack", found)
        return None

    def crown(self) -> None:
        self._bound("crown", None)

    def optimize(self, effort: tuple[int, int, float]) -> None:
        if self.few_inputs and effort != QUICK:
            return  # splitting gains more in the same time
        box_steps, steps, share = effort
        seconds = min(share * self.clock.left, 1e9)
        with suppress(TooManyUnstableError):
            if only_relus(self.goal.graph.bind(self.goal.lower)):
                rows = fastdual.Optimizer(steps, seconds / 3)
                self._bound(rows, fastdual.Optimizer(box_steps, 2 * seconds / 3))
            else:
                self._bound(fastdual.Optimizer(steps, seconds), None)

    def _bound(self, alpha: str | fastdual.Optimizer, boxes: fastdual.Optimizer | None) -> None:
        goal = self.goal
        rows = goal.cases[goal.open].unique()
        found = fastdual.bound(
            goal.graph,
            self.box,
            goal.rows[rows],
            alpha,
            intermediate=boxes,
            upper=False,
            outward=True,
        )
        lower = torch.full_like(goal.offsets, -torch.inf)
        lower[rows] = found.lower[0] + goal.least_offsets[rows]
        self._raise(lower[goal.cases].amax(1))
        for name, box in found.intermediate.items():
            known = self.boxes.get(name, box)
            self.boxes[name] = fastdual.Interval(
                box.lower.maximum(known.lower), box.upper.minimum(known.upper)
            )

    def _raise(self, bounds: Tensor) -> None:
        self.bounds = self.bounds.fmax(bounds)
        self.goal.open = ~(self.bounds > 0)

    def search(self) -> Outcome:
        bound = float(self.bounds.min())
        outcome = split_inputs(self.goal, self.clock, bound) if self.few_inputs else self._milp()
        if outcome.verdict == "unsat":
            self.goal.open[:] = False
        return outcome

    def _milp(self) -> Outcome:
        # Only this stage needs a solver.
        import exact
        from crosscheck.bridge.case import Case
        from crosscheck.bridge.network import to_numpy
        from crosscheck.bridge.tight_boxes import milp_of, require_piecewise_linear

        goal, clock = self.goal, self.clock
        try:
            require_piecewise_linear(goal.graph)
            milp = milp_of(Case.of(goal.graph, self.box, goal.rows), self.boxes)
            for case in self.bounds.argsort()[: int(goal.open.sum())].tolist():
                clock.reached("milp", self.progress)
                rows = goal.cases[case].unique()
                objective = map(to_numpy, (goal.rows[rows], goal.least_offsets[rows]))
                optimum = milp.minimise(*objective, time_limit=clock.left, sign_only=True)
                self._raise(self.bounds.index_fill(0, rows.new_tensor([case]), optimum.lower))
                point = goal.lower.new_tensor(optimum.point)[None]
                if found := goal.witness(point):
                    return Outcome("sat", "milp", found)
                if not clock.left and goal.open.any():
                    clock.reached("milp", self.progress)
                    return clock.timed_out
        except (fastdual.UnsupportedError, exact.TooLarge, exact.SolverError) as error:
            advice = f"The MILP stopped ({str(error).split(';')[0]}); try a smaller input region"
        else:
            advice = "The minimum is within rounding of 0; try moving the output bounds a little"
        if not goal.open.any():
            return Outcome("unsat", "milp")
        return Outcome("unknown", "milp", reason=f"{self.progress}. {advice}")
