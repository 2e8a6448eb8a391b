"""Lower bounds that hold over the reals: the LP's dual, less a bound on all of its rounding.

One walk from the objective keeps  c·layer ≥ Σ terms − Σ v·z  true at every point of the real
network, whatever the multipliers are. A dual v that is rounded on its way to a layer z breaks that
by at most its error times the size of z, so each step is charged for the magnitudes that it adds.
"""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.multipliers import Multipliers
from exact.lp.substitution import side_bounds
from exact.problem.arrays import Array, as_vector
from exact.problem.backward import walk_back
from exact.problem.network import Affine, Relu
from exact.problem.regions import Ball, Region
from exact.problem.relaxation import Relaxation
from exact.problem.rounding import UNDERFLOW, error_bound, sum_up
from exact.problem.support import support_term


class Prover:
    """Proves bounds on the network of one relaxation. It trusts the boxes."""

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, relaxation: Relaxation) -> None:
        self.relaxation, network = relaxation, relaxation.network
        planes = sum(hull.slopes.size for hull in relaxation.hulls.values())
        # No sum is longer than the network, and a term goes through a few of them.
        self._roundings = 2 * (sum(network.sizes.values()) + planes) + 8 * len(network.layers)
        # `sizes` is at least |z|. `errors` is what a dual of 1 on each neuron is charged.
        self._sizes: dict[str, Array] = {}
        self._errors: dict[str, Array] = {}
        for name, layer in network.layers.items():
            if isinstance(layer, Affine):
                size = layer.absolute.apply(self._sizes)
                error = self._error(size) + layer.inaccuracy(size, self._sizes)
            elif isinstance(layer, Relu):
                size = np.clip(relaxation.triangles[name].u, 0, self._sizes[layer.source])
                error = self._error(size)
            elif hull := relaxation.hulls.get(name):
                size = np.abs(hull.enclosure).max(0)
                error = self._error(size)
            else:
                size, error = self._of_input(relaxation.regions[name])
            box = relaxation.boxes.get(name)
            self._sizes[name] = np.fmin(
                size + error, np.maximum(-box.lower, box.upper) if box else np.inf
            )
            self._errors[name] = error
        # A dual that underflows is lost whole, and with it its product with a neuron.
        self._underflow = sum((UNDERFLOW * (1 + size)).sum() for size in self._sizes.values())
        for region in relaxation.regions.values():
            if isinstance(region, Ball) and region.p == 2:
                # The squares in its norm underflow long before the dual does.
                self._underflow += region.eps * math.sqrt(UNDERFLOW)

    def _error(self, size: ArrayLike) -> Array:
        return error_bound(size, self._roundings)

    def _of_input(self, region: Region) -> tuple[Array, Array]:
        size = np.maximum(-region.lower, region.upper)
        if not isinstance(region, Ball):
            return size, self._error(size)
        return size, self._error(size + region.eps)

    @np.errstate(over="ignore", invalid="ignore")
    def lower(self, c: ArrayLike, multipliers: Multipliers, layer: str | None = None) -> float:
        """A lower bound on c·layer. The layer is the output unless named."""
        relaxation, network, m = self.relaxation, self.relaxation.network, multipliers
        layer = network.output if layer is None else layer
        if layer not in network.layers:
            raise ValueError(f"{layer!r} is not a layer")
        objective = as_vector(c, "the objective c", network.sizes[layer])
        seeds = {name: np.zeros(size) for name, size in network.sizes.items()}
        # Each step adds to the value, to the magnitudes behind it, and to the errors it knows of.
        value, scale, error = 0.0, np.abs(objective) @ self._sizes[layer], self._underflow
        for name, box in relaxation.boxes.items():
            seeds[name] = beta = m.box_lower[name] - m.box_upper[name]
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
            """The rows take up what their multipliers say. The rest meets the outputs' size."""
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
            w = m.ball[name] if isinstance(region, Ball) else np.zeros_like(duals[name])
            rest = duals[name] - w
            value -= float(support_term(region, np.maximum(rest, 0), np.maximum(-rest, 0), w))
            error += 2 * np.abs(w) @ self._errors[name]
        error += sum(np.abs(duals[name]) @ own for name, own in self._errors.items())
        bound = float(value - (error + self._error(scale + error)))
        return bound if math.isfinite(bound) else -math.inf

    @np.errstate(over="ignore", invalid="ignore")
    def sides(self) -> Array:
        """Upper bounds on (−output, output) in closed form, if nothing is relaxed.

        Every dual is then at most the product of the |W| that it came through, so one pass
        forward adds up the charges of all rows.
        """
        relaxation, network = self.relaxation, self.relaxation.network
        assert relaxation.is_exact
        drift: dict[str, Array] = {}
        for name, layer in network.layers.items():
            carried = np.zeros(network.sizes[name])
            if isinstance(layer, Affine):
                carried = sum((w @ drift[s] for s, w in layer.absolute.terms.items()), carried)
            elif isinstance(layer, Relu):
                carried = np.where(relaxation.triangles[name].on, drift[layer.source], 0)
            drift[name] = carried + self._error(carried) + self._errors[name]
        error = np.tile(drift[network.output] + self._underflow, 2)
        bounds = side_bounds(relaxation, np.arange(error.size))
        return np.where(np.isfinite(bounds + error), sum_up(bounds, error), np.inf)


def proved_bound(
    relaxation: Relaxation, c: ArrayLike, multipliers: Multipliers, layer: str | None = None
) -> float:
    """A lower bound on c·output that holds over the reals, for any multipliers. −∞ on overflow.

    With a Solution's multipliers it is that Solution's `value`, less a bound on the rounding.
    """
    return Prover(relaxation).lower(c, multipliers, layer)
