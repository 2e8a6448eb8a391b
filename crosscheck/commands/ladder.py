"""The ladder of `check`: dual ≤ LP ≤ true minimum ≤ attack, for each example's nearest case."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from crosscheck.commands.objectives import Objectives
from crosscheck.common.report import Report, plain, table
from crosscheck.decide.attack import Attack
from crosscheck.decide.branching import branch_and_bound
from crosscheck.decide.classifier import ATTACKS, MILP_BOXES
from crosscheck.decide.search import Search
from crosscheck.decide.solvers import solve_milps
from fastdual.branch import TOLERANCE as BRANCH_TOLERANCE

TOLERANCE = 1e-6  # relative to 1 + |value|
ATTACK = Attack("each", steps=50, starts=8)


@dataclass(frozen=True)
class Rungs:
    """milp_lower ≤ the true minimum ≤ milp_upper, and likewise by the dual's branch and bound.

    They are infinite where no such search was made, or gave no bound.
    """

    dual: float
    lp: float
    milp_lower: float
    milp_upper: float
    attack: float
    verdict: str
    witness: NDArray | None = field(repr=False)
    branch_lower: float = -math.inf
    branch_upper: float = math.inf

    @property
    def ordered(self) -> bool:
        """No bound lies above a value that the network really takes."""
        reached = min(self.milp_upper, self.branch_upper, self.attack)
        limit = reached + TOLERANCE * (1 + abs(reached))
        proved = max(self.milp_lower, self.branch_lower)
        if proved > 0 > reached:  # that bound is proved, so no tolerance covers its sign
            return False
        return not any(bound > limit for bound in (self.dual, self.lp, proved))

    @property
    def certified(self) -> bool:
        return self.verdict == "certified" and self.ordered


def climb(
    objectives: Objectives, report: Report, time_limit: float | None, advance: Callable[[int], None]
) -> list[Rungs]:
    """Without a time limit, no MILP is solved."""
    # The attack goes first, so that no bound under test decides where it looks.
    search = Search(objectives.goal, minimum=True).run([*ATTACKS, ("attack", ATTACK)])
    attacked = search.by_region(search.upper, "amin")
    by_row = np.fmax(np.broadcast_to(report.proved, report.lp.shape), -math.inf)
    proved = np.concatenate([objectives.by_case(*entry) for entry in enumerate(by_row)])
    search.prove(
        torch.arange(len(proved), device=objectives.c.device), objectives.c.new_tensor(proved)
    )
    # It shares no bound with the MILP, so that each checks the other.
    branched = Search(objectives.goal, minimum=True)
    for example in range(len(attacked)):
        if time_limit is not None:
            search.given_up = objectives.goal.owner != example  # one at a time, to show progress
            # The dual under test gives the boxes, but none of its bounds is taken.
            search.run([("milp", partial(solve_milps, seconds=time_limit, boxes=MILP_BOXES))])
            branched.given_up = search.given_up
            branched.run([("splitting", partial(branch_and_bound, seconds=time_limit))])
        advance(1)
    lower, upper = (search.by_region(end, "amin") for end in (search.lower, search.upper))
    ends = [branched.by_region(end, "amin") for end in (branched.lower, branched.upper)]
    witnesses, ladder = search.witness_by_region(), []
    for example, attack in enumerate(attacked):
        solved = time_limit is not None and example not in search.obstacles
        low, high = (lower[example], upper[example]) if solved else (-math.inf, math.inf)
        verdict, witness = "certified" if report.ok and lower[example] > 0 else "unknown", None
        if example in witnesses:
            witness = np.reshape(witnesses[example].x, objectives.graph.input_shapes[0])
            verdict = "violated"
        dual = float(objectives.by_case(example, report.dual["crown"][example]).min())
        lp = float(objectives.by_case(example, report.lp[example]).min())
        ladder.append(
            Rungs(dual, lp, low, high, attack, verdict, witness, *(end[example] for end in ends))
        )
    return ladder


def ladder_table(examples: list[int], ladder: list[Rungs], with_milp: bool) -> str:
    rows = [
        [
            str(example),
            f"{rungs.dual:.5g}",
            f"{rungs.lp:.5g}",
            *[_minimum(rungs.milp_lower, rungs.milp_upper, TOLERANCE)] * with_milp,
            *[_minimum(rungs.branch_lower, rungs.branch_upper, BRANCH_TOLERANCE)] * with_milp,
            f"{rungs.attack:.5g}",
            rungs.verdict if rungs.ordered else "OUT OF ORDER",
        ]
        for example, rungs in zip(examples, ladder, strict=True)
    ]
    header = [
        "example",
        "crown",
        "LP",
        *["true minimum", "branching"] * with_milp,
        "attack",
        "verdict",
    ]
    return f"The ladder of each example:\n{table(header, rows)}"


def _minimum(lower: float, upper: float, tolerance: float) -> str:
    closed = math.isfinite(upper) and upper - lower <= tolerance * (1 + abs(upper))
    return f"{upper:.5g}" if closed else f"{lower:.5g} to {upper:.5g}"


def with_ladder(report: Report, ladder: list[Rungs]) -> str:
    """The report's JSON, with the ladder, which has the last word on what is certified."""
    document = json.loads(report.to_json())
    document["ok"] &= all(rungs.ordered for rungs in ladder)
    document["certified"] = [rungs.certified for rungs in ladder]
    document["ladder"] = [{k: v for k, v in asdict(r).items() if k != "witness"} for r in ladder]
    return json.dumps(plain(document), allow_nan=False)
