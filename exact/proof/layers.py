"""A network as the checker sees it: flat vectors, and one layer for each step of each ONNX op."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

ZERO = -1  # the index that reads a 0, as padding does
LARGEST = 1e100  # for every weight and every box, so that what underflows stays negligible


@dataclass(frozen=True, eq=False)
class Term:
    """scale ∘ (source[index] @ matrix), flattened. Shapes: (P·M,), (P, K) and (K, M).

    `matrix` is exact. `scale` is within four roundings of the real number, such as 1/σ.
    """

    source: int
    index: Indices
    matrix: Array
    scale: Array

    def forward(self, source: Array) -> Array:
        return self.scale * (np.append(source, 0)[self.index] @ self.matrix).ravel()

    def magnitude(self, source: Array) -> Array:
        return abs(self.scale) * (np.append(source, 0)[self.index] @ abs(self.matrix)).ravel()

    def transpose(self, rows: Array, size: int) -> Array:
        """Rows on the term as rows on its source, which has `size` entries."""
        spread = (rows * self.scale).reshape(-1, self.matrix.shape[1]) @ self.matrix.T
        slots = self.index.ravel() % (size + 1) + (size + 1) * np.arange(len(rows))[:, None]
        sums = np.bincount(slots.ravel(), spread.ravel(), len(rows) * (size + 1))
        return sums.reshape(len(rows), size + 1)[:, :size].astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Leaf:
    """A constant. Layer 0 is the input, whose values here mean nothing."""

    values: Array


@dataclass(frozen=True, eq=False)
class Sum:
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class Relu:
    """Its source is the layer before it, which nothing else reads."""

    name: str  # of the ONNX node's output


Layer = Leaf | Sum | Relu


@dataclass(frozen=True, eq=False)
class Model:
    """The last layer is the output."""

    layers: tuple[Layer, ...]
    inputs: int
    outputs: int
    sha256: str
