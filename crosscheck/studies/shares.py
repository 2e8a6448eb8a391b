"""What the LP's solution says about α: where a gap comes from, and which α is optimal.

A backward pass is a feasible and stationary set of multipliers. So at the LP's minimiser

    LP − J = Σ over the LP's inequalities of multiplier × slack,

and no term is negative. Each inequality belongs to one neuron, or to an input's region.
"""

from collections.abc import Mapping

import numpy as np

import exact
from crosscheck.common.report import Array
from crosscheck.studies.result import ALPHA_EDGES
from exact.problem.regions import base_of
from exact.problem.support import support_term

# A dual below this share of its layer's largest is the solver's noise.
NEGLIGIBLE_DUAL = 1e-6


def gap_shares(
    relaxation: exact.Relaxation, z: Mapping[str, Array], m: exact.Multipliers
) -> dict[str, Array]:
    """Multiplier × slack at the point z: one number for each input, and one for each neuron."""
    shares = {}
    for name, region in relaxation.regions.items():
        split = m.xi_plus[name], m.xi_minus[name], m.ball[name]
        dual = m.xi_plus[name] - m.xi_minus[name] + m.ball[name]
        shares[name] = np.array([support_term(base_of(region), *split) - dual @ z[name]])
        if isinstance(region, exact.Constrained):
            shares[name] += m.conditions[name] @ (region.b - region.A @ z[name])
    for name, relu in relaxation.triangles.items():
        z_hat = z[relu.source]
        below_chord = relu.u * (z_hat - relu.l) - (relu.u - relu.l) * z[name]
        shares[name] = (
            m.mu[name] * z[name] + m.tau[name] * (z[name] - z_hat) + m.lam[name] * below_chord
        )
    readers = {relu.source: name for name, relu in relaxation.triangles.items()}
    for name, box in relaxation.boxes.items():
        # A box's rows count towards the neuron that the box was found for.
        owner = readers.get(name, name)
        rows = m.box_lower[name] * (z[name] - box.lower) + m.box_upper[name] * (box.upper - z[name])
        is_input = owner in relaxation.regions
        shares[owner] = shares.get(owner, 0) + (rows.sum() if is_input else rows)
    # The solver's point may break a row by its tolerance.
    return {name: np.maximum(share, 0) for name, share in shares.items()}


def count_optimal_alpha(relaxation: exact.Relaxation, solution: exact.Solution) -> dict[str, Array]:
    """By ReLU, a histogram of the LP's α where α matters: on unstable neurons with v̂ < 0."""
    m, counts = solution.multipliers, {}
    for name, alpha in exact.recover(relaxation, solution).alpha.items():
        relu = relaxation.triangles[name]
        v_hat = m.lam[name] * (relu.u - relu.l) - m.mu[name] - m.tau[name]
        matters = relu.unstable & (v_hat < -NEGLIGIBLE_DUAL * np.abs(v_hat).max())
        counts[name] = np.histogram(alpha[matters], ALPHA_EDGES)[0]
    return counts
