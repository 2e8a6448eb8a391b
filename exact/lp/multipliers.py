"""The LP's multipliers, their dual objective, and how a backward pass maps to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, as_vector
from exact.problem.network import Affine, Relu
from exact.problem.regions import Constrained, base_of
from exact.problem.relaxation import Relaxation
from exact.problem.support import condition_multipliers, region_multipliers, support_term


@dataclass(frozen=True, eq=False)
class Multipliers:
    """One vector per layer and kind of row, as long as the layer and 0 where there is no row.

    L = c·output + Σ multiplier × left-hand side, with z a layer and ẑ a Relu's source:

        v          Affine    z − Σ W·source − b = 0
        p, q       Relu      z = 0 where off;  z − ẑ = 0 where on
        mu, tau    Relu      −z ≤ 0;  ẑ − z ≤ 0 where unstable
        lam        Relu      (u − l)z − uẑ + ul ≤ 0 where unstable
        xi_plus    Input     z − upper ≤ 0, on the box that encloses the region
        xi_minus   Input     lower − z ≤ 0
        ball       Input     ‖z − centre‖ ≤ ε, which enters L as w·(z − centre) − ε‖w‖_*.
                             Substitutions have their `gain(w)` in place of the last term
        conditions Input     Az − b ≤ 0, one for each row of a Constrained region
        box_lower  boxed     l − z ≤ 0
        box_upper  boxed     z − u ≤ 0

    A Function or a Product, whose outputs read the entries x, has these:

        planes     (planes, size)    a·x + b − z ≤ 0 for the lower planes, then z − a·x − b ≤ 0
        gamma      (sums,)           Σz − 1 = 0, for a simplex only
    """

    v: dict[str, Array] = field(default_factory=dict)
    p: dict[str, Array] = field(default_factory=dict)
    q: dict[str, Array] = field(default_factory=dict)
    mu: dict[str, Array] = field(default_factory=dict)
    tau: dict[str, Array] = field(default_factory=dict)
    lam: dict[str, Array] = field(default_factory=dict)
    xi_plus: dict[str, Array] = field(default_factory=dict)
    xi_minus: dict[str, Array] = field(default_factory=dict)
    ball: dict[str, Array] = field(default_factory=dict)
    box_lower: dict[str, Array] = field(default_factory=dict)
    box_upper: dict[str, Array] = field(default_factory=dict)
    planes: dict[str, Array] = field(default_factory=dict)
    gamma: dict[str, Array] = field(default_factory=dict)
    conditions: dict[str, Array] = field(default_factory=dict)


def backward_multipliers(
    relaxation: Relaxation,
    arriving: Mapping[str, ArrayLike],
    alpha: Mapping[str, ArrayLike],
    beta: Mapping[str, ArrayLike],
    gamma: Mapping[str, ArrayLike] | None = None,
) -> Multipliers:
    """Read a backward pass as multipliers, without repairing it.

    `arriving[name]` is the dual at a layer's output, summed over its consumers, β included.
    Missing entries count as 0, and as s in `alpha`. At a Relu, λ = [v̂]₊/(u − l), τ = α[v̂]₋ and
    μ = (1 − α)[v̂]₋. An Input gets the multipliers that are best for its dual.

    For a Function or a Product, α holds a weight for each plane, as (planes, size). v̂ − γ is
    shared in proportion to them: among the upper planes if positive, else among the lower ones.
    """
    sizes = relaxation.network.sizes
    duals = _vectors(arriving, "arriving", sizes, "a layer")
    alphas, hulls = checked_alpha(relaxation, alpha), relaxation.hulls
    sums = {name: hull.sums.shape[0] for name, hull in hulls.items() if hull.simplex}
    gammas = _vectors(gamma or {}, "gamma", sums, "a simplex")
    betas = _vectors(beta, "beta", {n: sizes[n] for n in relaxation.boxes}, "a boxed layer")
    m = Multipliers()
    for name, layer in relaxation.network.layers.items():
        dual = duals.get(name, np.zeros(sizes[name]))
        if isinstance(layer, Affine):
            m.v[name] = dual
        elif isinstance(layer, Relu):
            relu = relaxation.triangles[name]
            slope = alphas.get(name, relu.slope)
            negative_part = relu.unstable * np.maximum(-dual, 0)
            m.p[name], m.q[name] = relu.off * dual, relu.on * dual
            m.lam[name] = relu.over(np.maximum(dual, 0), relu.u - relu.l)
            m.tau[name], m.mu[name] = slope * negative_part, (1 - slope) * negative_part
        elif hull := hulls.get(name):
            if hull.simplex:
                m.gamma[name] = gammas.get(name, np.zeros(sums[name]))
                dual = dual - np.repeat(m.gamma[name], hull.simplex)
            m.planes[name] = hull.multipliers(alphas.get(name, np.ones_like(hull.offsets)), dual)
        else:
            if isinstance(region := relaxation.regions[name], Constrained):
                m.conditions[name] = condition_multipliers(region, dual)
                dual = dual - m.conditions[name] @ region.A
            split = region_multipliers(base_of(region), dual)
            m.xi_plus[name], m.xi_minus[name], m.ball[name] = split
    for name in relaxation.boxes:
        shift = betas.get(name, np.zeros(sizes[name]))
        m.box_lower[name], m.box_upper[name] = np.maximum(shift, 0), np.maximum(-shift, 0)
    return m


def checked_alpha(relaxation: Relaxation, alpha: Mapping[str, ArrayLike]) -> dict[str, Array]:
    shapes = {name: relu.l.shape for name, relu in relaxation.triangles.items()}
    shapes |= {name: hull.offsets.shape for name, hull in relaxation.hulls.items()}
    flat = {name: np.ravel(a) if name in relaxation.hulls else a for name, a in alpha.items()}
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    vectors = _vectors(flat, "alpha", sizes, "a Relu, a Function or a Product")
    return {name: vector.reshape(shapes[name]) for name, vector in vectors.items()}


def _vectors(
    given: Mapping[str, ArrayLike], what: str, sizes: Mapping[str, int], kind: str
) -> dict[str, Array]:
    for name in given:
        if name not in sizes:
            raise ValueError(f"{what} has an entry for {name!r}, which is not {kind}")
    # A NaN is a finding about the pass, which the residuals report.
    return {n: as_vector(given[n], f"{what}[{n!r}]", sizes[n], finite=False) for n in given}


def dual_terms(relaxation: Relaxation, multipliers: Multipliers) -> dict[str, float]:
    """Each layer's term of the dual objective, without those of the box multipliers.

    Affine: −v·b. Relu: Σ λul. Input: −ξ⁺·upper + ξ⁻·lower − w·centre − ε‖w‖_* − λ·b.
    Planes: Σ multiplier × b over the lower ones, minus that over the upper ones, minus Σγ.
    """
    m, terms = multipliers, {}
    for name, layer in relaxation.network.layers.items():
        if isinstance(layer, Affine):
            terms[name] = -float(m.v[name] @ layer.bias)
        elif isinstance(layer, Relu):
            relu = relaxation.triangles[name]
            terms[name] = float((m.lam[name] * relu.u) @ relu.l)
        elif hull := relaxation.hulls.get(name):
            offsets = (hull.signs * m.planes[name] * hull.offsets).sum()
            terms[name] = -float(offsets + np.sum(m.gamma.get(name, 0.0)))
        else:
            split = m.xi_plus[name], m.xi_minus[name], m.ball[name]
            terms[name] = -float(support_term(base_of(region := relaxation.regions[name]), *split))
            if isinstance(region, Constrained):
                terms[name] -= float(m.conditions[name] @ region.b)
    return terms


def dual_objective(relaxation: Relaxation, multipliers: Multipliers) -> float:
    """The sum of `dual_terms`, plus box_lower·l − box_upper·u for each box.

    A lower bound on the LP if the multipliers are dual feasible and stationary.
    """
    return sum(dual_terms(relaxation, multipliers).values()) + sum(
        float(multipliers.box_lower[name] @ box.lower - multipliers.box_upper[name] @ box.upper)
        for name, box in relaxation.boxes.items()
    )
