"""How far any primal-dual pair is from each of the four KKT conditions. Needs no solver."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import ArrayLike

from exact.lp.multipliers import Multipliers, backward_multipliers
from exact.problem.arrays import Array, Mask, as_vector, positive
from exact.problem.network import Affine, Relu
from exact.problem.regions import Ball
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


@dataclass(frozen=True, eq=False)
class _Rows:
    """One kind of row of one layer: `left` = 0 or `left` ≤ 0 on the neurons `present`."""

    left: Array
    multiplier: Array
    present: Mask | bool = True
    equality: bool = False


def kkt_residuals(
    relaxation: Relaxation,
    c: ArrayLike,
    activations: Mapping[str, ArrayLike],
    multipliers: Multipliers,
) -> Residuals:
    """The residuals of min c·output at a pair. They are relative, and NaN gives inf."""
    objective = relaxation.objective(c)
    z = _checked(activations, "activations", relaxation.network.sizes)
    m = _checked_multipliers(relaxation, multipliers)
    unit = relaxation.objective_unit(objective)
    primal, dual, stationarity, complementarity = {}, {}, {}, {}
    with np.errstate(invalid="ignore", over="ignore"):
        gradient, gradient_size = _gradient(relaxation, objective, m)
        for name in relaxation.network.layers:
            row_unit = relaxation.row_unit(name)
            dual_unit = gradient_size[name] + _LEAST_DUAL * unit / row_unit
            rows = list(_rows(relaxation, name, z, m))
            primal[name] = np.max([_violation(row) / row_unit for row in rows])
            dual[name] = np.max([_wrong_multiplier(row) / dual_unit for row in rows])
            stationarity[name] = np.max(np.abs(gradient[name]) / dual_unit)
            products = sum(np.abs(r.multiplier * r.left).sum() for r in rows if not r.equality)
            region = relaxation.regions.get(name)
            if isinstance(region, Ball):
                w, step = m.ball[name], z[name] - region.centre
                outside = np.linalg.norm(step, region.p) - region.eps
                primal[name] = np.maximum(primal[name], outside / row_unit.max())
                products += abs(region.eps * np.linalg.norm(w, region.dual_p) - w @ step)
            complementarity[name] = products / unit
    return Residuals(_worst(primal), _worst(dual), _worst(stationarity), _worst(complementarity))


def _rows(
    relaxation: Relaxation, name: str, values: Mapping[str, Array], m: Multipliers
) -> Iterator[_Rows]:
    layer, z = relaxation.network.layers[name], values[name]
    if isinstance(layer, Affine):
        yield _Rows(z - layer.apply(values), m.v[name], equality=True)
    elif isinstance(layer, Relu):
        relu, z_hat = relaxation.triangles[name], values[layer.source]
        yield _Rows(z, m.p[name], relu.off, equality=True)
        yield _Rows(z - z_hat, m.q[name], relu.on, equality=True)
        yield _Rows(-z, m.mu[name], relu.unstable)
        yield _Rows(z_hat - z, m.tau[name], relu.unstable)
        # (u − l)z − uẑ + ul ≤ 0, divided by u − l to be in the units of the other rows.
        width = positive(relu.u - relu.l)
        yield _Rows(z - relu.slope * (z_hat - relu.l), m.lam[name] * width, relu.unstable)
    elif hull := relaxation.hulls.get(name):
        # Each plane's row is brought to the units of the others.
        factors = relaxation.row_unit(name) / relaxation.plane_units(name)
        left = hull.signs * (z - hull.heights(hull.read(values)))
        yield from map(_Rows, left * factors, m.planes[name] / factors)
        if hull.simplex:
            excess = (hull.sums @ z - 1) @ hull.sums * relaxation.row_unit(name)
            yield _Rows(excess, m.gamma[name] @ hull.sums, equality=True)
    else:
        region = relaxation.regions[name]
        yield _Rows(z - region.upper, m.xi_plus[name])
        yield _Rows(region.lower - z, m.xi_minus[name])
        if not isinstance(region, Ball):
            yield _Rows(np.zeros_like(z), m.ball[name], present=False)
    if name in relaxation.boxes:
        # Where a triangle enforces the box, its rows hold in either LP and may carry multipliers.
        box, present = relaxation.boxes[name], relaxation.boxed(name) | relaxation.enforced(name)
        yield _Rows(box.lower - z, m.box_lower[name], present)
        yield _Rows(z - box.upper, m.box_upper[name], present)


def _violation(rows: _Rows) -> Array:
    excess = np.abs(rows.left) if rows.equality else np.maximum(rows.left, 0)
    return np.where(rows.present, excess, 0)


def _wrong_multiplier(rows: _Rows) -> Array:
    wrong_sign = (not rows.equality) * np.maximum(-rows.multiplier, 0)
    return np.where(rows.present, wrong_sign, np.abs(rows.multiplier))


def _gradient(
    relaxation: Relaxation, c: Array, m: Multipliers
) -> tuple[dict[str, Array], dict[str, Array]]:
    """∂L/∂z for every layer, and the sum of the absolute values of its terms."""
    network = relaxation.network
    gradient = {name: np.zeros(size) for name, size in network.sizes.items()}
    size = {name: np.zeros(size) for name, size in network.sizes.items()}

    def add(name: str, *terms: Array) -> None:
        gradient[name] += sum(terms)
        size[name] += sum(map(np.abs, terms))

    add(network.output, c)
    for name, layer in network.layers.items():
        if isinstance(layer, Affine):
            add(name, m.v[name])
            magnitudes = layer.absolute.hand_back(np.abs(m.v[name]))
            for source, back in layer.hand_back(m.v[name]).items():
                gradient[source] -= back
                size[source] += magnitudes[source]
        elif isinstance(layer, Relu):
            l, u = relaxation.triangles[name].l, relaxation.triangles[name].u
            add(name, m.p[name], m.q[name], -m.mu[name], -m.tau[name], m.lam[name] * (u - l))
            add(layer.source, -m.q[name], m.tau[name], -m.lam[name] * u)
        elif hull := relaxation.hulls.get(name):
            add(name, *hull.signs * m.planes[name])
            if hull.simplex:
                add(name, m.gamma[name] @ hull.sums)
            sizes = (np.abs(m.planes[name][..., None] * hull.slopes)).sum(0)
            both = np.stack([hull.pull(m.planes[name]), sizes])
            for source, (back, magnitude) in hull.hand_back(both).items():
                gradient[source] -= back
                size[source] += magnitude
        else:
            add(name, m.xi_plus[name], -m.xi_minus[name], m.ball[name])
    for name in relaxation.boxes:
        add(name, m.box_upper[name], -m.box_lower[name])
    return gradient, size


def _worst(by_layer: Mapping[str, float]) -> Residual:
    sizes = {name: np.inf if np.isnan(size) else float(size) for name, size in by_layer.items()}
    layer = max(sizes, key=sizes.__getitem__)
    return Residual(sizes[layer], layer)


def _checked(
    given: Mapping[str, ArrayLike], what: str, sizes: Mapping[str, int]
) -> dict[str, Array]:
    for name in sizes:
        if name not in given:
            raise ValueError(f"{what} has no entry for {name!r}")
    return {n: as_vector(given[n], f"{what}[{n!r}]", sizes[n], finite=False) for n in sizes}


def _checked_multipliers(relaxation: Relaxation, multipliers: Multipliers) -> Multipliers:
    zero = backward_multipliers(relaxation, {}, {}, {})
    checked = {}
    for kind in (field.name for field in fields(Multipliers)):
        blanks, given = getattr(zero, kind), getattr(multipliers, kind)
        if kind == "planes":
            given = {name: np.ravel(weights) for name, weights in given.items()}
        flat = _checked(given, f"multipliers.{kind}", {n: b.size for n, b in blanks.items()})
        checked[kind] = {name: vector.reshape(blanks[name].shape) for name, vector in flat.items()}
    return Multipliers(**checked)
