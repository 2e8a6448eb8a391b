"""What a built-in affine layer tells the engine about its matrix W, so that rows can go faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Diagonal:
    """On flat tensors, y = scale∘Σ_j z_j + b. `scale` broadcasts to the node, and None is 1."""

    scale: Tensor | None = None


@dataclass(frozen=True)
class Dense:
    """On flat tensors, y = weight·z + b."""

    weight: Tensor
    is_sparse: bool = False  # the layer's own products skip the zeros, which are most entries


class Axis(NamedTuple):
    """Along it, a convolution's output i reads the inputs i·stride − padding + tap·dilation."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Filter:
    """A convolution of one map (channels, *positions). If `transposed`, the ends of `axes` swap.

    `weight` is (outputs, inputs / groups, *taps). `spread` gives Wᵀv for maps v of any size, cut to
    some starts and lengths of the padded input.
    """

    weight: Tensor
    axes: tuple[Axis, ...]
    groups: int
    spread: Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]
    transposed: bool = False


@dataclass(frozen=True)
class Moves:
    """Each output is a copy of one input entry, or 0, and the same one in every call.

    `places()` has a flat tensor on the CPU for each input: 1 + the entry that each output copies
    from there, or 0.
    """

    places: Callable[[], Sequence[Tensor]]


class Antisymmetric:
    """y_ji = −y_ij on the last two axes, and `rows` builds no tensor of the node's size."""


class Zero:
    """y = 0, which is how a constant such as a class token starts. Rows end here."""


Form = Diagonal | Dense | Filter | Moves | Antisymmetric | Zero
