"""A layer at work on one sample, and the claims that checks make about it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from crosscheck.testing.samples import Sample
from crosscheck.testing.subject import Subject
from fastdual.graph import Interval
from fastdual.layers import Family, FreeLines

# Rounding may move a sum by this share of the sizes of its terms, plus one.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}


class Trial:
    """`layer` works in the sample's dtype. `f` is the truth: the same numbers, run in float64.

    With `free_slopes`, the sample's α holds the slopes of two lines, and `offsets_of` places them.
    """

    def __init__(self, subject: Subject, sample: Sample, free_slopes: bool = False) -> None:
        self.subject, self.sample, self.free_slopes = subject, sample, free_slopes
        self.layer: Any = subject.build(sample.dtype)
        self._truth = subject.build(sample.dtype, torch.float64)
        ends = zip(sample.lower, sample.upper, strict=True)
        self.boxes = [Interval(self._cast(lower), self._cast(upper)) for lower, upper in ends]
        self.points = [self._cast(z) for z in sample.point]
        self.v = self._cast(sample.v)
        self.alpha = self._cast(sample.alpha) if isinstance(sample.alpha, Tensor) else sample.alpha

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.sample.dtype, copy=True)

    def f(self, *points: Tensor) -> Tensor:
        """The points may have any leading axes."""
        shapes = self.subject.case.shapes
        leading = points[0].shape[: points[0].dim() - len(shapes[0])]
        flat = (z.double().reshape(-1, *shape) for z, shape in zip(points, shapes, strict=True))
        return self._truth.forward(*flat).reshape(*leading, *self.subject.shape)

    def admits(self, y: Tensor) -> Tensor:
        """Where an output is one that the layer has to bound. NaN is not."""
        least, most = self.subject.case.output_range
        return (y >= least) & (y <= most)

    def family(self) -> tuple[Family, Tensor]:
        """The layer's relaxations, and the α that picks one."""
        boxes = [box.per_row() for box in self.boxes]
        family = FreeLines(self.layer, *boxes) if self.free_slopes else self.layer.over(*boxes)
        if isinstance(self.alpha, Tensor):
            return family, self.alpha[:, None]
        return family, family.choose(self.alpha)

    def step(self) -> tuple[Sequence[Tensor], Tensor]:
        """The inputs' duals and h, called as the engine calls it."""
        family, alpha = self.family()
        return family.relax(alpha).backward(self.v)

    def slack(self, size: Tensor) -> Tensor:
        return TOLERANCE[self.sample.dtype] * (1 + finite_size(size))

    def output_sizes(self, y: Tensor) -> Tensor:
        """About the largest |f| on the box, which a relaxation's rounding is relative to."""
        places = (torch.stack([*box, box.centre], 1) for box in self.boxes)
        return finite_size(self.f(*places)).amax(1, keepdim=True).maximum(finite_size(y))


def finite_size(tensor: Tensor) -> Tensor:
    return tensor.double().abs().nan_to_num(posinf=0.0)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Over all but the first two axes, in float64. A zero of `a` cancels even an infinity."""
    return (a.double() * b.double()).where(a != 0, 0.0).flatten(2).sum(2)


@dataclass(frozen=True)
class Violation:
    """`excess` is in units of the rounding that is allowed. `index` starts with the example."""

    message: str
    excess: float = math.inf
    index: tuple[int, ...] = ()
    error: Exception | None = None


def at_most(
    left: tuple[str, Tensor], right: tuple[str, Tensor], slack: Tensor, where: Tensor | None = None
) -> Iterator[Violation]:
    """Each side is a name and its values. NaN on either side breaks the claim."""
    a, b, slack = torch.broadcast_tensors(left[1].double(), right[1].double(), slack)
    yield from _worst((a - b).where(a != b, 0.0) / slack, where, left[0], a, "exceeds", right[0], b)


def equal(
    left: tuple[str, Tensor], right: tuple[str, Tensor], slack: Tensor, where: Tensor | None = None
) -> Iterator[Violation]:
    a, b = left[1].double(), right[1].double()
    if a.shape != b.shape:
        yield Violation(f"{left[0]} has the shape {tuple(a.shape)}, not {tuple(b.shape)}")
        return
    distance = (a - b).abs().where(a != b, 0.0)
    yield from _worst(distance / slack, where, left[0], a, "differs from", right[0], b)


def _worst(
    excess: Tensor, where: Tensor | None, first: str, a: Tensor, verb: str, second: str, b: Tensor
) -> Iterator[Violation]:
    excess = excess.nan_to_num(nan=math.inf, posinf=math.inf)
    if where is not None:
        excess = excess.where(where, 0.0)
    if excess.max() > 1:
        index = tuple((excess == excess.max()).nonzero()[0].tolist())
        x, y = a[index].item(), b[index].item()
        message = f"{first} = {x:.9g} {verb} {second} = {y:.9g}, by {abs(x - y):.3g}"
        yield Violation(message, excess.max().item(), index)


def finite(name: str, values: Tensor) -> Iterator[Violation]:
    if not values.isfinite().all():
        index = tuple((~values.isfinite()).nonzero()[0].tolist())
        yield Violation(f"{name} is {values[index].item()}", index=index)


@dataclass(frozen=True)
class Check:
    """`reads` names the parts of a sample that matter to it, which are the ones printed.

    Unless `on_the_layer`, the sample is one of a network around the layer.
    """

    name: str
    claims: Callable[[Trial], Iterator[Violation]]
    reads: tuple[str, ...]
    on_the_layer: bool = True

    def trial(self, subject: Subject, sample: Sample) -> Trial:
        return Trial(subject, sample, free_slopes="slopes" in self.reads)

    def run(self, subject: Subject, sample: Sample) -> Violation | None:
        """The first claim that is broken. An exception breaks a check too."""
        try:
            with torch.no_grad():
                return next(self.claims(self.trial(subject, sample)), None)
        except Exception as error:
            return Violation(f"{type(error).__name__} was raised: {error}", error=error)
