"""Moves a point that keeps to a query's constraints but for rounding to one that does exactly."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import torch

from crosscheck.vnnlib import Condition, Region
from crosscheck.vnnlib.numbers import Array

RETREATS = 0, 1e-5, 1e-3, 1e-1  # as shares of the way to the region's deepest point
GRID_BITS = 14  # so few that sums of such numbers are floats, and are printed in full
NEIGHBOURS = 8  # that are tried on the grid, since 3·x₀ = 1 − x₁ suits only some x₁

Formula = dict[int | None, Fraction]  # by input, with the constant under None


def exact_point(box: Region, point: Array, deepest: Array, dtype: torch.dtype) -> Array:
    """A point nearby with values of `dtype` that the region contains, or else the point itself."""
    constraints = [box.on_inputs[k] for k in box.constraints]
    for candidate in _candidates(box, constraints, point, deepest, dtype):
        rounded = torch.tensor(candidate, device="cpu").to(dtype).double().numpy()
        # Where the box holds no such value, the input keeps its own.
        candidate = np.where((box.inner[0] <= rounded) & (rounded <= box.inner[1]), rounded, point)
        if box.contains(candidate.tolist()):
            return candidate
    return point


def _candidates(
    box: Region, constraints: Sequence[Condition], point: Array, deepest: Array, dtype: torch.dtype
) -> Iterator[Array]:
    yield point
    linked = sorted({position for one in constraints for position, _ in one.terms})
    bits = min(GRID_BITS, -round(math.log2(torch.finfo(dtype).eps)) - 2)
    step = 2.0 ** (math.frexp(abs(point[linked]).max())[1] - bits)
    lower, upper = box.inner[:, linked]
    lowest, highest = np.ceil(lower / step), np.floor(upper / step)
    room = np.minimum(point - box.inner[0], box.inner[1] - point) / step
    solved, random = _solved(constraints, room), np.random.default_rng(0)
    for share, turn in itertools.product(RETREATS, range(NEIGHBOURS if solved else 1)):
        moved = point + share * (deepest - point)
        if not solved:
            yield moved.copy()
        nearest = (moved[linked] / step).round() + random.integers(-turn, turn + 1, len(linked))
        on_grid = step * nearest.clip(lowest, highest)
        moved[linked] = np.where(lowest <= highest, on_grid, point[linked])
        for position, formula in reversed(solved.items()):
            terms = (f if at is None else f * Fraction(moved[at]) for at, f in formula.items())
            moved[position] = max(-1e300, min(1e300, sum(terms)))
        yield moved


def _solved(constraints: Sequence[Condition], room: Array) -> dict[int, Formula]:
    """For each equality, one input as a formula of the free ones and of those solved later."""
    closed = {(one.terms, one.constant) for one in constraints if not one.strict}
    solved: dict[int, Formula] = {}
    for terms, constant, _ in constraints:
        if terms[0][1] < 0 or (tuple((at, -f) for at, f in terms), -constant) not in closed:
            continue
        zero: Formula = {None: constant, **{at: Fraction(f) for at, f in terms}}
        for position, formula in solved.items():
            if factor := zero.pop(position, 0):
                zero |= {at: zero.get(at, 0) + factor * f for at, f in formula.items()}
        if free := [at for at, f in zero.items() if at is not None and f]:
            # The input must have room to move, and the least factor is the likeliest divisor.
            chosen = min(free, key=lambda at: (room[at] < len(free), abs(zero[at]), -room[at]))
            divisor = zero.pop(chosen)
            solved[chosen] = {at: -f / divisor for at, f in zero.items()}
    return solved
