"""The input regions that users build: boxes and balls, checked when they are made."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.graph.interval import enclosing, rounded_towards


@dataclass(frozen=True, eq=False)
class Box:
    """lower ≤ x ≤ upper, both of shape (batch, *shape)."""

    lower: Tensor
    upper: Tensor

    def __post_init__(self) -> None:
        _require_batch(self.lower, "the input box's lower end")
        _require_batch(self.upper, "the input box's upper end")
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


@dataclass(frozen=True, eq=False)
class Ball:
    """‖z − x‖_p ≤ eps around each example of x (batch, *shape), for p = ∞, 2 or 1.

    A 1-D `eps` is per example; one of x's rank is per coordinate (p = ∞ only). `clip` intersects
    the ball with a box whose two ends are numbers, or tensors that broadcast to x.
    """

    x: Tensor
    eps: float | Tensor
    p: float = math.inf
    clip: tuple[float | Tensor, float | Tensor] | None = None

    def __post_init__(self) -> None:
        _require_batch(self.x, "the input x")
        if self.p not in (1, 2, math.inf):
            raise ValueError(f"the input ball has p = {self.p!r}; choose math.inf, 2 or 1")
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

    def __getitem__(self, examples: slice | Tensor) -> Ball:
        low, high = (end.expand_as(self.x)[examples] if end.dim() else end for end in self.limits())
        clip = None if self.clip is None else (low, high)
        return Ball(self.x[examples], self.radius()[examples], self.p, clip)

    def to(self, dtype: torch.dtype) -> Ball:
        ball = Ball(self.x.to(dtype), self.eps, self.p)
        if self.clip is None:
            return ball
        # An x on the clip's edge in one dtype can be a rounding outside it in another.
        low, high = map(ball._like_x, self.clip)
        if not ball._meets(low, high).all():
            low, high = low.minimum(ball.x + ball._leeway()), high.maximum(ball.x - ball._leeway())
        return Ball(ball.x, self.eps, self.p, (low, high))

    def radius(self) -> Tensor:
        """eps as a tensor of x's rank, with a full batch axis."""
        x, eps = self.x, self._like_x(self.eps)
        if eps.dim() == 0 or (eps.dim() == 1 and len(eps) in (1, len(x))):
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
        eps = self.radius()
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
        eps, (low, high) = self.radius(), self.limits()
        share = torch.finfo(eps.dtype).eps * eps.detach().sign()
        lower, upper = self.x - eps, self.x + eps
        lower, upper = lower - share * lower.abs(), upper + share * upper.abs()
        return lower.maximum(low), upper.minimum(high)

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
        return torch.as_tensor(value, dtype=self.x.dtype, device=self.x.device)


Region = Box | Ball
Regions = Region | Tensor | tuple[Region | Tensor, ...]


def as_regions(given: Regions) -> tuple[Region, ...]:
    """One region for each floating-point input of a model. A tensor stands for a fixed input."""
    entries = given if isinstance(given, tuple | list) else (given,)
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
    entries = given if isinstance(given, tuple | list) else ()
    held = {
        position: entry
        for position, entry in enumerate(entries)
        if isinstance(entry, Tensor) and not entry.is_floating_point()
    }
    return held if len(held) < len(entries) else {}


def anchor(region: Region) -> Tensor:
    """A tensor with the region's shape, dtype and device."""
    return region.x if isinstance(region, Ball) else region.lower


def broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(have in (1, want) for have, want in pairs)


def require(holds: Tensor, cause: str, remedy: str) -> None:
    """Raise ValueError, with the first index at fault, unless `holds` is true everywhere."""
    if not holds.all():
        where = f" at index {(~holds).nonzero()[0].tolist()}" if holds.numel() > 1 else ""
        raise ValueError(f"{cause}{where}; {remedy}")


def require_finite(tensor: Tensor, name: str) -> None:
    # A sum is far cheaper than a mask, and is finite only if every entry is.
    if not tensor.detach().sum().isfinite():
        require(tensor.isfinite(), f"{name} is NaN or infinite", "give finite values")


def _require_batch(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}; give a torch tensor")
    if tensor.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"{name} has dtype {tensor.dtype}; convert it to float32 or float64")
    if tensor.dim() < 2 or tensor.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; give it as (batch, *shape)")
    require_finite(tensor, name)
