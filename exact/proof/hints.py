"""Chooses the multipliers ν of a backward pass. Any ν is valid, so nothing here is trusted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from exact.proof.layers import Array, Indices

KINDS = ("alpha", "beta", "nu")

# ν for some neurons, from the rows g that arrive at them and their boxes.
Rule = Callable[[Indices, Array, Array, Array], Array]


def parallel(l: Array, u: Array) -> Array:
    """The slope of the chord, which Wong & Kolter 2018 give the lower line too."""
    width = np.maximum(u, 0) - np.minimum(l, 0)
    return np.maximum(u, 0) / (width + (width == 0))


def least_area(l: Array, u: Array) -> Array:
    """The lower line has the slope 0 or 1, whichever leaves less area (Zhang et al. 2018)."""
    return (u > -l).astype(np.float64)


class Table(NamedTuple):
    """Multipliers for some passes at some neurons, both in ascending order.

    alpha: the slope of the lower line, unless it is negative.
    beta: the multiplier of the neuron's box, which is taken from ν.
    nu: ν itself.
    """

    kind: str
    passes: Indices
    neurons: Indices
    values: np.ndarray  # (passes, neurons)


@dataclass(frozen=True, eq=False)
class Hints:
    """For some passes. Where no table says otherwise, the lower line has the slope `slope`."""

    slope: Callable[[Array, Array], Array]
    tables: tuple[Table, ...] = ()

    @cached_property
    def forced(self) -> Indices:
        """The neurons that may want a ν of their own even where they are stable."""
        lists = [table.neurons for table in self.tables if table.kind != "alpha"]
        return np.unique(np.concatenate([np.zeros(0, np.intp), *lists]))

    def rule(self, passes: Indices) -> Rule:
        found = [(table, *_common(table.passes, passes)) for table in self.tables]
        found = [(table, own, lines) for table, own, lines in found if len(own)]

        def rule(neurons: Indices, g: Array, l: Array, u: Array) -> Array:
            nu = g * np.where(g > 0, self.slope(l, u), parallel(l, u))
            for table, own, lines in found:
                named, columns = _common(table.neurons, neurons)
                at, values = np.ix_(named, own), table.values[lines][:, columns].T
                if table.kind == "alpha":
                    is_unstable = np.broadcast_to((l < 0) & (u > 0), g.shape)[at]
                    arriving = g[at]
                    is_used = is_unstable & (arriving > 0) & (values >= 0)
                    nu[at] = np.where(is_used, arriving * values, nu[at])
                else:
                    nu[at] = values if table.kind == "nu" else nu[at] - values
            return nu

        return rule


def _common(listed: Indices, wanted: Indices) -> tuple[Indices, Indices]:
    """The positions in `wanted` of those that are listed, and their positions in the list."""
    at = listed.searchsorted(wanted)
    own = np.flatnonzero(at < listed.searchsorted(wanted, "right"))
    return own, at[own]
