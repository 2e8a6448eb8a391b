"""Rewrites a piecewise-linear network with affine layers and ReLUs alone."""

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp

from exact.lp.model import Columns
from exact.lp.proved import Prover
from exact.lp.substitution import unit_rows
from exact.milp.node import value_range
from exact.problem.arrays import Array
from exact.problem.errors import SolverError
from exact.problem.network import Affine, Layer, Matrix, Network, Relu
from exact.problem.nonlinear import Function
from exact.problem.regions import Box
from exact.problem.relaxation import Relaxation, relax_up_to
from exact.problem.rounding import UNDERFLOW, error_bound, sum_down, sum_up


def require_piecewise_linear(network: Network) -> None:
    for name, layer in network.planars.items():
        if not (isinstance(layer, Function) and (layer.is_max or layer.kinks is not None)):
            raise ValueError(
                f"the MILP takes only piecewise-linear layers, and {name!r} is not one"
            )


def with_relus_only(relaxation: Relaxation) -> Relaxation:
    """Each layer keeps its name and its value. The new ReLUs get boxes that hold over the reals."""
    rewriter = _Rewriter(relaxation)
    for name, layer in relaxation.network.layers.items():
        if isinstance(layer, Function):
            rewrite = rewriter.maximum if layer.is_max else rewriter.kinked
            layer = rewrite(layer, relaxation.boxes[layer.source])
        rewriter.layers[name] = layer
    network = Network(rewriter.layers, relaxation.network.output)
    return Relaxation(network, relaxation.regions, rewriter.boxes, box_rows=False)


class _InexactAffine(Affine):
    """Stands for a function whose every output is within `error` of this layer's."""

    def __init__(self, terms: Mapping[str, Matrix], bias: Array, error: Array) -> None:
        super().__init__(terms, bias)
        self.error = error

    def inaccuracy(self, magnitude: Array, sizes: Mapping[str, Array]) -> Array:
        return self.error


class _Rewriter:
    """`kinked` and `maximum` add hidden layers, and return the one that replaces the Function."""

    def __init__(self, original: Relaxation) -> None:
        self.original, self.boxes = original, dict(original.boxes)
        self.layers: dict[str, Layer] = {}

    def kinked(self, layer: Function, box: Box) -> Affine:
        """f(z) = f(l) + Σ (change of slope)·relu(z − knot), over l and the kinks in the box."""
        assert layer.kinks is not None
        l, u = box.lower, box.upper
        knots = np.vstack([l, np.clip(np.sort(layer.kinks, axis=0), l, u), u])
        heights, widths = layer.apply({layer.source: knots}), np.diff(knots, axis=0)
        slopes = np.diff(heights, axis=0) / np.where(widths > 0, widths, np.inf)
        changes = np.diff(slopes, axis=0, prepend=0)
        # This sum and f are both straight between the knots, so they differ most at one of them.
        extent = np.maximum(-l, u)
        size = np.abs(heights).max(0) + np.abs(changes).sum(0) * extent
        error = error_bound(size, 2 * layer.roundings + 4 * len(knots)) + UNDERFLOW * extent
        error += 2 * layer.error_on(l, u)
        _require_finite(layer.source, error)
        # A knot that changes no slope needs no ReLU. Those at l stay, so that some always do.
        needed = changes != 0
        needed[0] = True
        knot, neurons = knots[:-1][needed], np.nonzero(needed)[1]
        pick = unit_rows(neurons, layer.size)
        shifted = self._add(Affine({layer.source: pick}, -knot))
        relu = self._add_relu(shifted, sum_down(l[neurons], -knot), sum_up(u[neurons], -knot))
        return _InexactAffine({relu: pick.T * changes[needed]}, heights[0], error)

    def maximum(self, layer: Function, box: Box) -> Affine:
        """max(y, z) = y + relu(z − y), from the entry with the highest lower bound down."""
        l, u = box.lower, box.upper
        order = np.argsort(-l.reshape(layer.size, layer.width), axis=1, kind="stable")
        first, *others = order.T + layer.width * np.arange(layer.size)
        identity, zero = sp.eye_array(layer.size), np.zeros(layer.size)
        largest, highest = Affine({layer.source: unit_rows(first, l.size)}, zero), u[first]
        for entry in others:
            if (u[entry] <= l[first]).all():
                continue
            y = self._add(largest)
            excess = self._add(Affine({layer.source: unit_rows(entry, l.size), y: -identity}, zero))
            least, most = self._range(excess)
            lower = np.fmax(sum_down(l[entry], -highest), least)
            upper = np.fmin(sum_up(u[entry], -l[first]), most)
            largest = Affine({y: identity, self._add_relu(excess, lower, upper): identity}, zero)
            highest = np.maximum(highest, u[entry])
        return largest

    def _range(self, name: str) -> tuple[Array, Array]:
        """Bounds on a layer by substitution, in which the shared parts of a difference cancel."""
        network = Network(self.layers, name)
        head = relax_up_to(network, self.original.regions, self.boxes, name)
        matrix, constant = Columns(head).express(name, sp.eye_array(network.sizes[name]).tocsr())
        return value_range(matrix, constant, Prover(head).substitution_error(name))

    def _add_relu(self, source: str, lower: Array, upper: Array) -> str:
        _require_finite(source, lower, upper)
        if (lower > upper).any():
            raise SolverError("the bounds inside a maximum cross: a box is invalid")
        self.boxes[source] = Box(lower, upper)
        return self._add(Relu(source))

    def _add(self, layer: Layer) -> str:
        name = f"hidden {len(self.layers)}"
        while name in self.original.network.layers:
            name += "'"
        self.layers[name] = layer
        return name


def _require_finite(source: str, *numbers: Array) -> None:
    if not np.isfinite(numbers).all():
        raise SolverError(f"what reads layer {source!r} overflows float64: rescale the weights")
