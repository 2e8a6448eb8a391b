"""What a built-in affine layer tells the engine about its matrix W, so that rows can go faster."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Diagonal:
    """On flat tensors, y = scale∘Σ_j z_j + b. `scale` broadcasts to the node, and None is 1."""

    scale: Tensor | None = None


@dataclass(frozen=True)
class Dense:
    """On flat tensors, y = weight·z + b."""

    weight: Tensor


class Antisymmetric:
    """y_ji = −y_ij on the last two axes, and `rows` builds no tensor of the node's size."""


class Zero:
    """y = 0, which is how a constant such as a class token starts. Rows end here."""


Form = Diagonal | Dense | Antisymmetric | Zero
