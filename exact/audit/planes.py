"""Testing what a layer claims: a Function's planes, interval and sums, and a Product's limit.

The planes are searched for a violation. One that is found is real, but finding none is no proof.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from exact.audit.search import highest
from exact.problem.arrays import Array
from exact.problem.backward import walk_back
from exact.problem.hull import Hull, claimed_interval
from exact.problem.network import Affine, Network
from exact.problem.nonlinear import Function, Product
from exact.problem.regions import Box, Region, Regions
from exact.problem.relaxation import Relaxation
from exact.problem.support import pull_inside

# A claim may be off by this share of the numbers that make it up at the point,
_TOLERANCE = 1e-9
# and by this share of the largest on the box, to which its offset was rounded.
_ROUNDING = 1e-14
_PROBES = 32


@dataclass(frozen=True, eq=False)
class Violation:
    """A claim about output `neuron` that is off by `excess`. `message` says which, and where.

    `point` holds the entries that the output reads there, if the claim is a plane or an interval.
    """

    message: str
    excess: float
    neuron: int
    point: Array | None = None


def audit_planes(
    network: Network, region: Regions, boxes: Mapping[str, Box]
) -> dict[str, Violation]:
    """The worst violation of each layer that has one, over these boxes of the layers' sources."""
    relaxation = Relaxation(network, region, boxes)
    found = {
        name: violation_of(network, relaxation.regions, name, hull)
        for name, hull in relaxation.hulls.items()
    }
    return {name: violation for name, violation in found.items() if violation is not None}


def violation_of(
    network: Network, regions: Mapping[str, Region], name: str, hull: Hull
) -> Violation | None:
    layer = network.planars[name]
    if isinstance(layer, Product):
        return _limit_violation(network, layer)
    return _plane_violation(layer, hull) or _sum_violation(network, regions, name, hull)


def _plane_violation(layer: Function, hull: Hull) -> Violation | None:
    """The ends of the claimed interval are searched as two more, level planes."""
    slopes = np.concatenate([hull.slopes, np.zeros((2, *hull.lower.shape))])
    offsets = np.concatenate([hull.offsets, claimed_interval(layer, hull)])
    signs = np.append(hull.signs, [-1, 1])
    largest = np.maximum(-hull.lower, hull.upper)
    # A function such as GELU rounds relative to its input, however small its value is.
    floors = _ROUNDING * (((1 + np.abs(slopes)) * largest).sum(-1) + np.abs(offsets))
    floors += _TOLERANCE * np.abs(offsets)

    def beyond_rounding(points: Array, values: Array, some: slice) -> Array:
        """How far the values are on the wrong side of some planes, less the tolerance."""
        index = (some, *[None] * (values.ndim - 2))
        with np.errstate(invalid="ignore"):
            rise = np.einsum("...j,...j->...", slopes[index], points)
            excess = signs[index][..., None] * (values - rise - offsets[index])
            excess -= _TOLERANCE * np.abs(values) + floors[index]
        return np.where(np.isnan(excess), np.inf, excess)

    points = highest(layer, hull.lower, hull.upper, len(signs), beyond_rounding)
    with np.errstate(all="ignore"):
        values = layer.apply({layer.source: points.reshape(len(points), -1)})
    scores = beyond_rounding(points, values, slice(None))
    if scores.max() <= 0:
        return None
    # A wrong plane makes the interval that is read off it wrong too, so planes come first.
    scores = scores[:-2] if scores[:-2].max() > 0 else scores
    plane, neuron = map(int, np.unravel_index(scores.argmax(), scores.shape))
    names = [f"lower plane {k}" for k in range(hull.below)]
    names += [f"upper plane {k}" for k in range(len(hull.offsets) - hull.below)]
    names += ["the interval's lower end", "the interval's upper end"]
    point, value = points[plane, neuron], values[plane, neuron]
    height = slopes[plane, neuron] @ point + offsets[plane, neuron]
    where = ", ".join(f"{z:.9g}" for z in point)
    message = (
        f"{names[plane]} of neuron {neuron} is violated: at ({where}) "
        f"it is {height:.9g} and the function is {value:.9g}"
    )
    excess = abs(value - height) if np.isfinite(value) else np.inf
    return Violation(message, float(excess), neuron, point)


def _sum_violation(
    network: Network, regions: Mapping[str, Region], name: str, hull: Hull
) -> Violation | None:
    """A softmax sums to 1 only on inputs that the layers before it can give, so those are run."""
    if hull.simplex is None:
        return None
    rng, inputs = np.random.default_rng(0), {}
    for source, region in regions.items():
        shares = rng.random((_PROBES, region.lower.size))
        shares[::2] = shares[::2].round()
        inputs[source] = pull_inside(region, region.lower + shares * (region.upper - region.lower))
    sums = network.up_to(name).forward(inputs)[name] @ hull.sums.T
    excess = np.nan_to_num(np.abs(sums - 1), nan=np.inf)
    if excess.max() <= _TOLERANCE:
        return None
    probe, row = np.unravel_index(excess.argmax(), excess.shape)
    first = int(row) * hull.simplex
    message = f"neurons {first} to {first + hull.simplex - 1} sum to {sums[probe, row]:.9g}, not 1"
    return Violation(message, float(excess.max()), first)


def _limit_violation(network: Network, layer: Product) -> Violation | None:
    if layer.limit is None:
        return None
    largest = _largest_normalised(network, layer)
    if largest is None:
        message = f"the limit {layer.limit:.9g} is unproved: this is not x/√(Σ a·x² + δ)"
        return Violation(message, np.inf, 0)
    neuron = int(largest.argmax())
    if largest[neuron] <= layer.limit * (1 + _TOLERANCE):
        return None
    message = (
        f"the limit {layer.limit:.9g} is unproved: the normalisation keeps neuron {neuron} "
        f"within {largest[neuron]:.9g} only"
    )
    return Violation(message, float(largest[neuron] - layer.limit), neuron)


def _largest_normalised(network: Network, layer: Product) -> Array | None:
    """The most that |x_i|/√(Σ a_j x_j² + δ) can be, if the network computes that with a, δ ≥ 0.

    It is 1/√a_i. If those x_j always sum to 0, Cauchy–Schwarz adds 1/Σ_{j≠i} 1/a_j to a_i.
    """
    (x, entries), (scale, groups) = layer.factors
    root = network.layers[scale]
    if not _is_power(root, -0.5):
        return None
    (variance,) = root.sources
    seed = {variance: sp.eye_array(network.sizes[variance], format="csr")}
    duals = walk_back(network, seed, lambda _, dual: 0 * dual, lambda *_: {})
    ends = [name for name in duals if name not in network.affines]
    if len(ends) != 1 or network.layers[ends[0]].sources != (x,):
        return None
    a = sp.csr_array(duals[ends[0]])
    a.eliminate_zeros()
    delta = sum(duals[name] @ one.bias for name, one in network.affines.items() if name in duals)
    if not _is_power(network.layers[ends[0]], 2) or (a.data < 0).any() or np.min(delta) < 0:
        return None
    own, before = a[groups, entries], network.layers[x]
    centred = np.zeros(a.shape[0], bool)
    if isinstance(before, Affine):
        members = (a > 0).astype(np.float64)
        parts = sp.hstack([*before.terms.values(), sp.csr_array(before.bias[:, None])])
        centred = abs(members @ parts).sum(1) <= _ROUNDING * (members @ abs(parts)).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        inverses = sp.csr_array((1 / a.data, a.indices, a.indptr), a.shape).sum(1)
        others = np.maximum(inverses[groups] - 1 / own, 0)
        return np.where(own > 0, (own + np.where(centred[groups], 1 / others, 0)) ** -0.5, np.inf)


def _is_power(layer: object, exponent: float) -> bool:
    if not isinstance(layer, Function) or layer.width != 1:
        return False
    z = np.geomspace(1e-12, 1e12, _PROBES)
    z = np.tile(np.append(z, -z) if exponent == 2 else z, (layer.size, 1)).T
    with np.errstate(all="ignore"):
        return np.allclose(layer.apply({layer.source: z}), z**exponent, _TOLERANCE, 0)
