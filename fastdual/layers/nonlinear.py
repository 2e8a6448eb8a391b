"""What the engine asks of a nonlinear layer.

Over its inputs' boxes a layer has a family of relaxations, and α picks one of them. Boxes and α
may have any leading axes that broadcast: (batch,) while boxes are found, (batch, rows) after.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastdual.graph.errors import UnsupportedError
from fastdual.graph.interval import Interval
from fastdual.graph.node import Layer
from fastdual.graph.tensors import (
    Shape,
    in_blocks,
    laid_like,
    largest,
    one_hot,
    per_example,
    row_dot,
)

# Picks, from a (batch, *shape) tensor, the part that each group of rows meets: (groups, 1, ...).
PerGroup = Callable[[Tensor], Tensor]
# What a backward step gives: the dual of each input, and h of shape (groups, rows).
HandedBack = tuple[Sequence[Tensor], Tensor]


@dataclass(frozen=True)
class Errors:
    """How far rounding can move a plane: |slope|·inputs + share·|offset| + output."""

    inputs: Sequence[Tensor]
    share: float
    output: Tensor

    def for_groups(self, per_group: PerGroup) -> Errors:
        return Errors(
            [per_group(error) for error in self.inputs], self.share, per_group(self.output)
        )


class Relaxation(ABC):
    @abstractmethod
    def backward(self, v: Tensor) -> HandedBack: ...


class Planes(Relaxation):
    """One plane aᴸ·z + bᴸ below each output, and one plane aᵁ·z + bᵁ above it."""

    lower_offset: Tensor
    upper_offset: Tensor

    @abstractmethod
    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The heights of the lower and the upper planes."""

    @abstractmethod
    def hand_back(self, v: Tensor, per_group: PerGroup) -> Sequence[Tensor]:
        """[v̂]₊aᵁ − [v̂]₋aᴸ for each input, with −[v̂]₋ written as v̂ − [v̂]₊.

        Two clamped halves would give a false gradient at v̂ = 0.
        """

    @abstractmethod
    def are_parallel(self) -> bool: ...

    def backward(self, v: Tensor) -> HandedBack:
        """h = [v̂]₊bᵁ − [v̂]₋bᴸ."""
        positive = v.relu()
        h = row_dot(v - positive, self.lower_offset) + row_dot(positive, self.upper_offset)
        return self.hand_back(v, lambda tensor: tensor), h


def by_sign(v: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """v̂ times `above` where it is positive, and times `below` elsewhere.

    The shorter v̂·below + [v̂]₊(above − below) would lose a shallow slope beside a steep one.
    """
    positive = v.relu()
    return by_parts(v - positive, positive, below, above)


def by_parts(negative: Tensor, positive: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """`by_sign`, for a v̂ that is already split."""
    return (negative * laid_like(negative, below)).addcmul_(positive, laid_like(positive, above))


class Family(ABC):
    """The relaxations of one layer over given boxes."""

    @abstractmethod
    def choose(self, policy: str | float) -> Tensor:
        """α under "wong-kolter" or "crown", or this far from the first plane (0) to the last (1).

        Its trailing axes may have length 1 where all neurons share it.
        """

    @abstractmethod
    def relax(self, alpha: Tensor) -> Relaxation:
        """A sound relaxation, for any α in [0, 1]."""

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Relaxation, Tensor]:
        """`relax`, and how far to move each output's planes so that they hold over the reals."""
        raise UnsupportedError(f"{type(self).__name__} has no bound on its rounding")


class Nonlinear(Layer):
    has_dual = True
    # f, its image and its planes are off by at most this many roundings, besides those of sums.
    roundings: ClassVar[int] = 64
    # The outputs along the last axis sum to 1. The dual then has a multiplier γ for that equation.
    sums_to_one: ClassVar[bool] = False
    # The outputs have a range that cuts the planes, so they always get a box, on which β can act.
    needs_output_box: ClassVar[bool] = False
    never_negative: ClassVar[bool] = False

    @property
    def needs_intervals(self) -> bool:
        """Whether the network's boxes must be cut to interval bounds, with care for every end."""
        return True

    @property
    def reads_screen(self) -> bool:
        """Whether rows for its input would take too long, so that a screen serves as its box."""
        return False

    def planes_past(self, source: Layer) -> Callable[[Any], Planes] | None:
        """If rows can skip `source`, what turns this layer's planes into planes in its input."""
        return None

    @abstractmethod
    def image(self, *boxes: Interval) -> Interval:
        """A box around the outputs, from one (batch, *shape) box for each input."""

    @abstractmethod
    def over(self, *boxes: Interval) -> Family: ...

    @abstractmethod
    def alpha_shape(self, like: Tensor) -> Shape:
        """The shape of α for one example and one objective."""

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        """The size of the intermediate results that cancel within f, and whose rounding remains.

        It is 0 for an f that is accurate relative to its own value. A user's `forward` is unknown,
        so it gets 1 plus the largest input plus the largest output.
        """
        if self.is_built_in:
            return 0.0
        sizes = torch.stack([largest(box.size) for box in (image, *boxes)])
        return per_example(1 + sizes.sum(0), self.node.shape)

    def is_nonnegative(self, *boxes: Interval) -> Tensor | bool:
        """Where f ≥ 0 all over the boxes is certain. A square root after it depends on that."""
        return self.never_negative

    def outward_image(
        self, share: float, underflow: Tensor, *boxes: Interval
    ) -> tuple[Interval, Tensor]:
        """`image` over the reals, and a bound on the rounding of any value of f on the boxes."""
        image = self.image(*boxes)
        with torch.no_grad():
            shared = share * self.hidden_size(image, *boxes) + underflow
            below, above = (share * end.abs() + shared for end in image)
        lower = image.lower - below
        if self.is_built_in:
            lower = lower.masked_fill((lower < 0) & self.is_nonnegative(*boxes), 0.0)
        return Interval(lower, image.upper + above), below.maximum(above) + underflow * image.size


class Fused(Nonlinear):
    """A layer that writes its own backward step, and has no LP.

    The test kit can search it for violations, but never prove it.
    """

    @abstractmethod
    def backward(self, v: Tensor, *boxes: Interval) -> HandedBack:
        """The inputs' duals and h. v is (groups, rows, *shape), and a box (groups, 1, *shape)."""

    def image(self, *boxes: Interval) -> Interval:
        def greatest(w: Tensor, box: Interval) -> Tensor:
            return row_dot(w, torch.where(w > 0, box.upper, box.lower))

        most = torch.cat([sum(terms, h) for terms, h in self._unit_rows(boxes, greatest)], 1)
        negated_lower, upper = most.unflatten(1, (2, *self.node.shape)).unbind(1)
        return Interval(-negated_lower, upper)

    def hidden_size(self, image: Interval, *boxes: Interval) -> Tensor | float:
        blocks = self._unit_rows(boxes, lambda w, box: row_dot(w.abs(), box.size))
        sizes = torch.cat([sum(terms, h.abs()) for terms, h in blocks], 1)
        return per_example(sizes.amax(1), self.node.shape) + super().hidden_size(image, *boxes)

    def _unit_rows(
        self, boxes: Sequence[Interval], term: Callable[[Tensor, Interval], Tensor]
    ) -> Iterator[HandedBack]:
        """For −y_i and then for y_i, in blocks of outputs i: h, and a `term` for each input."""
        like, size, boxes = boxes[0].lower, self.node.size, [box.per_row() for box in boxes]
        width = max(len(like) * size, *(box.lower.numel() for box in boxes))
        for rows in in_blocks(torch.arange(2 * size, device=like.device), width):
            units = one_hot(rows % size, size, like) * torch.where(rows < size, -1, 1)[:, None]
            v = units.expand(len(like), -1, -1).unflatten(2, self.node.shape)
            handed, h = self.backward(v, *boxes)
            yield [term(w, box) for w, box in zip(handed, boxes, strict=True)], h

    def over(self, *boxes: Interval) -> Family:
        return FusedStep(self, boxes)

    def alpha_shape(self, like: Tensor) -> Shape:
        return (1,)


@dataclass(frozen=True)
class FusedStep(Family, Relaxation):
    """A fused layer's only relaxation. It has no slopes, so `errors` weigh the duals it returns."""

    layer: Fused
    boxes: Sequence[Interval]
    errors: Errors | None = None

    def choose(self, policy: str | float) -> Tensor:
        lower = self.boxes[0].lower
        return lower.new_zeros(*lower.shape[: -len(self.layer.node.input_shapes[0])], 1)

    def for_groups(self, per_group: PerGroup) -> FusedStep:
        boxes = [Interval(*map(per_group, box)) for box in self.boxes]
        return FusedStep(self.layer, boxes, self.errors and self.errors.for_groups(per_group))

    def relax(self, alpha: Tensor) -> Relaxation:
        return self

    def relax_outward(self, alpha: Tensor, errors: Errors) -> tuple[Relaxation, Tensor]:
        return replace(self, errors=errors), errors.output

    def backward(self, v: Tensor) -> HandedBack:
        handed, h = self.layer.backward(v, *self.boxes)
        if self.errors is not None:
            h = h + self.errors.share * h.abs()
            for w, error in zip(handed, self.errors.inputs, strict=True):
                h = h + row_dot(w.abs(), error)
        return handed, h
