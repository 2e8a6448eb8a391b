"""Sets of inputs: boxes, and norm balls that may be clipped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, as_vector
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
        if p not in (1, 2, math.inf):
            raise ValueError(f"the ball's p is {p!r}, expected 1, 2 or math.inf")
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
        object.__setattr__(self, "centre", x)
        object.__setattr__(self, "eps", radius)
        object.__setattr__(self, "p", p)
        object.__setattr__(self, "clip", limits)
        object.__setattr__(self, "lower", np.maximum(sum_down(x, -radius), lo))
        object.__setattr__(self, "upper", np.minimum(sum_up(x, radius), hi))

    @property
    def dual_p(self) -> float:
        """The exponent q of the dual norm: 1/p + 1/q = 1."""
        return {1: math.inf, 2: 2, math.inf: 1}[self.p]


Region = Box | Ball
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


def checked_regions(network: Network, region: Regions) -> dict[str, Region]:
    """One region per input. An ℓ∞ ball, or one of radius 0, becomes a Box."""
    given = by_input(network, region, "region")
    regions: dict[str, Region] = {}
    for name in network.inputs:
        one = given[name]
        if not isinstance(one, Region):
            raise ValueError(f"the region of {name!r} is a {type(one).__name__}, not a Box or Ball")
        as_vector(one.lower, f"the region of {name!r}", network.sizes[name])
        is_box = isinstance(one, Ball) and (one.p == math.inf or one.eps == 0)
        regions[name] = Box(one.lower, one.upper) if is_box else one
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
