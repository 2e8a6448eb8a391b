"""The last stage of `certify --method milp`: the MILP of each margin that the LP leaves open."""

import math
import time
from contextlib import suppress

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import to_numpy
from crosscheck.bridge.tight_boxes import milp_of, tight_bounds


@torch.no_grad()
def search_margins(
    graph: fastdual.Graph, ball: fastdual.Ball, c: Tensor, time_limit: float
) -> tuple[Tensor, Tensor]:
    """For each example, a proved lower bound on the least margin, and the worst point found.

    A solver's failure, a box that has overflowed or a MILP that is too large leaves the LP's bound.
    """
    lower, points = torch.full_like(c[:, :, 0], -math.inf), ball.x.clamp(*ball.hull())
    with suppress(exact.TooLarge):
        case = Case.of(graph, ball, c)
        for index in range(len(case)):
            one = case[index : index + 1]
            bounds = tight_bounds(graph, one.regions, one.c)
            lower[index] = bounds.lower[0]
            with suppress(exact.SolverError, exact.TooLarge):
                _search(one, bounds, time_limit, lower[index], points[index])
    return lower.amin(1), points


def _search(
    case: Case, bounds: fastdual.Bounds, time_limit: float, lower: Tensor, point: Tensor
) -> None:
    """Raises `lower` and moves `point` in place, so that a failure loses nothing."""
    open_margins = [k for k in lower.argsort().tolist() if not lower[k] > 0]
    if not open_margins:
        return
    milp, deadline = milp_of(case, bounds.intermediate), time.monotonic() + time_limit
    for margin in open_margins:
        seconds = max(deadline - time.monotonic(), 0)
        optimum = milp.minimise(to_numpy(case.c[0, margin]), time_limit=seconds, sign_only=True)
        lower[margin] = max(float(lower[margin]), optimum.lower)
        if optimum.upper < 0:
            point.copy_(point.new_tensor(optimum.point).view_as(point))
            return
