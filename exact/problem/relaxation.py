"""The data of one relaxed problem: which rows it has, and how large their numbers are."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, Mask, as_vector, positive
from exact.problem.hull import Hull, hull_of
from exact.problem.network import Affine, Network, Relu
from exact.problem.regions import (
    Ball,
    Box,
    Region,
    Regions,
    base_of,
    checked_boxes,
    checked_regions,
)
from exact.problem.rounding import UNDERFLOW

# A triangle with a side this short, relative to its source's unit, is a segment to a solver.
_THIN = 1e-4
# A ReLU's unit is at least this share of its source's, whose rounding error it carries.
_LEAST_RELU_UNIT = 1e-3
# Any other nonlinear layer's unit is at least this share of the numbers in its planes.
_LEAST_HULL_UNIT = 1e-6
# A box counts as broken past this share of its neuron's unit.
_BOX_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Triangles:
    """The neurons of one ReLU over the box [l, u] of its source. Arrays have shape (n,).

    An unstable neuron is relaxed to the triangle (l, 0), (0, 0), (u, u) of Ehlers (2017).
    """

    source: str
    l: Array
    u: Array

    @cached_property
    def off(self) -> Mask:
        return self.u <= 0

    @cached_property
    def on(self) -> Mask:
        return (self.l >= 0) & (self.u > 0)

    @cached_property
    def unstable(self) -> Mask:
        return (self.l < 0) & (self.u > 0)

    @cached_property
    def slope(self) -> Array:
        """s: 0 where off, 1 where on, u/(u − l) where unstable."""
        return self.over(self.u, self.u - self.l) + self.on

    def over(self, numerator: Array, denominator: Array) -> Array:
        """The quotient on unstable neurons, and 0 on the others."""
        return np.divide(numerator, denominator, out=np.zeros_like(self.l), where=self.unstable)


@dataclass(frozen=True, eq=False)
class Relaxation:
    """A network over a region, with each nonlinear layer replaced by its rows over given boxes.

    Every source of such a layer needs a box, and any layer may have one. With `box_rows` the LP
    also keeps each boxed layer inside its box (LP□). Without, it does so only for the sources of
    Functions and Products, and the other boxes just shape the triangles.

    A Product with a limit always has a box within that limit, since the dual needs its β.
    """

    network: Network
    region: Regions
    boxes: Mapping[str, Box]
    box_rows: bool = True
    # Hulls over these boxes that the caller has built already.
    built: Mapping[str, Hull] = field(default_factory=dict, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        checked_regions(self.network, self.region)
        boxes = checked_boxes(self.network, self.boxes)
        for name, limit in self.network.limits.items():
            limits = np.full(self.network.sizes[name], limit)
            box = boxes.get(name) or Box(-limits, limits)
            boxes[name] = Box(box.lower.clip(-limit, limit), box.upper.clip(-limit, limit))
        in_order = {name: boxes[name] for name in self.network.layers if name in boxes}
        object.__setattr__(self, "boxes", in_order)
        for name, layer in (self.network.relus | self.network.planars).items():
            for source in layer.sources:
                if source not in self.boxes:
                    raise ValueError(f"there is no box for {source!r}, which {name!r} reads")

    @cached_property
    def regions(self) -> dict[str, Region]:
        return checked_regions(self.network, self.region)

    @property
    def is_conic(self) -> bool:
        bases = map(base_of, self.regions.values())
        return any(isinstance(base, Ball) and base.p == 2 for base in bases)

    @cached_property
    def triangles(self) -> dict[str, Triangles]:
        boxes = self.boxes
        return {
            name: Triangles(relu.source, boxes[relu.source].lower, boxes[relu.source].upper)
            for name, relu in self.network.relus.items()
        }

    @cached_property
    def hulls(self) -> dict[str, Hull]:
        return {
            name: self.built.get(name) or hull_of(self.network, name, self.boxes)
            for name in self.network.planars
        }

    def with_lines(self, slopes: Mapping[str, Array]) -> "Relaxation":
        """This LP with more rows, as `Function.with_lines` takes them, by layer name."""
        if not slopes:
            return self
        kept = {name: hull for name, hull in self.hulls.items() if name not in slopes}
        return replace(self, network=self.network.with_lines(slopes), built=kept)

    @property
    def is_exact(self) -> bool:
        """Whether nothing is relaxed: the network is affine over these boxes."""
        return not self.hulls and not any(relu.unstable.any() for relu in self.triangles.values())

    @cached_property
    def units(self) -> dict[str, Array]:
        """The size of the numbers that make up each neuron; 0 only where it is always 0.

        Solvers and residuals measure in these units, so that a fixed tolerance means the same
        for weights of 1e-10 as for weights of 1e10.
        """
        units: dict[str, Array] = {}
        for name, layer in self.network.layers.items():
            if isinstance(layer, Affine):
                units[name] = layer.absolute.apply(units)
            elif isinstance(layer, Relu):
                relu, source = self.triangles[name], units[layer.source]
                largest = np.where(relu.on, np.minimum(relu.u, source), relu.u)
                units[name] = np.where(relu.off, 0, np.maximum(largest, _LEAST_RELU_UNIT * source))
            elif hull := self.hulls.get(name):
                # The cap keeps the steepest tangent of 1/z from dwarfing the outputs themselves.
                numbers = np.minimum(hull.magnitudes(units).max(0), hull.read(units).sum(-1))
                least = _LEAST_HULL_UNIT * numbers
                units[name] = np.maximum(np.maximum(-hull.range.lower, hull.range.upper), least)
            else:
                units[name] = np.maximum(-self.regions[name].lower, self.regions[name].upper)
            if box := self.boxes.get(name):
                # A neuron that is always 0 here may have an outward box, on which later rows rest.
                size = np.maximum(-box.lower, box.upper)
                units[name] = np.where(units[name] > 0, units[name], size)
            # Rows are divided by their units, so none may be small enough to overflow them.
            units[name] = np.maximum(units[name], UNDERFLOW * (units[name] > 0))
        return units

    def row_unit(self, name: str) -> Array:
        """A positive unit for the rows of a layer; those of a Relu span its source too."""
        unit = self.units[name]
        if name in self.triangles:
            unit = np.maximum(unit, self.units[self.triangles[name].source])
        return positive(unit)

    def plane_units(self, name: str) -> Array:
        """The size of the numbers in each row of a hull: (planes, size)."""
        return self.row_unit(name) + self.hulls[name].magnitudes(self.units)

    def objective_unit(self, c: Array) -> float:
        """The size of the numbers that make up c·output."""
        return float(np.abs(c) @ self.units[self.network.output]) or 1.0

    def enforced(self, name: str) -> Mask:
        """The neurons of a boxed layer that an unstable triangle keeps inside the box."""
        box = self.boxes[name]
        return (box.lower < 0) & (box.upper > 0) & (name in self.network.relu_sources)

    def thin(self, name: str) -> Mask:
        """Those of `enforced` whose triangle is too flat for a solver to enforce the box."""
        box = self.boxes[name]
        shortest = np.minimum(-box.lower, box.upper)
        unit = np.maximum(self.units[name], box.upper - box.lower)
        return self.enforced(name) & (shortest < _THIN * unit)

    def boxed(self, name: str) -> Mask:
        """The neurons of a boxed layer that get the rows l ≤ z ≤ u."""
        # Planes hold only inside their box, so they always bring its rows.
        read = name in self.network.planar_sources or name in self.network.limits
        return (self.box_rows & ~self.enforced(name)) | self.thin(name) | read

    def broken(self, name: str, z: Array) -> Mask:
        """Those of `boxed` whose rows the point z violates."""
        outside = np.maximum(self.boxes[name].lower - z, z - self.boxes[name].upper)
        return self.boxed(name) & (outside > _BOX_TOLERANCE * self.row_unit(name))

    def objective(self, c: ArrayLike) -> Array:
        return as_vector(c, "the objective c", self.network.sizes[self.network.output])


def relax_up_to(
    network: Network,
    region: Regions,
    boxes: Mapping[str, Box],
    layer: str,
    hulls: Mapping[str, Hull] | None = None,
) -> Relaxation:
    """The LP of the layers before `layer`, which knows nothing of that layer's own box.

    For ReLUs alone it is the plain LP. Beyond them it has the earlier boxes as rows.
    """
    head = network.up_to(layer)
    if head.planars:
        earlier = {n: boxes[n] for n in head.layers if n in boxes and n != layer}
        return Relaxation(head, region, earlier, built=hulls or {})
    return Relaxation(head, region, {n: boxes[n] for n in head.relu_sources}, box_rows=False)
