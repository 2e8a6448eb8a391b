"""The work behind `dualcheck radius`."""

import json
import math
from functools import partial

from crosscheck.commands.request import Request, Workers
from crosscheck.commands.summaries import radius_document, radius_table
from crosscheck.commands.workers import load_task, spread
from crosscheck.common.limits import require_seconds
from crosscheck.common.progress import progress
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.decide.radius import Radius, find_radii


def run_radius(
    request: Request,
    method: str,
    tolerance: float,
    max_eps: float,
    workers: Workers,
    as_json: bool,
    time_limit: float,
) -> None:
    require_seconds("--time-limit", time_limit)
    for option, value in {"--tolerance": tolerance, "--max-eps": max_eps}.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{option} is {value:g}; give a positive, finite number")
    if request.p == 0:
        tolerance = 1.0  # the radius counts entries
    task = load_task(request, workers, max_eps)
    radii: dict[int, Radius] = {}
    work = partial(
        find_radii, method=method, tolerance=tolerance, max_eps=max_eps, time_limit=time_limit
    )
    with (
        spread(work, request, task, workers) as results,
        progress("Bisecting", len(task.indices), task.notes) as advance,
    ):
        advance(0)
        for found in results:
            radii |= found
            advance(len(found))
    document = radius_document(method, tolerance, max_eps, radii)
    heading = (
        f"{request.network.name}: the certified radii of {len(radii)} example(s), "
        f"to {tolerance:g} {request.ball_words()}"
    )
    show(json.dumps(document) if as_json else f"{heading}\n\n{radius_table(document)}")
    note(OVER_THE_REALS)
