"""A network as the checker sees it: flat vectors, and one layer for each step of each ONNX op.

Arrays have a line for each entry of a layer, and a column for each domain or each row.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

ZERO = -1  # the index that reads a 0, as padding does
LARGEST = 1e100  # for every weight and every box, so that what underflows stays negligible


class Rows(NamedTuple):
    """Linear functions of a layer that read only some of its entries, as near neurons' do."""

    places: Indices
    factors: Array  # (places, rows)


@dataclass(frozen=True, eq=False)
class Term:
    """scale ∘ (source[index] @ matrixᵀ), flattened. Shapes: (P·M,), (P, K) and (M, K).

    `matrix` is exact. `scale` is within four roundings of the real number, such as 1/σ. Either is
    None if it would hold only a 1.
    """

    source: int
    index: Indices
    matrix: Array | None
    scale: Array | None

    def forward(self, source: Array, by_magnitude: bool = False) -> Array:
        signed = np.abs if by_magnitude else np.asarray
        values = np.pad(source, ((0, 1), (0, 0)))[self.index]
        if self.matrix is not None:
            values = signed(self.matrix) @ values
        values = values.reshape(-1, source.shape[1])
        return values if self.scale is None else signed(self.scale[:, None]) * values

    def transpose(self, rows: Rows, sizes: Array) -> Rows:
        """Rows on the term as rows on its source, in which places may repeat, or be ZERO."""
        places, g = rows
        if self.scale is not None:
            g = g * self.scale[places, None]
        if self.matrix is None:
            return Rows(self.index[places, 0], g)
        windows, window_of = np.unique(places // len(self.matrix), return_inverse=True)
        outputs, output_of = np.unique(places % len(self.matrix), return_inverse=True)
        blocks = np.zeros((len(windows), len(outputs), g.shape[1]))
        blocks[window_of, output_of] = g
        matrix, index = self.matrix[outputs], self.index[windows]
        matters = matrix.any(0) & sizes[index].any(0, where=index != ZERO)
        spread = matrix[:, matters].T @ blocks
        return Rows(index[:, matters].ravel(), spread.reshape(-1, g.shape[1]))

    @cached_property
    def roundings(self) -> int:
        """At least as many as one product meets in either direction."""
        readers = np.bincount(self.index[self.index != ZERO]).max(initial=0)
        return 8 + int(readers) + (0 if self.matrix is None else sum(self.matrix.shape))


def added(parts: list[Rows], sizes: Array) -> Rows:
    """The sum, with each place once. Those whose size is 0 are left out."""
    places, g = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    order = np.flatnonzero((sizes[places] > 0) & (places != ZERO))
    if len(order) == len(places) and (places[1:] > places[:-1]).all():
        return Rows(places, g)
    order = order[places[order].argsort(kind="stable")]
    distinct, starts, counts = np.unique(places[order], return_index=True, return_counts=True)
    sums = g[order[starts]]
    for turn in range(1, counts.max(initial=0)):
        more = counts > turn
        sums[more] += g[order[starts[more] + turn]]
    return Rows(distinct, sums)


@dataclass(frozen=True, eq=False)
class Sum:
    """Σ terms + bias. The bias adds up at most two scaled constants, of this total magnitude."""

    terms: tuple[Term, ...]
    bias: Array
    magnitude: Array


@dataclass(frozen=True, eq=False)
class Relu:
    """Of a whole layer. A max-pool is made of these too."""

    name: str  # of the ONNX node's output
    source: int
    neurons: Indices  # the number of each entry


@dataclass(frozen=True, eq=False)
class Input:
    neurons: Indices


Layer = Input | Sum | Relu


@dataclass(frozen=True, eq=False)
class Model:
    """The first layer is the input, and the last one the output.

    What has a box is a neuron. The inputs are numbered first, and then the inputs of each ReLU, in
    the order of the file's nodes and row-major within each.
    """

    layers: tuple[Layer, ...]
    inputs: int
    outputs: int
    sha256: str

    @cached_property
    def relus(self) -> list[Relu]:
        return [layer for layer in self.layers if isinstance(layer, Relu)]

    @cached_property
    def neurons(self) -> int:
        return self.inputs + sum(len(relu.neurons) for relu in self.relus)

    @cached_property
    def terms(self) -> list[Term]:
        return [term for layer in self.layers if isinstance(layer, Sum) for term in layer.terms]

    def read_from(self, start: int) -> set[int]:
        """The layers that this one and the later ones read."""
        readers = (one.terms if isinstance(one, Sum) else [one] for one in self.layers[start:])
        return {one.source for own in readers for one in own if not isinstance(one, Input)}

    @cached_property
    def entries(self) -> int:
        return sum(len(one.bias if isinstance(one, Sum) else one.neurons) for one in self.layers)

    @cached_property
    def widest(self) -> int:
        """The most entries that one domain or one row holds at a time."""
        return max([self.entries // 4, *(term.index.size for term in self.terms)])
