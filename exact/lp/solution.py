"""From a solver's answer to a bound that does not depend on the solver being right.

A solver drops small coefficients and meets rows only to a tolerance, so its objective value can
lie on the wrong side. Its multipliers are taken as hints instead. Whatever each triangle hands
back to its source, however each layer's planes are mixed, and whatever each box adds, one backward
pass through the original weights extends that to multipliers that are feasible and stationary. A
poor hint only lowers the bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from exact.lp.multipliers import Multipliers, backward_multipliers, dual_objective
from exact.problem.arrays import Array
from exact.problem.backward import walk_back
from exact.problem.errors import SolverError
from exact.problem.network import Point
from exact.problem.regions import Substitutions
from exact.problem.relaxation import Relaxation, Triangles
from exact.problem.support import pull_inside


@dataclass(frozen=True, eq=False)
class Solution:
    """A primal-dual pair for min c·output.

    `value` is the dual objective of `multipliers`, a lower bound up to float64 rounding, which
    `proved_bound` takes off.
    `primal_value` is c·output at `activations`; their difference is the solver's inaccuracy.
    `input` is the minimising input, inside the region. It is a point of the relaxation, so the
    real network need not reach `value` there.
    """

    value: float
    primal_value: float
    activations: dict[str, Array]
    input: Point
    multipliers: Multipliers
    c: Array


@dataclass(frozen=True, eq=False)
class Hints:
    """The part of a dual point that determines the rest.

    `handed_back[relu]` is λu − τ, read on unstable neurons only, and `beta[boxed layer]` is
    box_lower − box_upper. `planes` holds weights that sum to 1 on each side.
    """

    handed_back: dict[str, Array]
    beta: dict[str, Array]
    planes: dict[str, Array] = field(default_factory=dict)
    gamma: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def zero(cls, relaxation: Relaxation) -> "Hints":
        sizes = relaxation.network.sizes
        return cls(
            {name: np.zeros(sizes[name]) for name in relaxation.triangles},
            {name: np.zeros(sizes[name]) for name in relaxation.boxes},
        )

    @classmethod
    def of(cls, relaxation: Relaxation, m: Multipliers) -> "Hints":
        hints = cls(
            {n: m.lam[n] * relu.u - m.tau[n] for n, relu in relaxation.triangles.items()},
            {n: m.box_lower[n] - m.box_upper[n] for n in relaxation.boxes},
            gamma=dict(m.gamma),
        )
        for name in relaxation.hulls:
            hints.add_planes(relaxation, name, m.planes[name])
        return hints

    def add_planes(self, relaxation: Relaxation, name: str, multipliers: Array) -> None:
        """Take the multipliers of a hull's rows. P and Q are their sums below and above.

        A backward pass uses one side only. What both sides share acts like a multiplier of the
        sources' boxes, so min(P, Q)·(aᵁ − aᴸ) is added to their β.
        """
        hull = relaxation.hulls[name]
        weights = np.maximum(multipliers, 0)
        if name in relaxation.network.limits:
            # The last plane of each side is ∓limit. These two count as rows of the layer's own box,
            # since they cross McCormick's planes.
            floor, ceiling = hull.below - 1, -1
            self.beta[name] = self.beta[name] + weights[floor] - weights[ceiling]
            weights[[floor, ceiling]] = 0
        overlap = np.minimum(*(weights[side].sum(0) for side in hull.sides))
        self.planes[name] = hull.shares(hull.filled(weights))
        for source, back in hull.hand_back(hull.pull(self.planes[name] * overlap)).items():
            self.beta[source] = self.beta[source] + back

    def arriving(self, relaxation: Relaxation, c: Array, layer: str) -> dict[str, Array]:
        """The dual at every layer for min c·layer."""
        network = relaxation.network
        seeds = {name: self.beta.get(name, np.zeros(size)) for name, size in network.sizes.items()}
        seeds[layer] = seeds[layer] - c

        def through_relu(name: str, dual: Array) -> Array:
            relu = relaxation.triangles[name]
            return np.where(relu.unstable, self.handed_back[name], relu.on * dual)

        def through_planes(name: str, dual: Array) -> dict[str, Array]:
            hull = relaxation.hulls[name]
            if hull.simplex:
                dual = dual - np.repeat(self.gamma[name], hull.simplex)
            return hull.hand_back(hull.pull(hull.multipliers(self.planes[name], dual)))

        return walk_back(network, seeds, through_relu, through_planes)


def split_handed_back(relu: Triangles, arriving: Array, handed_back: Array) -> tuple[Array, Array]:
    """α and κ with handed_back = s[v̂]₊ − α[v̂]₋ + κ on unstable neurons, and κ as small as can be.

    κ acts like a multiplier of the box. It is 0 unless the optimum is at (l, 0) or (u, u).
    """
    uses_alpha = relu.unstable & (arriving < 0)
    reachable = np.clip(handed_back, np.minimum(arriving, 0), 0)
    alpha = np.divide(reachable, arriving, out=relu.slope.copy(), where=uses_alpha)
    return np.abs(alpha), relu.unstable * (handed_back - alpha * arriving)


def complete(relaxation: Relaxation, c: Array, layer: str, hints: Hints) -> Multipliers:
    """The best feasible and stationary multipliers for min c·layer that agree with the hints."""
    arriving = hints.arriving(relaxation, c, layer)
    alpha, corner, beta = {}, {}, dict(hints.beta)
    for name, relu in relaxation.triangles.items():
        alpha[name], kappa = split_handed_back(relu, arriving[name], hints.handed_back[name])
        # A thin triangle would need huge multipliers that cancel, so its box rows take κ.
        thin = relaxation.thin(relu.source)
        beta[relu.source] = beta[relu.source] + thin * kappa
        corner[name] = ~thin * kappa
    m = backward_multipliers(relaxation, arriving, alpha | hints.planes, beta, hints.gamma)
    for name, relu in relaxation.triangles.items():
        at_lower = relu.over(np.maximum(corner[name], 0), relu.u)
        at_upper = relu.over(np.minimum(corner[name], 0), relu.l)
        m.lam[name] += at_lower + at_upper
        m.mu[name] += at_lower * (relu.u - relu.l)
        m.tau[name] += at_upper * (relu.u - relu.l)
    return m


def sound_solution(
    relaxation: Relaxation, c: Array, layer: str, activations: Mapping[str, Array], hints: Hints
) -> Solution:
    """The Solution of min c·layer, from a solver's primal point and hints."""
    numbers = [*activations.values(), *hints.handed_back.values(), *hints.beta.values()]
    numbers += [*hints.planes.values(), *hints.gamma.values()]
    if not all(np.isfinite(part).all() for part in numbers):
        raise SolverError("the solver returned NaN or infinite numbers")
    multipliers = complete(relaxation, c, layer, hints)
    value = dual_objective(relaxation, multipliers)
    if not np.isfinite(value):
        raise SolverError("the bound overflows float64: rescale the weights or the region")
    inputs = {name: pull_inside(one, activations[name]) for name, one in relaxation.regions.items()}
    # A mixture of substitutes is a point of the LP, though not of the region.
    mixed = {name for name, one in relaxation.regions.items() if isinstance(one, Substitutions)}
    point = {**activations, **{name: z for name, z in inputs.items() if name not in mixed}}
    return Solution(
        value, float(c @ point[layer]), point, relaxation.network.point(inputs), multipliers, c
    )
