"""What the engine asks of a nonlinear layer.

Over its inputs' boxes a layer has a family of relaxations, and α picks one of them. Boxes and α
may have any leading axes that broadcast: (batch,) while boxes are found, (batch, rows) after.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.graph import Shape, laid_like, one_hot, row_dot
from fastdual.interval import Interval
from fastdual.layers.base import Layer

# Picks, from a (batch, *shape) tensor, the part that each group of rows meets: (groups, 1, ...).
Take = Callable[[Tensor], Tensor]


class Relaxation(ABC):
    @abstractmethod
    def backward(self, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """The dual of each input, and h of shape (groups, rows)."""


class Planes(Relaxation):
    """One plane aᴸ·z + bᴸ below each output, and one plane aᵁ·z + bᵁ above it."""

    lower_offset: Tensor
    upper_offset: Tensor

    @abstractmethod
    def at(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The heights of the lower and the upper planes."""

    @abstractmethod
    def hand_back(self, v: Tensor, take: Take) -> Sequence[Tensor]:
        """[v̂]₊aᵁ − [v̂]₋aᴸ for each input, with −[v̂]₋ written as v̂ − [v̂]₊.

        Two clamped halves would give a false gradient at v̂ = 0.
        """

    @abstractmethod
    def are_parallel(self) -> bool: ...

    def backward(self, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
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


class Nonlinear(Layer):
    @abstractmethod
    def image(self, *boxes: Interval) -> Interval:
        """A box around the outputs, from one (batch, *shape) box for each input."""

    @abstractmethod
    def over(self, *boxes: Interval) -> Family: ...

    @abstractmethod
    def alpha_shape(self, like: Tensor) -> Shape:
        """The shape of α for one example and one objective."""


class Fused(Nonlinear):
    """A layer that writes its own backward step, and has no LP.

    The test kit can search it for violations, but never prove it.
    """

    @abstractmethod
    def backward(self, v: Tensor, *boxes: Interval) -> tuple[Sequence[Tensor], Tensor]:
        """The inputs' duals and h. v is (groups, rows, *shape), and a box (groups, 1, *shape)."""

    def image(self, *boxes: Interval) -> Interval:
        like, size = boxes[0].lower, self.node.size
        units = one_hot(torch.arange(size, device=like.device), size, like)
        v = torch.cat([-units, units]).expand(len(like), -1, -1).unflatten(2, self.node.shape)
        boxes = tuple(box.per_row() for box in boxes)
        handed, most = self.backward(v, *boxes)
        for w, box in zip(handed, boxes, strict=True):
            most = most + row_dot(w, box.centre) + row_dot(w.abs(), box.radius)
        negated_lower, upper = most.unflatten(1, (2, *self.node.shape)).unbind(1)
        return Interval(-negated_lower, upper)

    def over(self, *boxes: Interval) -> Family:
        return _OwnStep(self, boxes)

    def alpha_shape(self, like: Tensor) -> Shape:
        return (1,)


@dataclass(frozen=True)
class _OwnStep(Family, Relaxation):
    """A family of one, whose α is unused."""

    layer: Fused
    boxes: Sequence[Interval]

    def choose(self, policy: str | float) -> Tensor:
        lower = self.boxes[0].lower
        return lower.new_zeros(*lower.shape[: -len(self.layer.node.input_shapes[0])], 1)

    def relax(self, alpha: Tensor) -> Relaxation:
        return self

    def backward(self, v: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        return self.layer.backward(v, *self.boxes)
