"""What the LP's solution says about α: where a gap comes from, and which α is optimal.

Take multipliers that are feasible and stationary, with the dual value J, and any feasible point z
of the LP. The Lagrangian is then J at every point, so

    c·z − J = Σ over the LP's inequalities of multiplier × slack at z,

and no term is negative. Each inequality belongs to one neuron, or to an input's region. For a
backward pass at the LP's minimiser this divides up LP − J. For the LP's own multipliers at a real
input, it divides up what the relaxation loses.
"""

from collections.abc import Mapping

import numpy as np

import exact
from crosscheck.bridge.nonlinear import node_of
from crosscheck.common.report import Array
from crosscheck.studies.result import ALPHA_EDGES
from exact.problem.regions import base_of
from exact.problem.support import support_term

# A dual below this share of its layer's largest is the solver's noise.
NEGLIGIBLE_DUAL = 1e-6


def gap_shares(
    relaxation: exact.Relaxation, z: Mapping[str, Array], m: exact.Multipliers
) -> dict[str, Array]:
    """Multiplier × slack at the point z, by node: one number for an input, or for each neuron."""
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
    for name, hull in relaxation.hulls.items():
        slack = hull.signs * (hull.heights(hull.read(z)) - z[name])
        shares[name] = (m.planes[name] * slack).sum(0)
    for name, box in relaxation.boxes.items():
        rows = m.box_lower[name] * (z[name] - box.lower) + m.box_upper[name] * (box.upper - z[name])
        owner, own = _with_owner(relaxation, name, rows)
        shares[owner] = shares.get(owner, 0) + own
    for terms in [name for name in shares if node_of(name) != name]:
        sums = relaxation.network.affines[node_of(terms)].terms[terms]
        shares[node_of(terms)] = shares.get(node_of(terms), 0) + sums @ shares.pop(terms)
    # The solver's point may break a row by its tolerance.
    return {name: np.maximum(share, 0) for name, share in shares.items()}


def _with_owner(relaxation: exact.Relaxation, boxed: str, rows: Array) -> tuple[str, Array]:
    """A box's rows count towards the neurons that the box was found for: those that read it."""
    network = relaxation.network
    for name, layer in reversed(list(network.layers.items())):
        if boxed not in layer.sources or boxed in network.limits:
            continue
        if name in relaxation.triangles:
            return name, rows
        if hull := relaxation.hulls.get(name):
            # An entry that several neurons read is shared equally among them.
            pick = hull.picks.terms[boxed]
            return name, (pick @ (rows / pick.sum(0))).reshape(hull.lower.shape).sum(1)
    return boxed, rows.sum(keepdims=True) if boxed in relaxation.regions else rows


def count_optimal_alpha(relaxation: exact.Relaxation, solution: exact.Solution) -> dict[str, Array]:
    """By ReLU, a histogram of the LP's α where α matters: on unstable neurons with v̂ < 0."""
    m, counts = solution.multipliers, {}
    alpha = exact.recover(relaxation, solution).alpha
    for name, relu in relaxation.triangles.items():
        v_hat = m.lam[name] * (relu.u - relu.l) - m.mu[name] - m.tau[name]
        matters = relu.unstable & (v_hat < -NEGLIGIBLE_DUAL * np.abs(v_hat).max())
        counts[name] = np.histogram(alpha[name][matters], ALPHA_EDGES)[0]
    return counts
