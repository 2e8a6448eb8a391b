"""The layers besides Relu that are not affine: any function that lists planes, and products.

Each output of such a layer reads `width` entries of its sources, which `picks` selects.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, Indices
from exact.problem.rounding import error_bound

# (slope, offset). They broadcast to (size, width) and (size,); for width 1, both to (size,).
Plane = tuple[ArrayLike, ArrayLike]
Sides = tuple[Sequence[Plane], Sequence[Plane]]  # the lower planes, the upper planes


@dataclass(frozen=True, eq=False)
class Function:
    """`size` outputs, each a function of its own `width` consecutive entries of the source.

    forward: from (batch, size·width) to (batch, size).
    planes: from a box (lower, upper) of the source to planes below and above the function on it.
    interval: from such a box to one around the outputs, if that is tighter than the planes show.
    simplex: each run of this many outputs sums to 1, as a softmax's do.
    kinks: (count, size), if the function is entrywise and affine between these points.
    is_max: each output is the largest of its entries.
    roundings: the relative error of `forward`, `planes` and `interval`, in units of 2⁻⁵³.
    absolute_error: from a box to how much further off they can be, where terms cancel.
    offsets: if the function is entrywise, from slopes (lines, size) and a box to the least and
        the greatest f(z) − slope·z on it. That gives a line of any slope on each side.

    `planes`, `interval`, `simplex` and the lines from `offsets` are claims, which `audit_planes`
    tests against `forward`.
    """

    source: str
    size: int
    forward: Callable[[Array], Array]
    planes: Callable[[Array, Array], Sides]
    width: int = 1
    interval: Callable[[Array, Array], tuple[ArrayLike, ArrayLike]] | None = None
    simplex: int | None = None
    kinks: Array | None = None
    is_max: bool = False
    # exp magnifies one rounding of its argument up to 745 times, and this allows for a few.
    roundings: int = 4096
    absolute_error: Callable[[Array, Array], ArrayLike] | None = None
    offsets: Callable[[Array, Array, Array], tuple[Array, Array]] | None = None

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)

    def check(self, name: str, sizes: Mapping[str, int]) -> None:
        if self.width < 1 or self.size * self.width != sizes[self.source]:
            raise ValueError(
                f"layer {name!r} has {self.size} outputs of {self.width} entries each, "
                f"but {self.source!r} has {sizes[self.source]} entries"
            )
        if not self.roundings >= 0:
            raise ValueError(f"layer {name!r} has {self.roundings} roundings, expected 0 or more")
        if self.simplex is not None and (self.simplex < 1 or self.size % self.simplex):
            raise ValueError(f"the simplex of layer {name!r} does not divide its size {self.size}")

    def error_on(self, lower: Array, upper: Array) -> Array:
        stated = self.absolute_error(lower, upper) if self.absolute_error else 0.0
        return np.abs(np.broadcast_to(np.asarray(stated, dtype=np.float64), self.size))

    def with_lines(self, slopes: Array) -> "Function":
        """The same function with more planes, last on each side.

        `slopes` is (2, lines, size): those of the lower lines, then those of the upper ones.
        """
        offsets = self.offsets
        if offsets is None:
            raise ValueError("a Function without `offsets` takes no further lines")

        def planes(lower: Array, upper: Array) -> Sides:
            below, above = self.planes(lower, upper)
            least, most = offsets(slopes[0], lower, upper)[0], offsets(slopes[1], lower, upper)[1]
            return (
                [*below, *zip(slopes[0], least, strict=True)],
                [*above, *zip(slopes[1], most, strict=True)],
            )

        def absolute_error(lower: Array, upper: Array) -> Array:
            """An offset may have been mixed from the listed lines, and then has their errors."""
            size = np.maximum(-lower, upper)
            listed = (plane for side in self.planes(lower, upper) for plane in side)
            extents = [np.abs(np.ravel(slope)) * size + np.abs(offset) for slope, offset in listed]
            return self.error_on(lower, upper) + error_bound(np.max(extents, 0), self.roundings)

        return replace(self, planes=planes, absolute_error=absolute_error)

    def picks(self, sizes: Mapping[str, int]) -> dict[str, sp.csr_array]:
        return {self.source: sp.eye_array(sizes[self.source], format="csr")}

    def apply(self, values: Mapping[str, Array]) -> Array:
        z = values[self.source]
        y = np.asarray(self.forward(z.reshape(-1, z.shape[-1])), dtype=np.float64)
        return y.reshape(*z.shape[:-1], self.size)


@dataclass(frozen=True, eq=False)
class Product:
    """Output i is left[left_entries[i]] · right[right_entries[i]].

    A matrix product is one of these for its terms, and an Affine that sums them.
    `limit` claims that no output exceeds it in size, as in a normalisation.
    """

    left: str
    right: str
    left_entries: ArrayLike
    right_entries: ArrayLike
    limit: float | None = None

    width = 2
    simplex = None
    roundings = 1

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.left, self.right)))

    @cached_property
    def factors(self) -> tuple[tuple[str, Indices], tuple[str, Indices]]:
        left, right = np.asarray(self.left_entries), np.asarray(self.right_entries)
        return (self.left, left), (self.right, right)

    @property
    def size(self) -> int:
        return self.factors[0][1].size

    def check(self, name: str, sizes: Mapping[str, int]) -> None:
        for source, entries in self.factors:
            is_list = entries.shape == (self.size,) and entries.dtype.kind in "iu"
            if not (is_list and ((entries >= 0) & (entries < sizes[source])).all()):
                raise ValueError(f"layer {name!r} needs one index into {source!r} for each output")
        if self.limit is not None and not 0 <= self.limit < math.inf:
            raise ValueError(f"the limit of layer {name!r} is negative, NaN or infinite")

    def picks(self, sizes: Mapping[str, int]) -> dict[str, sp.csr_array]:
        picks: dict[str, sp.csr_array] = {}
        for slot, (source, entries) in enumerate(self.factors):
            ones = np.ones(self.size), (2 * np.arange(self.size) + slot, entries)
            pick = sp.csr_array(ones, shape=(2 * self.size, sizes[source]))
            picks[source] = picks[source] + pick if source in picks else pick
        return picks

    def apply(self, values: Mapping[str, Array]) -> Array:
        x, y = (values[source][..., entries] for source, entries in self.factors)
        return x * y


Planar = Function | Product  # the layers that are relaxed to planes
