"""The rows of the full LP as one sparse matrix, for the LP, its dual and the KKT residuals.

`Multipliers` lists the kinds of row, and `_blocks` has one line of code for each.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from exact.lp.multipliers import Multipliers
from exact.problem.arrays import Array, Mask, positive
from exact.problem.network import Affine, Matrix, Relu
from exact.problem.regions import Box, Constrained, base_of
from exact.problem.relaxation import Relaxation


class _Block(NamedTuple):
    """The rows Σ terms[layer]·layer + constant. A term that is no matrix stands for a diagonal."""

    kind: str
    terms: Mapping[str, Matrix]
    constant: Array
    present: Mask | bool = True
    unit: Array | None = None  # if it is not the layer's `row_unit`
    divisor: Array | float = 1.0  # what the row of `Multipliers` has been divided by


def _blocks(relaxation: Relaxation, name: str) -> Iterator[_Block]:
    layer, zero = relaxation.network.layers[name], np.zeros(relaxation.network.sizes[name])
    if isinstance(layer, Affine):
        yield _Block("v", {name: 1} | {s: -w for s, w in layer.terms.items()}, -layer.bias)
    elif isinstance(layer, Relu):
        relu, source = relaxation.triangles[name], layer.source
        s, width = relu.slope, positive(relu.u - relu.l)
        yield _Block("p", {name: 1}, zero, relu.off)
        yield _Block("q", {name: 1, source: -1}, zero, relu.on)
        yield _Block("mu", {name: -1}, zero, relu.unstable)
        yield _Block("tau", {name: -1, source: 1}, zero, relu.unstable)
        yield _Block("lam", {name: 1, source: -s}, s * relu.l, relu.unstable, divisor=width)
    elif hull := relaxation.hulls.get(name):
        signs, unit = np.repeat(hull.signs, zero.size), relaxation.plane_units(name).ravel()
        terms = {source: sp.diags_array(-signs) @ a for source, a in hull.matrices.items()}
        terms[name] = sp.kron(hull.signs, sp.eye_array(zero.size), format="coo")
        yield _Block("planes", terms, -signs * hull.offsets.ravel(), unit=unit)
        if hull.simplex:
            ones = np.ones(hull.sums.shape[0])
            yield _Block("gamma", {name: hull.sums}, -ones, unit=ones)
    else:
        region = relaxation.regions[name]
        yield _Block("xi_plus", {name: 1}, -region.upper)
        yield _Block("xi_minus", {name: -1}, region.lower)
        yield _Block("ball", {name: 1}, -region.centre, not isinstance(base_of(region), Box))
        if isinstance(region, Constrained):
            yield _Block("conditions", {name: sp.csr_array(region.A)}, -region.b, unit=region.units)
    if box := relaxation.boxes.get(name):
        yield _Block("box_lower", {name: -1}, box.lower, present=False)
        yield _Block("box_upper", {name: 1}, -box.upper, present=False)


class Rows:
    """matrix @ z + constant, where z holds the neurons of all layers, each at its `columns`.

    A row that is `present` is = 0 if it is an `equality`, and ≤ 0 if it is an `inequality`. Those
    of a ball are neither. No row of a box is present: `of_boxes` chooses among them. `neuron` is
    the column of the neuron that each row belongs to, and `unit` the size of the row's numbers.
    """

    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation, self.columns = relaxation, {}
        self.places: dict[tuple[str, str], slice] = {}  # by kind and layer
        entries, by_row, height, width = [], [], 0, 0
        for name, size in relaxation.network.sizes.items():
            self.columns[name] = slice(width, width + size)
            for block in _blocks(relaxation, name):
                own = np.arange(block.constant.size)
                for layer, term in block.terms.items():
                    i, j, values = sp.find(term) if sp.issparse(term) else (own, own, term)
                    j = j + self.columns[layer].start
                    entries.append(np.broadcast_arrays(height + i, j, values))
                unit = relaxation.row_unit(name) if block.unit is None else block.unit
                parts = block.kind, block.constant, block.present, unit, block.divisor
                by_row.append(np.broadcast_arrays(*parts, width + own % size))
                self.places[block.kind, name] = slice(height, height + own.size)
                height += own.size
            width += size
        i, j, values = map(np.concatenate, zip(*entries, strict=True))
        self.matrix = sp.csr_array((values, (i, j)), shape=(height, width), dtype=np.float64)
        joined = map(np.concatenate, zip(*by_row, strict=True))
        kinds, self.constant, self.present, self.unit, self.divisor, self.neuron = joined
        self.equality = np.isin(kinds, ["v", "p", "q", "gamma"])
        self.inequality = ~self.equality & (kinds != "ball")

    def of_boxes(self, neurons: Mapping[str, Mask]) -> Mask:
        """The rows l ≤ z ≤ u of these neurons, by layer."""
        chosen = np.zeros_like(self.present)
        for name, mask in neurons.items():
            chosen[self.places["box_lower", name]] = chosen[self.places["box_upper", name]] = mask
        return chosen

    def by_layer(self, z: Array) -> dict[str, Array]:
        return {name: z[columns] for name, columns in self.columns.items()}

    def multipliers(self, y: Array) -> Multipliers:
        """From one number for each row of the matrix."""
        m, y = Multipliers(), y / self.divisor
        for (kind, name), place in self.places.items():
            getattr(m, kind)[name] = y[place]
        for name, hull in self.relaxation.hulls.items():
            m.planes[name] = m.planes[name].reshape(hull.offsets.shape)
        return m


@lru_cache(maxsize=1)
def rows_of(relaxation: Relaxation) -> Rows:
    """The last are kept, since a check asks for the residuals of many pairs on one relaxation."""
    return Rows(relaxation)
