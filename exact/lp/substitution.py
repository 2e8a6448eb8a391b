"""Bounds without a solver: put one plane on each side of each neuron, and substitute back.

This is the back-substitution of Fast-Lin (Weng et al. 2018) and CROWN (Zhang et al. 2018).
"""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.sparse as sp

from exact.problem.arrays import Array, Indices, Mask, positive
from exact.problem.backward import walk_back
from exact.problem.network import Matrix, Network
from exact.problem.relaxation import Relaxation
from exact.problem.support import maximiser, support

# Rows substituted at once. It bounds the memory that they take once they are dense.
CHUNK = 256


def chunks(indices: Indices) -> list[Indices]:
    return [indices[start : start + CHUNK] for start in range(0, indices.size, CHUNK)]


def unit_rows(neurons: Indices, size: int) -> sp.csr_array:
    """The rows e_j for j in `neurons`: shape (len(neurons), size)."""
    entries = np.ones(neurons.size), (np.arange(neurons.size), neurons)
    return sp.csr_array(entries, shape=(neurons.size, size))


def side_rows(sides: Indices, size: int) -> sp.csr_array:
    """Objectives for the sides of a box: side j < size is −e_j, and side size + j is e_j.

    Their maxima are (−lower, upper), which lets both ends be treated alike.
    """
    rows = unit_rows(sides % size, size)
    rows.data[sides < size] = -1
    return rows


def scale_columns(rows: Matrix, factor: Array | Mask) -> Matrix:
    return _map_entries(rows, lambda entries, columns: entries * factor[columns])


def constant_term(network: Network, duals: Mapping[str, Matrix], count: int) -> Array:
    """Σ v·b over the affine layers, for each of `count` rows."""
    terms = (duals[name] @ layer.bias for name, layer in network.affines.items() if name in duals)
    return sum(terms, np.zeros(count))


def fixed_alphas(relaxation: Relaxation) -> list[dict[str, Array]]:
    """The usual slopes of the line below an unstable ReLU.

    They are Fast-Lin's, parallel to the chord; CROWN's, with the least area; 0; and 1.
    """
    relus = {name: relu for name, relu in relaxation.triangles.items() if relu.unstable.any()}
    least_area = {name: (relu.u > -relu.l).astype(np.float64) for name, relu in relus.items()}
    ends = [{name: np.full_like(relu.l, end) for name, relu in relus.items()} for end in (0, 1)]
    return [{}, least_area, *ends] if relus else [{}]


def side_bounds(relaxation: Relaxation, sides: Indices, alpha: Mapping[str, Array]) -> Array:
    """An upper bound for each of `side_rows` on the output. Exact if nothing is relaxed.

    A layer with an entry in `alpha`, all within [0, 1], takes that. Otherwise a Relu takes the
    slope of its chord, and any other layer its nearest planes.
    """
    bounds = [np.zeros(0)]
    for chunk in chunks(sides):
        directions, constant = _upper_planes(relaxation, chunk, alpha)
        maxima = (support(relaxation.regions[name], rows) for name, rows in directions.items())
        bounds.append(sum(maxima, constant))
    return np.concatenate(bounds)


def side_corners(
    relaxation: Relaxation, sides: Indices, alpha: Mapping[str, Array]
) -> dict[str, Array]:
    """The inputs at which `side_bounds` are attained: shape (len(sides), n) per input."""
    directions, _ = _upper_planes(relaxation, sides, alpha)
    return {name: maximiser(relaxation.regions[name], rows) for name, rows in directions.items()}


def _upper_planes(
    relaxation: Relaxation, sides: Indices, alpha: Mapping[str, Array]
) -> tuple[dict[str, Array], Array]:
    """Directions and constants with side ≤ Σ direction·input + constant over the relaxation."""
    network, intercepts = relaxation.network, []

    def through_relu(name: str, rows: Matrix) -> Matrix:
        relu = relaxation.triangles[name]
        above = relu.slope
        below = np.where(relu.unstable, alpha.get(name, above), above)
        positive_part = _map_entries(rows, lambda entries, _: np.maximum(entries, 0))
        intercepts.append(positive_part @ (relu.unstable * -relu.l * above))
        return _map_entries(rows, lambda v, j: v * np.where(v > 0, above[j], below[j]))

    def through_planes(name: str, rows: Matrix) -> dict[str, Array]:
        hull = relaxation.hulls[name]
        rows = rows.toarray() if sp.issparse(rows) else rows
        if hull.simplex:
            # An entry costs |v̂ − γ| times its gap, so γ is the mean of v̂, weighted by range.
            width = hull.range.upper - hull.range.lower
            gamma = (rows * width) @ hull.sums.T / positive(hull.sums @ width)
            rows = rows - np.repeat(gamma, hull.simplex, axis=1)
            intercepts.append(gamma.sum(1))
        below, above = hull.mixed(alpha[name] if name in alpha else hull.nearest())
        plus, minus = np.maximum(rows, 0), np.minimum(rows, 0)
        intercepts.append(plus @ above[1] + minus @ below[1])
        return hull.hand_back(plus[..., None] * above[0] + minus[..., None] * below[0])

    seed = side_rows(sides, network.sizes[network.output])
    duals = walk_back(network, {network.output: seed}, through_relu, through_planes)
    directions = {}
    for name in network.inputs:
        rows = duals.get(name, np.zeros((sides.size, network.sizes[name])))
        directions[name] = rows.toarray() if sp.issparse(rows) else rows
    return directions, sum(intercepts, constant_term(network, duals, sides.size))


def _map_entries(rows: Matrix, function: Callable[[Array, Indices | slice], Array]) -> Matrix:
    """function(entries, their columns) on dense or sparse rows. It must map 0 to 0."""
    if not sp.issparse(rows):
        return function(rows, slice(None))
    mapped = rows.tocsr(copy=True)
    mapped.data = function(mapped.data, mapped.indices)
    mapped.eliminate_zeros()
    return mapped
