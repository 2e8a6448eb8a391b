"""Maximising a linear function over a region, in closed form.

Directions have shape (n,) or (rows, n). Every Ball here has p = 1 or 2 and a positive radius, as
`checked_regions` leaves them. A clipped ℓ1 ball is a fractional knapsack (Dantzig 1957).
"""

import numpy as np

from exact.problem.arrays import Array
from exact.problem.regions import Ball, Region


def support(region: Region, direction: Array) -> Array:
    """max of direction·z over the region."""
    return support_term(region, *region_multipliers(region, direction))


def region_multipliers(region: Region, direction: Array) -> tuple[Array, Array, Array]:
    """The split direction = ξ⁺ − ξ⁻ + w that minimises `support_term`; w is the norm's share."""
    if not isinstance(region, Ball):
        w = np.zeros_like(direction)
    elif region.clip is None:
        w = direction
    else:
        gain, room = np.abs(direction), _room(region, direction)
        if region.p == 1:
            limit = _fill_l1(region, gain, room)[1]
        else:
            limit = _price_l2(region, gain, room) * room
        w = np.clip(direction, -limit, limit)
    return np.maximum(direction - w, 0), np.maximum(w - direction, 0), w


def support_term(region: Region, xi_plus: Array, xi_minus: Array, w: Array) -> Array:
    """ξ⁺·upper − ξ⁻·lower + w·centre + ε‖w‖_*: at least (ξ⁺ − ξ⁻ + w)·z all over the region."""
    term = xi_plus @ region.upper - xi_minus @ region.lower
    if isinstance(region, Ball):
        term = term + w @ region.centre + region.eps * np.linalg.norm(w, region.dual_p, axis=-1)
    return np.asarray(term)


def maximiser(region: Region, direction: Array) -> Array:
    """A point of the region that attains `support`."""
    gain, step = np.abs(direction), _room(region, direction)
    if isinstance(region, Ball) and region.p == 1:
        step = _fill_l1(region, gain, step)[0]
    elif isinstance(region, Ball):
        price = _price_l2(region, gain, step)
        step = np.divide(gain, price, out=step, where=gain < price * step)
    return pull_inside(region, region.centre + np.sign(direction) * step)


def pull_inside(region: Region, point: Array) -> Array:
    """The point, moved into the region if rounding or a solver's tolerance left it outside."""
    if isinstance(region, Ball):
        step = np.clip(point, region.lower, region.upper) - region.centre
        length = np.linalg.norm(step, region.p, axis=-1, keepdims=True)
        point = region.centre + step * (region.eps / np.maximum(length, region.eps))
    return np.clip(point, region.lower, region.upper)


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
