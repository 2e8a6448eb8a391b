"""What it takes to break a claimed box. A tolerance covers a small error, but no change of sign."""

from collections.abc import Mapping

import numpy as np

from exact.problem.arrays import Array, Mask
from exact.problem.network import Affine, Relu
from exact.problem.regions import Box
from exact.problem.relaxation import Relaxation

# Two computations of one number may differ by this share of the numbers that make it up.
ROUNDING = 1e-13
# A dtype's tolerance is about the square root of its precision. So this many times tolerance² is
# some ten roundings by whoever computed the box.
_CLAIMANT_ROUNDINGS = 16


class BoxClaim:
    """Vectors run over the sides (−l, u) of a box. A side of +∞ claims nothing.

    `known_error` is how far the claimant's own rounding may have moved each side.
    """

    def __init__(
        self,
        sides: Array,
        unit: Array,
        tolerance: float,
        is_output: bool,
        known_error: Array | float = 0.0,
    ) -> None:
        self.sides = sides
        # Later weights may magnify a tiny neuron, so it is judged on its own scale.
        size = np.where(np.isfinite(sides), np.abs(sides), 0)
        self.allowed = np.maximum(tolerance * (np.minimum(unit, 1) + size), known_error)
        self.rounding = np.minimum(ROUNDING * unit, self.allowed)
        # A hidden layer's end that is really 0 is often rounded just past 0. That is harmless,
        # since both pieces of a ReLU agree there. At the output, the sign is a verdict.
        noise = np.maximum(_CLAIMANT_ROUNDINGS * tolerance**2 * unit, known_error)
        self.excludes_zero = sides < (0 if is_output else -noise)

    def changes_sign(self, values: Array) -> Mask:
        """Where these values have a sign that the claim rules out."""
        return np.asarray((self.sides <= 0) & (values > 0) | self.excludes_zero & (values == 0))

    def is_broken(self, values: Array, error: Array) -> Mask:
        """Where values that are off by at most `error` surely break the claim."""
        reaches_zero = self.excludes_zero & (values + error >= 0) & (values - error > self.sides)
        is_far = values - self.sides > self.allowed
        return np.asarray(is_far | self.changes_sign(values - error) | reaches_zero)

    def is_open(self, bounds: Array) -> Mask:
        """Where these upper bounds of the sides do not prove the claim."""
        return self.is_broken(bounds, self.rounding) | self.excludes_zero & (bounds >= 0)


def replay_error(relaxation: Relaxation, values: Mapping[str, Array]) -> Array:
    """About the most that rounding moves the output by, given every layer's values at one point.

    The relaxation's units are too coarse for this, since they cover the whole region.
    """
    sizes: dict[str, Array] = {}
    for name, layer in relaxation.network.layers.items():
        if isinstance(layer, Affine):
            sizes[name] = layer.absolute.apply(sizes)
        elif isinstance(layer, Relu):
            source = sizes[layer.source]
            sizes[name] = np.where(values[layer.source] < -ROUNDING * source, 0, source)
        elif hull := relaxation.hulls.get(name):
            steepest = np.abs(hull.slopes).max(0)
            sizes[name] = np.abs(values[name]) + (steepest * hull.read(sizes)).sum(-1)
        elif not isinstance(relaxation.regions[name], Box):
            sizes[name] = relaxation.units[name]  # since rounding may put a point outside a ball
        else:
            sizes[name] = np.abs(values[name])
    return ROUNDING * sizes[relaxation.network.output]
