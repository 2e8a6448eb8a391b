"""Maximising a linear function over a region: in closed form, but for linear conditions.

Directions have shape (n,) or (rows, n). Every Ball here has p = 1 or 2 and a positive radius, as
`checked_regions` leaves them. A clipped ℓ1 ball is a fractional knapsack (Dantzig 1957).
"""

import numpy as np

from exact.problem.arrays import Array
from exact.problem.regions import Ball, Base, Box, Constrained, Region, Substitutions
from exact.problem.rounding import error_bound

# Where conditions leave no interior, a point may break them by this share of their numbers.
_THINNEST = 1e-9


def support(region: Region, direction: Array) -> Array:
    """max of direction·z over the region. The rounding that conditions add is included."""
    if isinstance(region, Constrained):
        lam = condition_multipliers(region, direction)
        extent = np.abs(region.A).sum(1) * getattr(region.region, "eps", 0.0)
        error = error_bound(lam @ (region.units + extent), 4 * sum(region.A.shape) + 8)
        return support(region.region, direction - lam @ region.A) + lam @ region.b + error
    return support_term(region, *region_multipliers(region, direction))


def condition_multipliers(region: Constrained, direction: Array) -> Array:
    """The λ ≥ 0 that minimises λ·b + the support of direction − λA without the conditions."""
    return _constrained_optimum(region, direction)[1]


def region_multipliers(region: Base, direction: Array) -> tuple[Array, Array, Array]:
    """The split direction = ξ⁺ − ξ⁻ + w that minimises `support_term`; w is the norm's share."""
    if isinstance(region, Box):
        w = np.zeros_like(direction)
    elif isinstance(region, Substitutions) or region.clip is None:
        w = direction
    else:
        gain, room = np.abs(direction), _room(region, direction)
        if region.p == 1:
            limit = _fill_l1(region, gain, room)[1]
        else:
            limit = _price_l2(region, gain, room) * room
        w = np.clip(direction, -limit, limit)
    return np.maximum(direction - w, 0), np.maximum(w - direction, 0), w


def support_term(region: Base, xi_plus: Array, xi_minus: Array, w: Array) -> Array:
    """ξ⁺·upper − ξ⁻·lower + w·centre + gain(w): at least (ξ⁺ − ξ⁻ + w)·z all over the region."""
    term = xi_plus @ region.upper - xi_minus @ region.lower
    if not isinstance(region, Box):
        term = term + w @ region.centre + region.gain(w)
    return np.asarray(term)


def maximiser(region: Region, direction: Array) -> Array:
    """A point of the region that attains `support`."""
    if isinstance(region, Constrained):
        return pull_inside(region, _constrained_optimum(region, direction)[0])
    if isinstance(region, Substitutions):
        return region.with_best(region.gains(direction))
    gain, step = np.abs(direction), _room(region, direction)
    if isinstance(region, Ball) and region.p == 1:
        step = _fill_l1(region, gain, step)[0]
    elif isinstance(region, Ball):
        price = _price_l2(region, gain, step)
        step = np.divide(gain, price, out=step, where=gain < price * step)
    return pull_inside(region, region.centre + np.sign(direction) * step)


def pull_inside(region: Region, point: Array) -> Array:
    """The point, moved into the region if rounding or a solver's tolerance left it outside.

    A mixture of substitutes becomes the nearest point that has whole words.
    """
    if isinstance(region, Substitutions):
        words = point.reshape(*point.shape[:-1], len(region.options), 1, -1)
        distances = np.linalg.norm(words - region.options, axis=-1)
        return region.with_best(distances[..., :1] - distances)
    if isinstance(region, Constrained):
        from exact.problem.conditions import deepest  # only these regions need a solver

        inner = deepest(region)
        step = pull_inside(region.region, point) - inner
        room = np.maximum(region.b - region.A @ inner, _THINNEST * region.units)
        share = (room / np.maximum(step @ region.A.T, room)).min(-1, keepdims=True)
        return pull_inside(region.region, inner + share * step)
    if isinstance(region, Ball):
        step = np.clip(point, region.lower, region.upper) - region.centre
        length = np.linalg.norm(step, region.p, axis=-1, keepdims=True)
        point = region.centre + step * (region.eps / np.maximum(length, region.eps))
    return np.clip(point, region.lower, region.upper)


def _constrained_optimum(region: Constrained, direction: Array) -> tuple[Array, Array]:
    """The maximisers and λ. A row needs no solver if its best point keeps to the conditions."""
    from exact.problem.conditions import optimum

    rows = np.atleast_2d(direction)
    points, lam = maximiser(region.region, rows), np.zeros((len(rows), region.b.size))
    cut = (points @ region.A.T > region.b).any(1) & rows.any(1) & np.isfinite(rows).all(1)
    if cut.any():
        points[cut], lam[cut] = optimum(region, rows[cut])
    return points.reshape(direction.shape), lam.reshape(*direction.shape[:-1], -1)


def _room(region: Region, direction: Array) -> Array:
    """How far each coordinate can move from the centre along its own sign."""
    return np.where(direction > 0, region.upper - region.centre, region.centre - region.lower)


def _fill_l1(ball: Ball, gain: Array, room: Array) -> tuple[Array, Array]:
    """Spend ε on the largest gains first. Returns the steps, and the gain at which ε runs out."""
    order = np.argsort(-gain, axis=-1)
    gain, room = np.take_along_axis(gain, order, -1), np.take_along_axis(room, order, -1)
    spent = np.cumsum(room, axis=-1)
    step = np.empty_like(gain)
    np.put_along_axis(step, order, np.clip(ball.eps - (spent - room), 0, room), -1)
    return step, np.where(spent >= ball.eps, gain, 0).max(axis=-1, keepdims=True)


def _price_l2(ball: Ball, gain: Array, room: Array) -> Array:
    """The least t ≥ 0 with ‖min(gain/t, room)‖₂ ≤ ε.

    As t falls, coordinates run out of room in the order of room/gain. With the first k of them
    stopped, t² = Σ_{j≥k} gain² / (ε² − Σ_{j<k} room²), and the right k gives the least value.
    """
    order = np.argsort(np.divide(room, gain, out=np.full_like(gain, np.inf), where=gain > 0), -1)
    gain, room = np.take_along_axis(gain, order, -1), np.take_along_axis(room, order, -1)
    none = np.zeros_like(gain[..., :1])
    moving = np.cumsum(np.concatenate([gain, none], -1)[..., ::-1] ** 2, axis=-1)[..., ::-1]
    budget = ball.eps**2 - np.cumsum(np.concatenate([none, room], -1) ** 2, axis=-1)
    squares = np.divide(moving, budget, out=np.full_like(moving, np.inf), where=budget > 0)
    return np.sqrt(squares.min(axis=-1, keepdims=True))
