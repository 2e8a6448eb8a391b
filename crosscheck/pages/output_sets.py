"""The output sets of a network with two outputs: the LP's polygon, and points really reached."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

import exact
from crosscheck.common.report import Array
from exact.lp.reduced import minimiser
from exact.problem.support import pull_inside

# An ℓ2 ball has no last vertex, and a region of many dimensions has thousands.
MOST_LPS = 300
# A point is a new vertex if it lies beyond an edge by this share of the polygon's extent.
FLATNESS = 1e-7
SAMPLES = 2000


@dataclass(frozen=True, eq=False)
class Polygon:
    """The outputs that the LP allows. Unless `complete`, there are more beyond the edges."""

    vertices: Array  # (count, 2), anticlockwise
    inputs: dict[str, Array]  # (count, size): where the LP reaches each vertex
    complete: bool


def lp_polygon(relaxation: exact.Relaxation) -> Polygon:
    """Push each edge outwards by an LP, until none moves."""
    minimise, output = minimiser(relaxation), relaxation.network.output
    points: list[dict[str, Array]] = []

    def support(direction: Array) -> Array:
        point = minimise(-direction).activations
        points.append({name: point[name] for name in (output, *relaxation.regions)})
        return point[output]

    corners = np.array([support(axis) for axis in np.vstack([np.eye(2), -np.eye(2)])])
    # The second term keeps rounding from passing for vertices when the polygon is a point.
    flat = FLATNESS * np.ptp(corners, axis=0).max() + 1e-12 * np.abs(corners).max()
    ring = [0, 1, 2, 3]  # positions in `points`, anticlockwise
    edges = deque(pairwise([*ring, 0]))
    while edges and len(points) < MOST_LPS:
        start, end = edges.popleft()
        origin = points[start][output]
        dx, dy = points[end][output] - origin
        if (length := np.hypot(dx, dy)) > flat:
            outwards, new = np.array([dy, -dx]) / length, len(points)
            if outwards @ (support(outwards) - origin) > flat:
                ring.insert(ring.index(start) + 1, new)
                edges += [(start, new), (new, end)]
    around = {name: np.array([points[i][name] for i in ring]) for name in points[0]}
    distinct = np.hypot(*(around[output] - np.roll(around[output], 1, axis=0)).T) > flat
    distinct[0] |= not distinct.any()
    inputs = {name: around[name][distinct] for name in relaxation.regions}
    return Polygon(around[output][distinct], inputs, complete=not edges)


def sampled_outputs(relaxation: exact.Relaxation, polygon: Polygon) -> Array:
    """The real network's outputs at points of the region, as (count, 2).

    In many dimensions uniform points all land near the centre's output, so half of the points
    are mixtures of the inputs behind the polygon's vertices.
    """
    rng, network, half = np.random.default_rng(0), relaxation.network, SAMPLES // 2
    one, other = rng.integers(len(polygon.vertices), size=(2, half))
    weight = rng.random((half, 1))
    points = {}
    for name, region in relaxation.regions.items():
        extreme = polygon.inputs[name]
        uniform = rng.uniform(region.lower, region.upper, (half, region.lower.size))
        mixed = weight * extreme[one] + (1 - weight) * extreme[other]
        points[name] = pull_inside(region, np.concatenate([uniform, mixed, extreme]))
    inputs = (dict(zip(points, row, strict=True)) for row in zip(*points.values(), strict=True))
    return np.array([network.forward(x)[network.output] for x in inputs])
