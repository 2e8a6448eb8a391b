"""How far any primal-dual pair is from each of the four KKT conditions. Needs no solver."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.multipliers import Multipliers
from exact.lp.rows import Rows, rows_of
from exact.problem.arrays import Array, Indices, as_vector
from exact.problem.regions import Box, base_of
from exact.problem.relaxation import Relaxation

# A multiplier that moves the objective by less than this share of its unit is measured against
# that share rather than against itself, so that a solver's noise around 0 counts as small.
_LEAST_DUAL = 1e-3


@dataclass(frozen=True)
class Residual:
    """The worst relative violation of one condition, and the layer that has it."""

    size: float
    layer: str


@dataclass(frozen=True)
class Residuals:
    """All four are 0 exactly at an optimal pair.

    primal: a row's violation, over the size of the numbers in that row.
    dual: a negative multiplier, or one without a row, over the size of its neuron's duals.
    stationarity: ∂L/∂z, over the size of its neuron's duals.
    complementarity: a layer's Σ |multiplier × slack|, over the size of the numbers in c·output.
    """

    primal: Residual
    dual: Residual
    stationarity: Residual
    complementarity: Residual


@np.errstate(invalid="ignore", over="ignore")
def kkt_residuals(
    relaxation: Relaxation,
    c: ArrayLike,
    activations: Mapping[str, ArrayLike],
    multipliers: Multipliers,
) -> Residuals:
    """The residuals of min c·output at a pair. They are relative, and NaN gives inf."""
    network, objective, rows = relaxation.network, relaxation.objective(c), rows_of(relaxation)
    z = np.concatenate([_entry(activations, "activations", *one) for one in network.sizes.items()])
    y = _joined(rows, multipliers)
    left = rows.matrix @ z + rows.constant
    # Where a triangle enforces the box, its rows hold in either LP and may carry multipliers.
    boxes = {name: relaxation.boxed(name) | relaxation.enforced(name) for name in relaxation.boxes}
    present = rows.present | rows.of_boxes(boxes)

    excess = np.where(rows.equality, np.abs(left), rows.inequality * np.maximum(left, 0))
    violation = np.where(present, excess, 0) / rows.unit
    products = np.where(rows.inequality, np.abs(y * left), 0)
    for name, region in relaxation.regions.items():
        if not isinstance(base := base_of(region), Box):
            place = rows.places["ball", name]
            w, step = y[place], left[place]
            violation[place] = base.excess(step) / rows.unit[place].max()
            products[place.start] = abs(base.gain(w) - w @ step)

    cost, unit = np.zeros(z.size), relaxation.objective_unit(objective)
    cost[rows.columns[network.output]] = objective
    row_unit = np.concatenate([relaxation.row_unit(name) for name in network.layers])
    dual_unit = np.abs(cost) + np.abs(y) @ abs(rows.matrix) + _LEAST_DUAL * unit / row_unit
    wrong = np.where(present, rows.inequality * np.maximum(-y, 0), np.abs(y))
    wrong *= rows.unit / row_unit[rows.neuron]

    layer_of = np.repeat(np.arange(len(network.layers)), list(network.sizes.values()))
    owner = layer_of[rows.neuron]

    def worst(sizes: Array, layers: Indices) -> Residual:
        sizes = np.where(np.isnan(sizes), np.inf, sizes)
        return Residual(float(sizes.max()), list(network.layers)[layers[sizes.argmax()]])

    return Residuals(
        primal=worst(violation, owner),
        dual=worst(wrong / dual_unit[rows.neuron], owner),
        stationarity=worst(np.abs(cost + y @ rows.matrix) / dual_unit, layer_of),
        complementarity=worst(np.bincount(owner, products)[owner] / unit, owner),
    )


def _joined(rows: Rows, multipliers: Multipliers) -> Array:
    """One number for each row of the matrix."""
    y = np.empty(rows.constant.size)
    for (kind, name), place in rows.places.items():
        given = getattr(multipliers, kind)
        if kind == "planes" and name in given:
            given = {name: np.ravel(given[name])}
        y[place] = _entry(given, f"multipliers.{kind}", name, y[place].size)
    return y * rows.divisor


def _entry(given: Mapping[str, ArrayLike], what: str, name: str, size: int) -> Array:
    if name not in given:
        raise ValueError(f"{what} has no entry for {name!r}")
    return as_vector(given[name], f"{what}[{name!r}]", size, finite=False)
