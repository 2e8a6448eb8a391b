"""Tightening an LP towards the convex hulls of its curves, by cutting planes (Kelley, 1960).

A box that was found with freely chosen tangents can be tighter than the LP of the listed planes
allows. Whatever those tangents were, the LP of the hulls proves it.
"""

from contextlib import suppress

import numpy as np

from exact.audit.planes import violation_of
from exact.lp.reduced import minimiser
from exact.lp.solution import Solution
from exact.problem.arrays import Array
from exact.problem.errors import SolverError, TooLarge
from exact.problem.hull import Hull
from exact.problem.nonlinear import Function
from exact.problem.relaxation import Relaxation

# A round cuts the distance to a smooth hull to about a quarter.
_ROUNDS = 30
# A point this near to the hull, as a share of its neuron's unit, is on it for a solver.
_ON_THE_HULL = 1e-10
# Each step of the search for a slope narrows its range to two of the cells between these points.
_SHARES = np.linspace(0, 1, 17)[:, None]
_SEARCH_STEPS = 10


def refined(relaxation: Relaxation, solution: Solution, target: float) -> Solution:
    """Add the tangents that cut off the minimiser and solve again, until the target is reached.

    The new lines are claims, like the listed ones. If one is violated, nothing is gained.
    """
    best, best_lp = solution, relaxation
    latest, lp = solution, relaxation
    lines: dict[str, Array] = {}
    with suppress(SolverError, TooLarge):
        for _ in range(_ROUNDS):
            if best.value >= target or not (cuts := _cuts(lp, latest)):
                break
            for name, slopes in cuts.items():
                lines[name] = np.concatenate([lines[name], slopes], 1) if name in lines else slopes
            lp = relaxation.with_lines(lines)
            latest = minimiser(lp)(solution.c)
            if latest.value > best.value:
                best, best_lp = latest, lp
    for name, hull in best_lp.hulls.items():
        is_extended = hull is not relaxation.hulls[name]
        if is_extended and violation_of(best_lp.network, best_lp.regions, name, hull):
            return solution
    return best


def _cuts(relaxation: Relaxation, solution: Solution) -> dict[str, Array]:
    """The slopes of the hull's lines at the minimiser, for each curve whose hull it is outside."""
    cuts = {}
    for name, curve in relaxation.network.curves.items():
        z, y = solution.activations[curve.source], solution.activations[name]
        slopes, (below, above) = _hull_lines(curve, relaxation.hulls[name], z)
        outside = np.maximum(below - y, y - above)
        if (outside > _ON_THE_HULL * relaxation.row_unit(name)).any():
            cuts[name] = slopes[:, None]
    return cuts


@np.errstate(all="ignore")
def _hull_lines(curve: Function, hull: Hull, z: Array) -> tuple[Array, Array]:
    """The slopes and the heights of the highest lower line and the lowest upper line at z.

    Both are (2, size). A lower line's height is concave in its slope, so a grid can zoom in on it.
    """
    assert curve.offsets is not None
    lower, upper = hull.lower.ravel(), hull.upper.ravel()
    # The hull's slopes are among f's own, which the listed lines and some secants roughly span.
    points = lower + _SHARES * (upper - lower)
    secants = np.diff(curve.apply({curve.source: points}), axis=0) / np.diff(points, axis=0)
    known = np.concatenate([hull.slopes[..., 0], np.where(np.isfinite(secants), secants, np.nan)])
    least, most = np.nanmin(known, 0), np.nanmax(known, 0)

    slopes, heights = np.empty((2, 2, curve.size))
    for side, sign in enumerate((1, -1)):
        centre, radius = (least + most) / 2, 1.5 * (most - least)
        for _ in range(_SEARCH_STEPS):
            tried = centre + (2 * _SHARES - 1) * radius
            reached = tried * z + curve.offsets(tried, lower, upper)[side]
            best = np.nan_to_num(sign * reached, nan=-np.inf).argmax(0), np.arange(curve.size)
            centre, radius = tried[best], 2 * radius / (len(_SHARES) - 1)
        slopes[side], heights[side] = centre, reached[best]
    return slopes, heights
