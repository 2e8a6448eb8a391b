"""The input regions that users build, checked when they are made: the contract, boxes and balls."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fastdual.graph.interval import Interval, enclosing, rounded_towards
from fastdual.graph.tensors import per_example
from fastdual.regions.arguments import batch_fault, broadcasts, is_number, require, require_batch
from fastdual.regions.support import BallSupport, BoxSupport, Support, box_support

# The shares of the way to its deepest point by which a point is moved, until it stays in a region.
RETREATS = 1e-12, 1e-9, 1e-6, 1e-4, 1e-2


class Region(ABC):
    """A set of inputs for each example of a batch. Points have the shape (batch, *shape)."""

    @abstractmethod
    def __getitem__(self, examples: slice | Tensor) -> Self: ...

    @abstractmethod
    def to(self, dtype: torch.dtype) -> Self: ...

    @property
    @abstractmethod
    def anchor(self) -> Tensor:
        """A tensor with the region's shape, dtype and device."""

    @property
    def centre(self) -> Tensor:
        """The unperturbed input."""
        return self.anchor

    @abstractmethod
    def hull(self) -> tuple[Tensor, Tensor]:
        """A box around the region."""

    def outward_hull(self) -> tuple[Tensor, Tensor]:
        """One that holds it over the reals."""
        return self.hull()

    @abstractmethod
    def support(self, outward: bool = False) -> Support:
        """If `outward`, it holds the region over the reals."""

    def in_float32(self) -> Region | None:
        """A region in float32 that holds this one and little more, if there is one."""
        return None

    def contains(self, points: Tensor) -> Tensor:
        """(batch,), for points in float64."""
        lower, upper = self.hull()
        return ((lower <= points) & (points <= upper)).flatten(1).all(1)

    def deepest(self) -> Tensor:
        """A point that is far from the boundary."""
        return self.centre

    def rounding_box(self, points: Tensor) -> Interval:
        """Where points that are in the region, but for rounding, may be rounded to."""
        return Interval(*self.hull())

    def rounded(self, points: Tensor, dtype: torch.dtype, limits: Interval) -> Tensor:
        """Float64 points near these and within `limits`, in the region if that can be had.

        An entry has a value of `dtype`, unless the region leaves it none.
        """

        def attempt(moved: Tensor) -> Tensor:
            return _rounded_within(moved, limits.intersect(self.rounding_box(moved)), dtype)

        found = attempt(points)
        for share in RETREATS:
            if (inside := self.contains(found)).all():
                break
            again = attempt(points.lerp(self.deepest().double(), share))
            found = found.where(per_example(inside, points.shape[1:]), again)
        return found


@dataclass(frozen=True, eq=False)
class Box(Region):
    """lower ≤ x ≤ upper, both of shape (batch, *shape)."""

    lower: Tensor
    upper: Tensor

    def __post_init__(self) -> None:
        require_batch(self.lower, "the input box's lower end")
        require_batch(self.upper, "the input box's upper end")
        if self.lower.shape != self.upper.shape or self.lower.dtype != self.upper.dtype:
            raise ValueError(
                f"the input box's ends differ: {tuple(self.lower.shape)} {self.lower.dtype} and "
                f"{tuple(self.upper.shape)} {self.upper.dtype}; give both one shape and dtype"
            )
        require(self.lower <= self.upper, "the input box is reversed", "give lower ≤ upper")

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.lower, self.upper))

    def __getitem__(self, examples: slice | Tensor) -> Box:
        return Box(self.lower[examples], self.upper[examples])

    def to(self, dtype: torch.dtype) -> Box:
        return Box(self.lower.to(dtype), self.upper.to(dtype))

    @property
    def anchor(self) -> Tensor:
        return self.lower

    @property
    def centre(self) -> Tensor:
        return self.lower / 2 + self.upper / 2

    def hull(self) -> tuple[Tensor, Tensor]:
        return self.lower, self.upper

    def support(self, outward: bool = False) -> Support:
        return box_support(self.lower, self.upper)

    def in_float32(self) -> Box | None:
        return _float32_box(*self)


@dataclass(frozen=True, eq=False)
class Ball(Region):
    """‖z − x‖_p ≤ eps around each example of x (batch, *shape), for p = ∞, 2, 1 or 0.

    A 1-D `eps` is per example; one of x's rank is per coordinate (p = ∞ only). `clip` intersects
    the ball with a box whose two ends are numbers, or tensors that broadcast to x. With p = 0,
    at most `eps` entries change, each to any value within `clip`.
    """

    x: Tensor
    eps: float | Tensor
    p: float = math.inf
    clip: tuple[float | Tensor, float | Tensor] | None = None

    def __post_init__(self) -> None:
        if self._is_plainly_valid():
            return
        require_batch(self.x, "the input x")
        if self.p not in (0, 1, 2, math.inf):
            raise ValueError(f"the input ball has p = {self.p!r}; choose math.inf, 2, 1 or 0")
        eps = self.radius()
        require(eps.isfinite() & (eps >= 0), "eps is negative or not finite", "give eps ≥ 0")
        if self.clip is not None:
            low, high = self.limits()
            require(low <= high, "clip is reversed or NaN", "give (low, high) with low ≤ high")
            require(
                self._meets(low, high),
                "the input x lies outside clip",
                "scale the data to that range, or change clip",
            )
        if self.p == 0 and not all(end.isfinite().all() for end in self.limits()):
            raise ValueError("an l-0 ball is unbounded without a finite clip; give one, as (0, 1)")

    @property
    def _is_given_by_numbers(self) -> bool:
        """Whether eps and clip are Python's numbers, which an op takes with no tensor made."""
        values = self.eps, *(() if self.clip is None else self.clip)
        return self.p != 0 and all(is_number(value, self.x.dtype) for value in values)

    def _is_plainly_valid(self) -> bool:
        """Whether x's two extremes show the ball to be valid, which takes only one wait."""
        if self.p not in (1, 2, math.inf) or batch_fault(self.x) or not self._is_given_by_numbers:
            return False
        low, high = (-math.inf, math.inf) if self.clip is None else self.clip
        ends = self.x.detach().aminmax()
        least, most = map(float, ends) if self.x.is_cpu else torch.stack(ends).tolist()
        return bool(self.eps >= 0 and low <= least <= most <= high and math.isfinite(most - least))

    def __getitem__(self, examples: slice | Tensor) -> Ball:
        low, high = (end.expand_as(self.x)[examples] if end.dim() else end for end in self.limits())
        clip = None if self.clip is None else (low, high)
        return Ball(self.x[examples], self.radius()[examples], self.p, clip)

    def to(self, dtype: torch.dtype) -> Ball:
        # An ℓ0 ball cannot be without a clip, and meets one where an ℓ1 ball does.
        ball = Ball(self.x.to(dtype), self.eps, self.p or 1)
        if self.clip is None:
            return ball
        # An x on the clip's edge in one dtype can be a rounding outside it in another.
        low, high = map(ball._like_x, self.clip)
        if not ball._meets(low, high).all():
            low, high = low.minimum(ball.x + ball._leeway()), high.maximum(ball.x - ball._leeway())
        return Ball(ball.x, self.eps, self.p, (low, high))

    @property
    def anchor(self) -> Tensor:
        return self.x

    def radius(self) -> Tensor:
        """eps as a tensor of x's rank, with a full batch axis."""
        x, eps = self.x, self._like_x(self.eps)
        if eps.dim() == 0:
            return eps.expand(x.shape[0], *[1] * (x.dim() - 1))
        if eps.dim() == 1 and len(eps) in (1, len(x)):
            return eps.expand(len(x)).reshape(len(x), *[1] * (x.dim() - 1))
        if eps.dim() != x.dim() or not broadcasts(eps, x.shape):
            raise ValueError(
                f"eps has shape {tuple(eps.shape)} and the input x {tuple(x.shape)}; give one "
                "number, one for each example, or a tensor of x's rank"
            )
        if self.p != math.inf and eps.shape[1:].numel() > 1:
            raise ValueError("eps per coordinate needs p = math.inf; give one eps for each example")
        return eps.expand(len(x), *eps.shape[1:])

    def limits(self) -> tuple[Tensor, Tensor]:
        """The two ends of clip as tensors; infinite if there is none."""
        low, high = map(self._like_x, (-math.inf, math.inf) if self.clip is None else self.clip)
        if not (broadcasts(low, self.x.shape) and broadcasts(high, self.x.shape)):
            raise ValueError(f"clip does not broadcast to the input's shape {tuple(self.x.shape)}")
        return low, high

    def hull(self) -> tuple[Tensor, Tensor]:
        """The smallest box around the region."""
        if self._is_given_by_numbers and self.clip is not None:
            return (self.x - self.eps).clamp(min=self.clip[0]), (self.x + self.eps).clamp(
                max=self.clip[1]
            )
        eps = self._reach_of_entries()
        if self.clip is None:
            return self.x - eps, self.x + eps
        low, high = self.limits()
        return (self.x - eps).clamp(min=low), (self.x + eps).clamp(max=high)

    def rounded_outward(self) -> Ball:
        """A ball that holds this one over the reals, and whose numbers are all in x's dtype."""
        clip = None if self.clip is None else enclosing(*self.clip, self.x)
        return Ball(self.x, rounded_towards(math.inf, self.eps, self.x), self.p, clip)

    def outward_hull(self) -> tuple[Tensor, Tensor]:
        """`hull`, widened by the one rounding of x ± eps."""
        if self.p == 0:
            return self.hull()
        eps, (low, high) = self.radius(), self.limits()
        share = torch.finfo(eps.dtype).eps * eps.detach().sign()
        lower, upper = self.x - eps, self.x + eps
        lower, upper = lower - share * lower.abs(), upper + share * upper.abs()
        return lower.maximum(low), upper.minimum(high)

    def support(self, outward: bool = False) -> Support:
        ball = self.rounded_outward() if outward else self
        ends = None
        if ball.clip is not None:
            ends = Interval(*(ball.outward_hull() if outward else ball.hull()))
            if ball.p == math.inf:
                return box_support(*ends)
        x, eps = ball.x, ball.radius().expand_as(ball.x)
        if ball.p == math.inf:
            return BoxSupport(x, eps)
        (low, high), most = ball.limits(), ball._reach_of_entries()
        below, above = torch.minimum(x - low, most), torch.minimum(high - x, most)
        return BallSupport(x, below, above, eps.floor() if ball.p == 0 else eps, ball.p, ends)

    def in_float32(self) -> Region | None:
        box = _float32_box(*self.outward_hull())
        if box is None or self.p == math.inf:
            return box
        # The ball grows by the ℓ1 distance that its centre has moved, which is at least the ℓ2 one.
        x = self.x.float()
        moved = (self.x - x).abs().flatten(1).sum(1)
        if self.p == 0:
            return None if moved.any() else Ball(x, self.eps, 0, self.clip)
        eps = (self.radius().flatten() + 2 * moved).nextafter(moved.new_tensor(math.inf))
        return Ball(x, eps, self.p, self.clip) if _fits_float32(eps) else None

    def contains(self, points: Tensor) -> Tensor:
        inside = super().contains(points)
        if self.p == math.inf:
            return inside
        step = (points - self.x).flatten(1)
        rounding = (step.shape[1] + 2) * torch.finfo(step.dtype).eps if self.p else 0.0
        length = torch.linalg.vector_norm(step, self.p, dim=1) * (1 + rounding)
        return inside & (length <= self.radius().flatten())

    def rounding_box(self, points: Tensor) -> Interval:
        """In a ball that is not a box, an entry may only move towards the centre."""
        hull = Interval(*self.hull())
        return hull if self.p == math.inf else hull.intersect(Interval(self.x, points).sorted())

    def _reach_of_entries(self) -> Tensor:
        """How far any one entry may move, before the clip."""
        eps = self.radius()
        return torch.zeros_like(eps).masked_fill(eps >= 1, math.inf) if self.p == 0 else eps

    def _meets(self, low: Tensor, high: Tensor) -> Tensor:
        """Where the ball reaches into these limits."""
        least, most = self.x.detach().aminmax()
        # The two extremes usually settle it, with no temporary as large as x.
        if inside := (least >= low.max()) & (most <= high.min()):
            return inside
        return (self.x + self._leeway() >= low) & (self.x - self._leeway() <= high)

    def _leeway(self) -> Tensor | float:
        """How far x may lie outside clip. Only an ℓ∞ ball, which is a box, can be centred anew."""
        return self.radius() if self.p == math.inf else 0.0

    def _like_x(self, value: float | Tensor) -> Tensor:
        if value is None or isinstance(value, str):
            raise ValueError(
                f"eps or an end of clip is {value!r}; give a number, math.inf for no end"
            )
        # A fill needs no copy from the host, but refuses a number that the dtype cannot hold.
        if is_number(value, self.x.dtype):
            return torch.full((), float(value), dtype=self.x.dtype, device=self.x.device)
        return torch.as_tensor(value, dtype=self.x.dtype, device=self.x.device)


Regions = Region | Tensor | tuple[Region | Tensor, ...] | Mapping[str, Region | Tensor]


def as_regions(given: Regions) -> tuple[Region, ...]:
    """One region for each floating-point input of a model. A tensor stands for a fixed input."""
    entries = _entries(given)
    if not entries or not all(isinstance(entry, Region | Tensor) for entry in entries):
        raise ValueError("each input needs a region: a Ball, a Box, or a tensor to hold it fixed")
    if not any(isinstance(entry, Region) for entry in entries):
        # auto_LiRPA's BoundedTensor is a tensor too, and would be certified at ε = 0.
        raise ValueError("the region is only a tensor; give fastdual.Ball(x, eps), or a Box")
    held = held_inputs(given)
    varying = (entry for position, entry in enumerate(entries) if position not in held)
    return tuple(Box(entry, entry) if isinstance(entry, Tensor) else entry for entry in varying)


def held_inputs(given: Regions) -> dict[int, Tensor]:
    """The boolean and integer tensors that stand beside regions, by position."""
    entries = _entries(given)
    held = {
        position: entry
        for position, entry in enumerate(entries)
        if isinstance(entry, Tensor) and not entry.is_floating_point()
    }
    return held if len(held) < len(entries) else {}


def _entries(given: Regions) -> tuple[Region | Tensor, ...]:
    """A dict keeps its order. `graph_of` gives a graph that takes its inputs in that order."""
    if isinstance(given, Mapping):
        return tuple(given.values())
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def anchor(region: Region) -> Tensor:
    """A tensor with the region's shape, dtype and device."""
    return region.anchor


def _fits_float32(sizes: Tensor) -> bool:
    return bool(sizes.amax() < torch.finfo(torch.float32).max / 4)


def _float32_box(lower: Tensor, upper: Tensor) -> Box | None:
    fits = _fits_float32(upper.maximum(-lower))
    return Box(*enclosing(lower, upper, lower[:1].float())) if fits else None


def _rounded_within(points: Tensor, box: Interval, dtype: torch.dtype) -> Tensor:
    """Float64 points in the box, with values of `dtype` wherever the box holds one."""
    lower, upper = box
    points = points.clamp(lower, upper)
    nearest = points.to(dtype)
    inward = torch.where(nearest.double() > upper, -math.inf, math.inf).to(dtype)
    for candidate in (nearest.nextafter(inward).double(), nearest.double()):
        points = candidate.where((lower <= candidate) & (candidate <= upper), points)
    return points
