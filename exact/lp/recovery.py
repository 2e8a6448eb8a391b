"""From the LP's multipliers to the parameters α, β and γ of the backward pass.

That pass starts from −c at the output. The dual at a layer is what its consumers hand back plus
β, a Relu hands back s[v̂]₊ − α[v̂]₋, and J gains min(βl, βu) for each neuron. Any other
layer subtracts γ from v̂ and hands back [v̂]₊aᵁ − [v̂]₋aᴸ, with its planes mixed by α.
For ReLUs and without β it is the dual network of Wong & Kolter (2018).
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from exact.lp.multipliers import Multipliers
from exact.lp.solution import Hints, Solution, split_handed_back
from exact.problem.arrays import Array, Mask
from exact.problem.relaxation import Relaxation, relax_up_to

# Multipliers below this share of those around them are rounding.
_NEGLIGIBLE = 1e-13


@dataclass(frozen=True, eq=False)
class Parameters:
    """`alpha[relu]` in [0, 1], equal to s on stable neurons, and `beta[boxed layer]`.

    For a Function or a Product, `alpha` is (planes, size): weights that sum to 1 on each side, and
    `uses_upper` says which side the pass takes. `gamma[simplex]` has one entry for each sum.
    """

    alpha: dict[str, Array]
    beta: dict[str, Array]
    gamma: dict[str, Array] = field(default_factory=dict)
    uses_upper: dict[str, Mask] = field(default_factory=dict)


def recover(
    relaxation: Relaxation, solution: Solution, rule: Literal["A", "B", "paper"] = "A"
) -> Parameters:
    """Parameters for the backward pass, from a solution of min c·output on this relaxation.

    "A": α, β and γ. J equals the LP's value for any boxes. The other rules are for ReLUs only.
    "B": α alone, at the price of up to one more LP per boxed layer. J equals the LP's value if
        the boxes are implied.
    "paper": α = τ/(τ + μ), and s for 0/0. It can miss when the optimum is at a triangle's corner.
    """
    if rule in ("B", "paper"):
        relaxation.network.require_relu_only(f"the recovery rule {rule!r}")
    if rule == "paper":
        return Parameters(_ratios(relaxation, solution.multipliers), {})
    if rule not in ("A", "B"):
        raise ValueError(f"the rule is {rule!r}, expected 'A', 'B' or 'paper'")
    c, hints = relaxation.objective(solution.c), Hints.of(relaxation, solution.multipliers)
    return _rule_a(relaxation, c, hints) if rule == "A" else _rule_b(relaxation, c, hints)


def _ratios(relaxation: Relaxation, m: Multipliers) -> dict[str, Array]:
    alpha = {}
    for name, relu in relaxation.triangles.items():
        total = m.tau[name] + m.mu[name]
        defined = relu.unstable & (total > _NEGLIGIBLE * m.lam[name] * (relu.u - relu.l))
        alpha[name] = np.divide(m.tau[name], total, out=relu.slope.copy(), where=defined)
    return alpha


def _rule_a(relaxation: Relaxation, c: Array, hints: Hints) -> Parameters:
    """α = clip(v/v̂, 0, 1) where v̂ < 0, and β makes up the rest of each v."""
    arriving = hints.arriving(relaxation, c, relaxation.network.output)
    alpha, beta = {}, dict(hints.beta)
    for name, relu in relaxation.triangles.items():
        alpha[name], kappa = split_handed_back(relu, arriving[name], hints.handed_back[name])
        beta[relu.source] = beta[relu.source] + kappa
    uses_upper = {
        name: arriving[name] > (hints.gamma[name] @ hull.sums if hull.simplex else 0)
        for name, hull in relaxation.hulls.items()
    }
    return Parameters(alpha | hints.planes, beta, hints.gamma, uses_upper)


def _rule_b(relaxation: Relaxation, c: Array, hints: Hints) -> Parameters:
    """From the last box to the first, trade β for the multipliers of the LP "min β·layer".

    Those cancel β in the layer's dual and add that LP's optimum to J, which for an implied box is
    at least the Σ min(βl, βu) given up.
    """
    # Imported here so that the other rules need no solver.
    from exact.lp.reduced import minimiser

    network, negligible = relaxation.network, _NEGLIGIBLE * relaxation.objective_unit(c)
    parameters = _rule_a(relaxation, c, hints)
    for layer in reversed(list(relaxation.boxes)):
        beta = parameters.beta[layer]
        if np.abs(beta) @ relaxation.units[layer] <= negligible:
            continue
        arriving = hints.arriving(relaxation, c, network.output)
        for name, relu in relaxation.triangles.items():
            if relu.source == layer:
                hints.handed_back[name] = parameters.alpha[name] * arriving[name]
        hints.beta[layer] = np.zeros_like(beta)
        earlier = relax_up_to(network, relaxation.regions, relaxation.boxes, layer)
        extra = Hints.of(earlier, minimiser(earlier)(beta).multipliers)
        for name in extra.handed_back:
            hints.handed_back[name] += extra.handed_back[name]
        for name in extra.beta:
            hints.beta[name] += extra.beta[name]
        parameters = _rule_a(relaxation, c, hints)
    return Parameters(parameters.alpha, {})
