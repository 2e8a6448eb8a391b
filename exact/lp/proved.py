"""Lower bounds that hold over the reals: the LP's dual, less a bound on all of its rounding.

One walk from the objective keeps  c·layer ≥ Σ terms − Σ v·z  true at every point of the real
network, whatever the multipliers are. A dual v that is rounded on its way to a layer z breaks that
by at most its error times the size of z, so each step is charged for the magnitudes that it adds.
This is the safe bound of Neumaier & Shcherbina (2004), taken layer by layer.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.multipliers import Multipliers
from exact.lp.substitution import side_bounds
from exact.problem.arrays import Array
from exact.problem.backward import walk_back
from exact.problem.network import Affine, Relu, checked_objective
from exact.problem.regions import Ball, Box, Constrained, Substitutions, base_of
from exact.problem.relaxation import Relaxation
from exact.problem.rounding import UNDERFLOW, error_bound, sum_up
from exact.problem.support import support_term


class Prover:
    """Proves bounds on the network of one relaxation. It trusts the boxes."""

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation, network = relaxation, relaxation.network
        planes = sum(hull.slopes.size for hull in relaxation.hulls.values())
        # No sum has more terms than the network has neurons, and a term enters only a few sums.
        self._roundings = 2 * (sum(network.sizes.values()) + planes) + 8 * len(network.layers)
        cut = (one for one in relaxation.regions.values() if isinstance(one, Constrained))
        self._roundings += 2 * sum(region.b.size for region in cut)
        self._sizes: dict[str, Array] = {}  # at least |z|
        # What a dual of 1 on each neuron is charged: in `lower`, and in a plain substitution.
        self._errors: dict[str, Array] = {}
        self._step_errors: dict[str, Array] = {}
        for name, layer in network.layers.items():
            size = self._size_of(name)
            region, box = relaxation.regions.get(name), relaxation.boxes.get(name)
            terms, base = size, region and base_of(region)
            if isinstance(base, Ball):
                terms = size + base.eps
            elif isinstance(base, Substitutions):
                terms = 3 * size  # a move is up to twice the size
            stated = layer.inaccuracy(size, self._sizes) if isinstance(layer, Affine) else 0
            self._errors[name] = self._error(terms) + stated
            # A substitution sums over one layer's neurons, and then at most twice over the layers.
            roundings = size.size + 2 * len(network.layers) + 8
            self._step_errors[name] = error_bound(terms, roundings) + stated
            in_box = np.maximum(-box.lower, box.upper) if box else np.inf
            self._sizes[name] = np.fmin(size + self._errors[name], in_box)
        # A dual that underflows is lost whole, and with it its product with a neuron.
        self._underflow = sum((UNDERFLOW * (1 + size)).sum() for size in self._sizes.values())
        for region in map(base_of, relaxation.regions.values()):
            if isinstance(region, Ball) and region.p == 2:
                # The squares in its norm underflow long before the dual does.
                self._underflow += region.eps * math.sqrt(UNDERFLOW)

    def _error(self, size: ArrayLike) -> Array:
        return error_bound(size, self._roundings)

    def _size_of(self, name: str) -> Array:
        """A bound on |z| from the sizes of the earlier layers, but for its own rounding."""
        relaxation, layer = self.relaxation, self.relaxation.network.layers[name]
        if isinstance(layer, Affine):
            return layer.absolute.apply(self._sizes)
        if isinstance(layer, Relu):
            return np.clip(relaxation.triangles[name].u, 0, self._sizes[layer.source])
        if name in relaxation.hulls:
            return np.abs(relaxation.hulls[name].enclosure).max(0)
        return np.maximum(-relaxation.regions[name].lower, relaxation.regions[name].upper)

    @np.errstate(over="ignore", invalid="ignore")
    def lower(self, c: ArrayLike, multipliers: Multipliers, layer: str | None = None) -> float:
        """A lower bound on c·layer. The layer is the output unless named."""
        relaxation, network, m = self.relaxation, self.relaxation.network, multipliers
        objective, layer = checked_objective(network, c, layer)
        seeds = {name: np.zeros(size) for name, size in network.sizes.items()}
        value = 0.0
        scale = np.abs(objective) @ self._sizes[layer]  # the magnitudes of the terms in `value`
        error = self._underflow  # what is charged besides the rounding of those terms
        for name, box in relaxation.boxes.items():
            beta = m.box_lower[name] - m.box_upper[name]
            seeds[name] = beta
            terms = np.minimum(beta * box.lower, beta * box.upper)
            value += terms.sum()
            scale += np.abs(terms).sum() + np.abs(beta) @ self._sizes[name]
        seeds[layer] = seeds[layer] - objective

        def through_relu(name: str, dual: Array) -> Array:
            """dual·relu(t) − handed·t is greatest at an end of the box, or at the kink."""
            nonlocal value, scale
            relu = relaxation.triangles[name]
            wanted = m.q[name] + m.lam[name] * relu.u - m.tau[name]
            handed = np.where(relu.unstable, wanted, relu.on * dual)
            ends = np.maximum(-handed * relu.l, (dual - handed) * relu.u)
            most = np.maximum(ends[relu.unstable], 0).sum()
            value -= most
            scale += most + np.abs(handed) @ self._sizes[relu.source]
            return handed

        def through_planes(name: str, dual: Array) -> Mapping[str, Array]:
            """The planes take as much of the dual as their multipliers say. The rest costs |z|."""
            nonlocal value, scale, error
            hull, size = relaxation.hulls[name], self._sizes[name]
            weights = np.maximum(m.planes[name], 0)
            rest = dual - (hull.signs * weights).sum(0)
            if hull.simplex:
                gamma = np.repeat(m.gamma[name], hull.simplex)
                rest = rest - gamma
                value -= m.gamma[name].sum()
                scale += np.abs(gamma) @ (1 + size)
            left_over = np.abs(rest) @ size
            value -= (hull.signs * weights * hull.offsets).sum() + left_over
            scale += left_over + (weights * (hull.extents + size)).sum()
            error += (weights * hull.padding).sum()
            return hull.hand_back(hull.pull(weights))

        duals = walk_back(network, seeds, through_relu, through_planes)
        for name, affine in network.affines.items():
            value -= duals[name] @ affine.bias
        for name, region in relaxation.regions.items():
            base = base_of(region)
            w = np.zeros_like(duals[name]) if isinstance(base, Box) else m.ball[name]
            rest = duals[name] - w
            if isinstance(region, Constrained):
                lam = np.maximum(m.conditions[name], 0)
                rest, value = rest - lam @ region.A, value - float(lam @ region.b)
                scale += 2 * lam @ region.units
            value -= float(support_term(base, np.maximum(rest, 0), np.maximum(-rest, 0), w))
            error += 2 * np.abs(w) @ self._errors[name]
        error += sum(np.abs(duals[name]) @ own for name, own in self._errors.items())
        bound = float(value - (error + self._error(scale + error)))
        return bound if math.isfinite(bound) else -math.inf

    @np.errstate(over="ignore", invalid="ignore")
    def sides(self) -> Array:
        """Upper bounds on (−output, output) in closed form, if nothing is relaxed."""
        assert self.relaxation.is_exact
        error = np.tile(self.substitution_error(self.relaxation.network.output), 2)
        bounds = side_bounds(self.relaxation, np.arange(error.size), {})
        return np.where(np.isfinite(bounds + error), sum_up(bounds, error), np.inf)

    @np.errstate(over="ignore", invalid="ignore")
    def substitution_error(self, layer: str, rows: Array | None = None) -> Array:
        """How far rounding can put a layer's neurons, or rows @ layer, from their real values.

        They are substituted back through affine layers and neurons that are on, and no further.
        """
        error = self._accumulated_errors[layer]
        if rows is not None:
            error = np.abs(rows) @ error
        return error + self._error(error) + self._underflow

    @cached_property
    def _accumulated_errors(self) -> dict[str, Array]:
        """The charges of all layers up to each neuron. A dual is at most a product of |W|."""
        network = self.relaxation.network
        total: dict[str, Array] = {}
        for name, layer in network.layers.items():
            carried = np.zeros(network.sizes[name])
            if isinstance(layer, Affine):
                carried = sum((w @ total[s] for s, w in layer.absolute.terms.items()), carried)
            elif isinstance(layer, Relu):
                carried = np.where(self.relaxation.triangles[name].on, total[layer.source], 0)
            total[name] = carried + self._error(carried) + self._step_errors[name]
        return total


def proved_bound(
    relaxation: Relaxation, c: ArrayLike, multipliers: Multipliers, layer: str | None = None
) -> float:
    """A lower bound on c·output that holds over the reals, for any multipliers. −∞ on overflow.

    With a Solution's multipliers it is that Solution's `value`, less a bound on the rounding.
    """
    return Prover(relaxation).lower(c, multipliers, layer)
