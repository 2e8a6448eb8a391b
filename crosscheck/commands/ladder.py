"""The ladder of `check`: dual ≤ LP ≤ true minimum ≤ attack, for each example's nearest case."""

import json
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import exact
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import to_numpy
from crosscheck.bridge.tight_boxes import milp_of, tight_bounds
from crosscheck.commands.subject import Subject
from crosscheck.common.report import Report, plain, table
from crosscheck.decide.attack import attack
from crosscheck.decide.falsify import nearest_points
from crosscheck.decide.outcome import Clock
from crosscheck.decide.witness import replay

TOLERANCE = 1e-6  # relative to 1 + |value|
ATTACK_STARTS, ATTACK_STEPS = 8, 50


@dataclass(frozen=True)
class Rungs:
    """milp_lower ≤ the true minimum ≤ milp_upper. They are infinite if no MILP gave a bound."""

    dual: float
    lp: float
    milp_lower: float
    milp_upper: float
    attack: float
    verdict: str
    witness: NDArray | None = field(repr=False)

    @property
    def ordered(self) -> bool:
        """No bound lies above a value that the network really takes."""
        reached = min(self.milp_upper, self.attack)
        limit = reached + TOLERANCE * (1 + abs(reached))
        if self.milp_lower > 0 > reached:  # that bound is proved, so no tolerance covers its sign
            return False
        return not any(bound > limit for bound in (self.dual, self.lp, self.milp_lower))

    @property
    def certified(self) -> bool:
        return self.verdict == "certified" and self.ordered


@torch.no_grad()
def climb(subject: Subject, report: Report, example: int, time_limit: float | None) -> Rungs:
    """Without a time limit, no MILP is solved."""
    proved = np.fmax(np.broadcast_to(report.proved, report.lp.shape)[example], -math.inf)
    points = [_attack_point(subject, example)]
    lower, upper, attacked = -math.inf, math.inf, _value(subject, example, points[0])
    if time_limit is not None:
        with suppress(exact.SolverError, exact.TooLarge):
            lower, upper, point = _true_minimum(subject, example, proved, points[0], time_limit)
            points.insert(0, point)
    witnesses = (_witness(subject, example, point) for point in points)
    witness = next((found for found in witnesses if found is not None), None)
    is_safe = report.ok and (subject.least(example, proved) > 0 or lower > 0)
    verdict = "violated" if witness is not None else "certified" if is_safe else "unknown"
    dual = subject.least(example, report.dual["crown"][example])
    lp = subject.least(example, report.lp[example])
    return Rungs(dual, lp, lower, upper, attacked, verdict, witness)


def _attack_point(subject: Subject, example: int) -> Tensor:
    if subject.labels is not None:
        one = slice(example, example + 1)
        return attack(subject.graph, subject.ball[one], subject.labels[one])[1]
    goal = subject.goal(example)
    points = torch.cat([*nearest_points(goal, Clock(math.inf), ATTACK_STARTS, ATTACK_STEPS)])
    return goal.shaped(points[goal.distances(points).amin(1).argmin()])


def _value(subject: Subject, example: int, point: Tensor) -> float:
    return subject.least(example, to_numpy(subject.c[example] @ subject.graph(point).flatten()))


def _witness(subject: Subject, example: int, point: Tensor) -> NDArray | None:
    if subject.labels is not None:
        one = slice(example, example + 1)
        broken, rounded = replay(subject.graph, subject.ball[one], subject.labels[one], point)
        return to_numpy(rounded[0]) if broken else None
    found = subject.goal(example).witness(point.flatten(1))
    return None if found is None else np.reshape(found.x, point.shape[1:])


def _true_minimum(
    subject: Subject, example: int, proved: NDArray, point: Tensor, time_limit: float
) -> tuple[float, float, Tensor]:
    """Both ends and the best point. A case is solved only as far as it could hold the minimum."""
    one = slice(example, example + 1)
    case = Case.of(subject.graph, subject.region[one], subject.c[one])
    milp = milp_of(case, tight_bounds(case.graph, case.regions, case.c).intermediate)
    deadline, c = time.monotonic() + time_limit, to_numpy(case.c[0])
    lower, upper = math.inf, _value(subject, example, point)
    for bound, rows in sorted((proved[list(rows)].max(), rows) for rows in subject.cases[example]):
        if not bound > upper:
            seconds = max(deadline - time.monotonic(), 0)
            found = milp.minimise(c[list(rows)], time_limit=seconds, cutoff=upper)
            bound = np.fmax(bound, found.lower)
            if found.upper < upper:
                upper, point = found.upper, point.new_tensor(found.point).view_as(point)
        lower = min(lower, float(bound))
    return lower, upper, point


def ladder_table(examples: list[int], ladder: list[Rungs], with_milp: bool) -> str:
    rows = [
        [
            str(example),
            f"{rungs.dual:.5g}",
            f"{rungs.lp:.5g}",
            *[_minimum(rungs)] * with_milp,
            f"{rungs.attack:.5g}",
            rungs.verdict if rungs.ordered else "OUT OF ORDER",
        ]
        for example, rungs in zip(examples, ladder, strict=True)
    ]
    header = ["example", "crown", "LP", *["true minimum"] * with_milp, "attack", "verdict"]
    return f"The ladder of each example:\n{table(header, rows)}"


def _minimum(rungs: Rungs) -> str:
    lower, upper = rungs.milp_lower, rungs.milp_upper
    closed = math.isfinite(upper) and upper - lower <= TOLERANCE * (1 + abs(upper))
    return f"{upper:.5g}" if closed else f"{lower:.5g} to {upper:.5g}"


def with_ladder(report: Report, ladder: list[Rungs]) -> str:
    """The report's JSON, with the ladder, which has the last word on what is certified."""
    document = json.loads(report.to_json())
    document["ok"] &= all(rungs.ordered for rungs in ladder)
    document["certified"] = [rungs.certified for rungs in ladder]
    document["ladder"] = [{k: v for k, v in asdict(r).items() if k != "witness"} for r in ladder]
    return json.dumps(plain(document), allow_nan=False)
