"""Searching a box for the points at which a function is furthest beyond each of its planes.

All outputs are searched at once, each at its own point. Points are (..., size, width).
"""

from collections.abc import Callable

import numpy as np

from exact.problem.arrays import Array
from exact.problem.nonlinear import Function

GRID = 257  # points along a single variable
CORNERS = 256  # all of them up to this number, and otherwise a random choice
INSIDE = 64  # random points of a vector's box
STARTS = 3  # the best of those points, from which each plane's search goes on
ROUNDS = 8  # passes over the coordinates, each with a third of the last one's radius
_STEPS = np.linspace(-1, 1, 7)
# Activations bend near 0, which the grid of a wide box would step over.
_NEAR_ZERO = 8.0
_ELEMENTS = 1 << 22

# From points and the function's values there to a score, for each plane along the first axis.
Score = Callable[[Array, Array, slice], Array]


def highest(layer: Function, lower: Array, upper: Array, planes: int, score: Score) -> Array:
    """The point with the highest score found, for each plane and output: (planes, size, width).

    It scores a grid or a random sample, and refines the best points one coordinate at a time.
    """

    def evaluate(points: Array) -> Array:
        with np.errstate(all="ignore"):
            return layer.apply({layer.source: points.reshape(*points.shape[:-2], -1)})

    points, spacing = _grid(layer, lower, upper) if layer.width == 1 else _scatter(lower, upper)
    values, found = evaluate(points), []
    step = max(1, _ELEMENTS // points.size)
    for some in (slice(first, first + step) for first in range(0, planes, step)):
        scores = score(points[None], values[None], some)
        if layer.width == 1:
            scores = _peaks(scores)
        starts = np.argpartition(-scores, STARTS, axis=1)[:, :STARTS, :, None]
        best = np.take_along_axis(points[None], starts, 1)
        radius = np.take_along_axis(spacing[None], starts, 1)
        for _ in range(ROUNDS):
            for entry in np.flatnonzero((upper > lower).any(0)):
                tried = np.repeat(best[:, :, None], _STEPS.size, 2)
                tried[..., entry] += _STEPS[:, None] * radius[:, :, None, :, entry]
                tried = np.clip(tried, lower, upper)
                best = _best(tried, score(tried, evaluate(tried), some), 2)
            radius = radius / 3
        found.append(_best(best, score(best, evaluate(best), some), 1))
    return np.concatenate(found)


def _best(points: Array, scores: Array, axis: int) -> Array:
    chosen = scores.argmax(axis, keepdims=True)[..., None]
    return np.take_along_axis(points, chosen, axis).squeeze(axis)


def _peaks(scores: Array) -> Array:
    """Only local maxima keep their score, so that the starts are not each other's neighbours."""
    padded = np.pad(scores, [(0, 0), (1, 1), (0, 0)], constant_values=-np.inf)
    return np.where((scores > padded[:, :-2]) & (scores >= padded[:, 2:]), scores, -np.inf)


def _grid(layer: Function, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Points along one variable, and how far from each the next one is."""
    spans = [(lower, upper)]
    if (upper - lower > 2 * _NEAR_ZERO).any():
        spans.append((np.clip(-_NEAR_ZERO, lower, upper), np.clip(_NEAR_ZERO, lower, upper)))
    points = [np.linspace(left, right, GRID) for left, right in spans]
    spacing = [np.broadcast_to((b - a) / (GRID - 1), points[0].shape) for a, b in spans]
    if layer.kinks is not None:
        points.append(layer.kinks[..., None])
        spacing.append(np.zeros_like(points[-1]))
    return np.clip(np.concatenate(points), lower, upper), np.concatenate(spacing)


def _scatter(lower: Array, upper: Array) -> tuple[Array, Array]:
    """Corners, the centre and random points of a vector's box. A search may cross all of it."""
    rng, width = np.random.default_rng(0), lower.shape[-1]
    if 2**width <= CORNERS:
        corners = (np.arange(2**width)[:, None] >> np.arange(width)) % 2 == 1
    else:
        corners = rng.random((CORNERS, width)) < np.linspace(0, 1, CORNERS)[:, None]
    shares = np.concatenate([corners, np.full((1, width), 0.5), rng.random((INSIDE, width))])
    points = np.clip(lower + shares[:, None] * (upper - lower), lower, upper)
    return points, np.broadcast_to(upper - lower, points.shape)
