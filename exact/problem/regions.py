"""Sets of inputs: boxes, norm balls that may be clipped, their cuts, and substitutions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, as_vector, positive
from exact.problem.network import Network, by_input
from exact.problem.rounding import sum_down, sum_up


@dataclass(frozen=True, eq=False, init=False)
class Box:
    """lower ≤ z ≤ upper, both finite and of shape (n,): an input region, or a layer's bounds."""

    lower: Array
    upper: Array

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        l = as_vector(lower, "the box's lower bound")
        u = as_vector(upper, "the box's upper bound", l.size)
        if (l > u).any():
            index = (l - u).argmax()
            raise ValueError(
                f"the box is reversed at index {index}: lower {l[index]} > upper {u[index]}"
            )
        object.__setattr__(self, "lower", l)
        object.__setattr__(self, "upper", u)

    @property
    def centre(self) -> Array:
        return (self.lower + self.upper) / 2


@dataclass(frozen=True, eq=False, init=False)
class Ball:
    """‖z − centre‖_p ≤ eps, within clip = (lo, hi) if given. `lower` and `upper` enclose it.

    lo and hi are scalars or vectors and may be infinite. For p = ∞, eps may be a vector too.
    For p = 0, at most eps entries change, and the clip must be finite.
    """

    centre: Array
    eps: Array
    p: float
    clip: tuple[Array, Array] | None
    lower: Array
    upper: Array

    def __init__(
        self,
        centre: ArrayLike,
        eps: ArrayLike,
        p: float = math.inf,
        clip: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        x = as_vector(centre, "the ball's centre")
        if p not in (0, 1, 2, math.inf):
            raise ValueError(f"the ball's p is {p!r}, expected 0, 1, 2 or math.inf")
        radius = np.array(eps, dtype=np.float64)
        if radius.ndim > 0 and (p != math.inf or radius.shape != x.shape):
            raise ValueError(
                f"the ball's eps has shape {radius.shape}, expected a scalar "
                f"(or {x.shape} when p is math.inf)"
            )
        if not (np.isfinite(radius) & (radius >= 0)).all():
            raise ValueError("the ball's eps is negative, NaN or infinite")
        limits = None if clip is None else _checked_clip(clip, x)
        lo, hi = limits or (-math.inf, math.inf)
        reach = radius
        if p == 0:
            if not (np.isfinite(lo) & np.isfinite(hi)).all():
                raise ValueError("an ℓ0 ball needs a finite clip")
            reach = np.where(radius < 1, 0, math.inf)
        object.__setattr__(self, "centre", x)
        object.__setattr__(self, "eps", radius)
        object.__setattr__(self, "p", p)
        object.__setattr__(self, "clip", limits)
        object.__setattr__(self, "lower", np.maximum(sum_down(x, -reach), lo))
        object.__setattr__(self, "upper", np.minimum(sum_up(x, reach), hi))

    @property
    def dual_p(self) -> float:
        """The exponent q of the dual norm: 1/p + 1/q = 1."""
        return {1: math.inf, 2: 2, math.inf: 1}[self.p]

    def gain(self, w: Array) -> Array:
        """The most that w·(z − centre) can be, without the clip."""
        return np.asarray(self.eps * np.linalg.norm(w, self.dual_p, axis=-1))

    def excess(self, step: Array) -> float:
        """How far centre + step lies outside, without the clip."""
        return float(np.maximum(np.linalg.norm(step, self.p) - self.eps, 0))


@dataclass(frozen=True, eq=False, init=False)
class Substitutions:
    """At most `budget` rows of `words` (positions, width) are replaced by one of their options.

    options: (positions, count, width). The LP is over the convex hull, z = centre + moves @ shares
    with shares ≥ 0 and limits @ shares ≤ 1.
    """

    centre: Array
    options: Array
    budget: int
    lower: Array
    upper: Array

    def __init__(self, words: ArrayLike, options: ArrayLike, budget: int | None = None) -> None:
        x, others = np.array(words, dtype=np.float64), np.array(options, dtype=np.float64)
        if x.ndim != 2 or others.ndim != 3 or others.shape[::2] != x.shape:
            raise ValueError(
                f"the words have shape {x.shape} and their options {others.shape}, "
                "expected (positions, width) and (positions, count, width)"
            )
        if budget is not None and not budget >= 0:
            raise ValueError(f"the budget is {budget}, expected at least 0")
        # Each position's own word comes first among its options.
        every = np.concatenate([x[:, None], others], 1)
        as_vector(every.ravel(), "a word or an option")
        most = int(min(len(x), math.inf if budget is None else budget))
        reached = every if most else every[:, :1]
        object.__setattr__(self, "centre", x.ravel())
        object.__setattr__(self, "options", every)
        object.__setattr__(self, "budget", most)
        object.__setattr__(self, "lower", reached.min(1).ravel())
        object.__setattr__(self, "upper", reached.max(1).ravel())

    @cached_property
    def moves(self) -> sp.csr_array:
        return sp.csr_array(sp.block_diag([(own - own[0]).T for own in self.options]))

    @cached_property
    def limits(self) -> sp.csr_array:
        positions, count, _ = self.options.shape
        each = sp.kron(sp.eye_array(positions), np.ones((1, count)))
        return sp.csr_array(sp.vstack([each, np.full((1, positions * count), 1 / self.budget)]))

    def gains(self, w: Array) -> Array:
        """w·(option − word), as (..., positions, options)."""
        return (self.moves.T @ w.T).T.reshape(*w.shape[:-1], *self.options.shape[:2])

    def gain(self, w: Array) -> Array:
        """The most that w·(z − centre) can be."""
        return np.sort(self.gains(w).max(-1))[..., -self.budget :].sum(-1)

    def excess(self, step: Array) -> float:
        """The distance of centre + step from the convex hull, by least squares over its shares."""
        from scipy.optimize import nnls  # imported here since it is slow to load

        if not (step.any() and np.isfinite(step).all()):
            return float(np.abs(step).max())
        steps = step.reshape(len(self.options), -1)
        moved = steps.any(1)
        part = Substitutions(self.options[moved, 0], self.options[moved, 1:], self.budget)
        unit = (self.upper - self.lower).max()
        slacks = sp.eye_array(part.limits.shape[0])
        matrix = sp.block_array([[part.moves, None], [unit * part.limits, unit * slacks]])
        target = np.append(steps[moved], np.full(slacks.shape[0], unit))
        return float(nnls(matrix.toarray(), target)[1])

    def with_best(self, scores: Array) -> Array:
        """The point whose options score most, given a score for each that is 0 for its own word."""
        ranks = np.argsort(np.argsort(-scores.max(-1)))
        chosen = np.where(ranks < self.budget, scores.argmax(-1), 0)
        return self.options[np.arange(len(self.options)), chosen].reshape(*scores.shape[:-2], -1)


@dataclass(frozen=True, eq=False, init=False)
class Constrained:
    """The points of a box or a ball with A @ z ≤ b. Its centre and its ends are `region`'s."""

    region: Box | Ball
    A: Array
    b: Array
    centre: Array
    lower: Array
    upper: Array

    def __init__(self, region: Box | Ball, A: ArrayLike, b: ArrayLike) -> None:
        if not isinstance(region, Box | Ball) or getattr(region, "p", None) == 0:
            raise ValueError("conditions need a Box, or a Ball with p = 1, 2 or math.inf")
        matrix, limits = np.array(A, dtype=np.float64), as_vector(b, "b")
        if matrix.shape != (limits.size, region.lower.size):
            raise ValueError(
                f"A has shape {matrix.shape}, expected {(limits.size, region.lower.size)}"
            )
        as_vector(matrix.ravel(), "A")
        base = _simplest(region)
        object.__setattr__(self, "region", base)
        object.__setattr__(self, "A", matrix)
        object.__setattr__(self, "b", limits)
        for name in ("centre", "lower", "upper"):
            object.__setattr__(self, name, getattr(base, name))

    @cached_property
    def units(self) -> Array:
        """The size of the numbers in each condition."""
        return positive(np.abs(self.A) @ np.maximum(-self.lower, self.upper) + np.abs(self.b))


Base = Box | Ball | Substitutions
Region = Base | Constrained
Regions = Region | Mapping[str, Region]


def _checked_clip(clip: tuple[ArrayLike, ArrayLike], centre: Array) -> tuple[Array, Array]:
    if len(clip) != 2:
        raise ValueError(f"the ball's clip has {len(clip)} entries, expected (lo, hi)")
    lo, hi = (
        as_vector(
            np.full(centre.size, end) if np.ndim(end) == 0 else end,
            "the ball's clip",
            centre.size,
            finite=False,
        )
        for end in clip
    )
    if not (lo <= hi).all():
        raise ValueError("the ball's clip is reversed or NaN")
    outside = (centre < lo) | (centre > hi)
    if outside.any():
        raise ValueError(f"the ball's centre is outside its clip at index {outside.argmax()}")
    return lo, hi


def base_of(region: Region) -> Base:
    """The region without its linear conditions."""
    return region.region if isinstance(region, Constrained) else region


def _simplest(region: Region) -> Region:
    """An ℓ∞ ball or a single point becomes a Box, and an ℓ0 ball the substitution of its ends."""
    if isinstance(region, Constrained):
        return region if region.b.size else region.region
    is_cube = isinstance(region, Ball) and region.p == math.inf
    if is_cube or (region.lower == region.upper).all():
        return Box(region.lower, region.upper)
    if isinstance(region, Ball) and region.p == 0:
        ends = np.stack([region.lower, region.upper], 1)[..., None]
        return Substitutions(region.centre[:, None], ends, int(region.eps))
    return region


def checked_regions(network: Network, region: Regions) -> dict[str, Region]:
    """One region per input, each in its simplest form."""
    given = by_input(network, region, "region")
    regions: dict[str, Region] = {}
    for name in network.inputs:
        one = given[name]
        if not isinstance(one, Region):
            raise ValueError(f"the region of {name!r} is a {type(one).__name__}, not a Box or Ball")
        as_vector(one.lower, f"the region of {name!r}", network.sizes[name])
        regions[name] = _simplest(one)
    return regions


def checked_boxes(network: Network, boxes: Mapping[str, Box]) -> dict[str, Box]:
    """The boxes in graph order, each on a layer of its own size."""
    for name, box in boxes.items():
        if name not in network.layers:
            raise ValueError(f"there is a box for {name!r}, which is not a layer")
        if not isinstance(box, Box):
            raise ValueError(f"the box of {name!r} is a {type(box).__name__}, not a Box")
        as_vector(box.lower, f"the box of {name!r}", network.sizes[name])
    return {name: boxes[name] for name in network.layers if name in boxes}
