"""Intermediate boxes of `exact`'s own: by interval arithmetic, or by one LP per bound.

Each is rounded outward as it is made, so it holds over the reals.
"""

import math
from collections.abc import Container, Mapping
from fractions import Fraction

import numpy as np

from exact.lp.proved import Prover
from exact.lp.substitution import side_rows
from exact.problem.arrays import Array
from exact.problem.errors import SolverError
from exact.problem.hull import Hull, hull_of, image_of
from exact.problem.network import Affine, Matrix, Network, Relu
from exact.problem.nonlinear import Planar
from exact.problem.regions import Box, Region, Regions, checked_regions
from exact.problem.relaxation import Relaxation, relax_up_to
from exact.problem.rounding import error_bound

# The products that make up one end of an affine layer. The entries of each matrix have one sign.
_Terms = list[tuple[Matrix, Array]]
# A layer this small is summed in fractions, so a worked example keeps its round numbers.
_FEW_TERMS = 64


def interval_boxes(network: Network, region: Regions) -> dict[str, Box]:
    """A box for every source of a nonlinear layer by interval arithmetic.

    Over a region that is no box, the affine image of the inputs gets its exact range instead.
    """
    regions = checked_regions(network, region)
    only_boxes = all(isinstance(one, Box) for one in regions.values())
    return _boxes(network, regions, () if only_boxes else _affine_images(network))


def lp_boxes(network: Network, region: Regions) -> dict[str, Box]:
    """A box for every source of a nonlinear layer, in order, each bound by an LP of its own.

    These are the boxes of LP-ALL (Salman et al. 2019).
    """
    return _boxes(network, checked_regions(network, region), network.relaxed_sources)


def _boxes(
    network: Network, regions: Mapping[str, Region], by_lp: Container[str]
) -> dict[str, Box]:
    boxes: dict[str, Box] = {}
    hulls: dict[str, Hull] = {}
    for name in network.layers:
        if name in network.planars:
            hulls[name] = hull_of(network, name, boxes)
        boxes[name] = interval_step(network, regions, name, boxes, hulls, outward=True)
        if name in by_lp:
            sides = _lp_sides(relax_up_to(network, regions, boxes, name, hulls))
            # Intervals are never tighter than the LP, but they get a bound like 0 exactly.
            boxes[name] = box_from_sides(np.minimum(sides, sides_of(boxes[name])))
    return {name: boxes[name] for name in network.relaxed_sources}


def interval_step(
    network: Network,
    regions: Mapping[str, Region],
    name: str,
    earlier: Mapping[str, Box],
    hulls: Mapping[str, Hull],
    outward: bool = False,
) -> Box:
    """The box of one layer, from those of the layers that it reads, or from its hull."""
    layer = network.layers[name]
    if name in hulls:
        return image_of(network, name, hulls[name], outward)
    if isinstance(layer, Relu):
        box = earlier[layer.source]
        return Box(np.maximum(box.lower, 0), np.maximum(box.upper, 0))
    if not isinstance(layer, Affine):
        return Box(regions[name].lower, regions[name].upper)
    lows, highs = [], []
    for source, matrix in layer.terms.items():
        box, plus, minus = earlier[source], matrix.maximum(0), matrix.minimum(0)
        lows += [(plus, box.lower), (minus, box.upper)]
        highs += [(plus, -box.upper), (minus, -box.lower)]
    with np.errstate(over="ignore", invalid="ignore"):
        lower, negated = _sum(layer.bias, lows), _sum(-layer.bias, highs)
        if outward:
            sizes = {s: np.maximum(-earlier[s].lower, earlier[s].upper) for s in layer.terms}
            lower = _rounded_down(lower, layer, layer.bias, lows, sizes)
            negated = _rounded_down(negated, layer, -layer.bias, highs, sizes)
    upper = 0.0 - negated
    if not np.isfinite([lower, upper]).all():
        raise ValueError(f"the range of layer {name!r} overflows float64: rescale the weights")
    return Box(lower, upper)


def _sum(bias: Array, terms: _Terms) -> Array:
    return sum((matrix @ end for matrix, end in terms), bias)


def _rounded_down(
    total: Array, layer: Affine, bias: Array, terms: _Terms, sizes: Mapping[str, Array]
) -> Array:
    """A lower bound on the real value of `total`, which `_sum` computed from these terms."""
    size = sum((np.abs(matrix @ np.abs(end)) for matrix, end in terms), np.abs(bias))
    count = sum(np.diff(matrix.indptr) + 1 for matrix, _ in terms)
    error = error_bound(size, count) + layer.inaccuracy(size, sizes)
    if layer.absolute_error:
        return total - error
    # An end of exactly 0 keeps a neuron stable, so a sum whose sign is in doubt is found exactly.
    has_terms = sum((np.abs(matrix @ (end != 0)) for matrix, end in terms), np.abs(bias)) > 0
    bounds = np.where(has_terms, total - error, 0.0)
    exactly = (np.abs(total) <= error) | (np.sum(count) <= _FEW_TERMS)
    if not layer.relative_error:
        for row in np.flatnonzero(has_terms & exactly & np.isfinite(error)).tolist():
            real = sum((_exact_dot(matrix, row, end) for matrix, end in terms), Fraction(bias[row]))
            nearest = float(real)
            bounds[row] = nearest if nearest <= real else math.nextafter(nearest, -math.inf)
    return bounds


def _exact_dot(matrix: Matrix, row: int, vector: Array) -> Fraction:
    entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
    pairs = zip(matrix.data[entries], vector[matrix.indices[entries]], strict=True)
    return sum((Fraction(weight) * Fraction(z) for weight, z in pairs), Fraction(0))


def sides_of(box: Box) -> Array:
    """(−lower, upper), in the order of `side_rows`."""
    return np.concatenate([-box.lower, box.upper])


def box_from_sides(sides: Array) -> Box:
    """The inverse of `sides_of`. Valid ends cross only by rounding, and are then swapped."""
    negated_lower, upper = np.split(sides, 2)
    return Box(np.minimum(-negated_lower, upper), np.maximum(-negated_lower, upper))


def _lp_sides(relaxation: Relaxation) -> Array:
    """Proved upper bounds on (−output, output), with one LP for each."""
    output = relaxation.network.output
    size = relaxation.network.sizes[output]
    prover = Prover(relaxation)
    if relaxation.is_exact:
        return prover.sides()
    # Imported here so that interval boxes need no solver.
    from exact.lp.reduced import minimiser

    minimise = minimiser(relaxation)
    objectives = -side_rows(np.arange(2 * size), size)
    solutions = (minimise(objectives[[side]].toarray()[0]) for side in range(2 * size))
    sides = np.array([-prover.lower(found.c, found.multipliers) for found in solutions])
    if (sides[:size] + sides[size:] < -1e-9 * relaxation.row_unit(output)).any():
        raise SolverError(f"the bounds of layer {output!r} cross by more than rounding")
    return sides


def _affine_images(network: Network) -> set[str]:
    """The layers that are affine in the inputs, and are read by a layer that is not."""
    nonlinear: set[str] = set()
    for name, layer in network.layers.items():
        if isinstance(layer, Relu | Planar) or nonlinear.intersection(layer.sources):
            nonlinear.add(name)
    read = {source for name in nonlinear for source in network.layers[name].sources}
    return (read - nonlinear) & set(network.affines)
