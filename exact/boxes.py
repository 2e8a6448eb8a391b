"""Intermediate boxes of `exact`'s own: by interval arithmetic, or by one LP per bound."""

from collections.abc import Mapping

import numpy as np

from exact.arrays import Array
from exact.errors import SolverError
from exact.hull import Hull, hull_of, image_of
from exact.network import Affine, Network, Relu
from exact.regions import Ball, Box, Region, Regions, checked_regions
from exact.relaxation import Relaxation, relax_up_to
from exact.substitution import side_bounds, side_rows


def interval_boxes(network: Network, region: Regions) -> dict[str, Box]:
    """A box for every source of a nonlinear layer by interval arithmetic.

    Over an ℓ1 or ℓ2 ball, the affine image of the inputs gets its exact range instead.
    """
    regions = checked_regions(network, region)
    has_ball = any(isinstance(one, Ball) for one in regions.values())
    images = _affine_images(network) if has_ball else set()
    boxes: dict[str, Box] = {}
    for name in network.layers:
        if name in images:
            every = np.arange(2 * network.sizes[name])
            boxes[name] = box_from_sides(
                side_bounds(relax_up_to(network, regions, {}, name), every)
            )
        else:
            boxes[name] = interval_step(network, regions, name, boxes)
    return {name: boxes[name] for name in network.relaxed_sources}


def lp_boxes(network: Network, region: Regions) -> dict[str, Box]:
    """A box for every source of a nonlinear layer, in order, each bound by an LP of its own."""
    regions, sources = checked_regions(network, region), network.relaxed_sources
    boxes: dict[str, Box] = {}
    hulls: dict[str, Hull] = {}
    for name in network.layers:
        if name in network.planars:
            hulls[name] = hull_of(network, name, boxes)
        boxes[name] = interval_step(network, regions, name, boxes, hulls.get(name))
        if name in sources:
            sides = _lp_sides(relax_up_to(network, regions, boxes, name, hulls))
            # Intervals are never tighter than the LP, but they get a bound like 0 exactly.
            boxes[name] = box_from_sides(np.minimum(sides, sides_of(boxes[name])))
    return {name: boxes[name] for name in sources}


def interval_step(
    network: Network,
    regions: Mapping[str, Region],
    name: str,
    earlier: Mapping[str, Box],
    hull: Hull | None = None,
) -> Box:
    """The box of one layer, from those of the layers that it reads, or from its hull if given."""
    layer = network.layers[name]
    if name in network.planars:
        return image_of(network, name, hull or hull_of(network, name, earlier))
    if isinstance(layer, Relu):
        box = earlier[layer.source]
        return Box(np.maximum(box.lower, 0), np.maximum(box.upper, 0))
    if not isinstance(layer, Affine):
        return Box(regions[name].lower, regions[name].upper)
    lower, upper = layer.bias, layer.bias
    with np.errstate(over="ignore", invalid="ignore"):
        for source, matrix in layer.terms.items():
            box, plus, minus = earlier[source], matrix.maximum(0), matrix.minimum(0)
            lower = lower + (plus @ box.lower + minus @ box.upper)
            upper = upper + (plus @ box.upper + minus @ box.lower)
    if not np.isfinite([lower, upper]).all():
        raise ValueError(f"the range of layer {name!r} overflows float64: rescale the weights")
    return Box(lower, upper)


def sides_of(box: Box) -> Array:
    """(−lower, upper), in the order of `side_rows`."""
    return np.concatenate([-box.lower, box.upper])


def box_from_sides(sides: Array) -> Box:
    """The box of two valid bounds per neuron. Being valid, they cross by rounding only."""
    negated_lower, upper = np.split(sides, 2)
    return Box(np.minimum(-negated_lower, upper), np.maximum(-negated_lower, upper))


def _lp_sides(relaxation: Relaxation) -> Array:
    output = relaxation.network.output
    size = relaxation.network.sizes[output]
    every = np.arange(2 * size)
    if relaxation.is_exact:
        return side_bounds(relaxation, every)
    # Imported here so that interval boxes need no solver.
    from exact.reduced import minimiser

    minimise = minimiser(relaxation)
    objectives = -side_rows(every, size)
    sides = np.array([-minimise(objectives[[side]].toarray()[0]).value for side in every])
    if (sides[:size] + sides[size:] < -1e-9 * relaxation.row_unit(output)).any():
        raise SolverError(f"the bounds of layer {output!r} cross by more than rounding")
    return sides


def _affine_images(network: Network) -> set[str]:
    """The last affine layers before any nonlinear one: those that something past one reads."""
    past_relu: set[str] = set()
    for name, layer in network.layers.items():
        if (
            isinstance(layer, Relu)
            or name in network.planars
            or past_relu.intersection(layer.sources)
        ):
            past_relu.add(name)
    read = {source for name in past_relu for source in network.layers[name].sources}
    return (read - past_relu) & set(network.affines)
