"""A primal-dual iteration for the condensed LP, with restarts and an adaptive step.

It is the hybrid gradient method of Chambolle and Pock (2011), reflected and drawn to Halpern's
anchor as in Lu and Yang (2024).

The variables w = (t, z/σ, y/σ, s) lie in a product of simple sets, where s ≥ 0 are the slacks of a
region's linear conditions. The equations Q w + q = 0 have been given orthonormal rows. That
preconditioning is shared by all the objectives of an example.

    w⁺ = Π(w − γc − Qᵀλ),    λ⁺ = λ + Q(2w⁺ − w) + q

Its points are only ever hints: `CondensedLP` turns them into bounds, in the problem's own dtype.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.optimize.condensed.lp import CondensedLP, Rows

RESTART_EVERY = 40
# These two were tuned on the MNIST networks. Three times more or less costs up to twice the steps.
NEURON_SCALE = 0.28
FIRST_STEP = 2.0
SHORTEST_CUT = 1e-3  # a row of zeros, as padding has, must not be divided by its length
LEAST_SHARE = 0.1  # of the mean, for a neuron's weight in the objectives


class PrimalDual:
    # The attributes that start with the axis of examples, and with those of examples and rows.
    per_example = ("region", "q_matrix", "q", "to_nu", "sigma", "lower", "upper")
    per_row = ("gamma", "cost", "w", "w_anchor", "w_next", "lam", "lam_anchor", "lam_next")

    def __init__(
        self, lp: CondensedLP, c: Rows, nu: Tensor, point: tuple[Tensor, ...], dtype: torch.dtype
    ) -> None:
        """Start from the multipliers ν and the point (t, z, y)."""
        (of_t, a), (cuts, limits) = lp.costs(c, nu), lp.region.cuts()
        # A slack is measured as a distance in t, so that one step size suits both.
        lengths = cuts.norm(dim=2).clamp(min=SHORTEST_CUT)
        cuts, limits = cuts / lengths[..., None], limits / lengths
        prices = lp.region.prices(of_t) * lengths[:, None]
        of_t = of_t + (prices @ cuts).to(of_t.dtype)
        sigma = _neuron_scales(lp, of_t, a)
        per_row = sigma.mT
        identity = torch.eye(lp.neurons, dtype=nu.dtype, device=nu.device).expand_as(lp.z.y)
        equations = torch.cat([lp.z.t / per_row, -identity, lp.z.y * (sigma / per_row)], 2).double()
        equations = torch.cat([equations, F.pad(cuts, (0, 2 * lp.neurons))], 1)
        unit = torch.eye(equations.shape[1], dtype=torch.float64, device=nu.device)
        equations = torch.cat([equations, unit[:, lp.neurons :].expand(len(nu), -1, -1)], 2)
        constants = torch.cat([lp.z.constant[:, None] / sigma, -limits[:, None]], 2)
        factor = torch.linalg.cholesky_ex(equations @ equations.mT).L
        inverse = torch.linalg.solve_triangular(factor, unit, upper=False)

        self.region, self.since_restart = lp.region, 0
        self.q_matrix = (inverse @ equations).to(dtype)
        self.q = (constants @ inverse.mT).to(dtype)
        self.to_nu = (inverse[..., : lp.neurons] / sigma).to(dtype)
        self.sigma = sigma.to(dtype)
        self.lower, self.upper = ((end / sigma).to(dtype) for end in lp.box)

        # A step that moves the inputs which matter about as far as their range.
        reduced = torch.cat([of_t, nu * sigma, a * sigma], 2)
        size = reduced.abs().amax(2, keepdim=True)
        reduced = reduced / size
        gamma = reduced.abs().sum(2, keepdim=True) / reduced.square().sum(2, keepdim=True) / size
        gamma = (FIRST_STEP * gamma).nan_to_num(1.0, 1.0)
        t, z, y = point
        self.gamma = gamma.to(dtype)
        slacks = (limits[:, None] - t.double() @ cuts.mT).relu().to(t.dtype)
        cost = torch.cat([c.t, torch.zeros_like(c.y), c.y * sigma, torch.zeros_like(slacks)], 2)
        self.cost = (gamma * cost).to(dtype)
        self.w = torch.cat([t, z / sigma, y / sigma, slacks], 2).to(dtype)
        self.w_anchor = self.w_next = self.w
        lam = (gamma * torch.cat([nu * sigma, prices], 2)) @ factor
        self.lam = self.lam_anchor = self.lam_next = lam.to(dtype)

    def step(self) -> None:
        if self.since_restart == RESTART_EVERY:
            self._restart()
        self.w_next = self._project_(
            (self.w - self.cost).baddbmm_(self.lam, self.q_matrix, alpha=-1)
        )
        reflected = torch.lerp(self.w, self.w_next, 2.0)
        residual = torch.baddbmm(self.q, reflected, self.q_matrix.mT)
        self.lam_next = self.lam + residual
        self.since_restart += 1
        pull = 1 / (self.since_restart + 1)
        self.w = reflected.lerp_(self.w_anchor, pull)
        self.lam = (self.lam_next + residual).lerp_(self.lam_anchor, pull)

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        if len(examples) < len(self.w):
            for name in self.per_example:
                setattr(self, name, getattr(self, name)[examples])
        for name in self.per_row:
            setattr(self, name, getattr(self, name)[examples[:, None], rows])

    def hints(self) -> tuple[Tensor, Tensor, Tensor]:
        """ν, t and y."""
        t, _, y, _ = self._parts(self.w_next)
        return self.lam_next @ self.to_nu / self.gamma, t, y * self.sigma

    def _restart(self) -> None:
        """Anchor anew, and move γ towards where both sides have travelled equally far."""
        primal = torch.linalg.vector_norm(self.w_next - self.w_anchor, dim=2, keepdim=True)
        dual = torch.linalg.vector_norm(self.lam_next - self.lam_anchor, dim=2, keepdim=True)
        change = (primal / dual).nan_to_num(1.0).clamp(0.1, 10).sqrt()
        change = change.where(primal + dual > 100 * torch.finfo(dual.dtype).eps, 1.0)
        self.gamma, self.cost = self.gamma * change, self.cost * change
        self.w = self.w_anchor = self.w_next
        self.lam = self.lam_anchor = self.lam_next * change
        self.since_restart = 0

    def _parts(self, w: Tensor) -> tuple[Tensor, ...]:
        neurons = self.sigma.shape[2]
        return w.split([self.region.size, neurons, neurons, self.q.shape[2] - neurons], 2)

    def _project_(self, w: Tensor) -> Tensor:
        t, z, y, slacks = self._parts(w)
        self.region.project_(t)
        slacks.relu_()
        for part, nearest in zip((z, y), onto_triangle(z, y, self.lower, self.upper), strict=True):
            part.copy_(nearest)
        return w


def onto_triangle(z: Tensor, y: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest point of the triangle (l, 0), (0, 0), (u, u).

    It is the nearest point above the ReLU if that lies under the chord, or else on the chord.
    """
    width = upper - lower
    y_above = torch.lerp(z, y, 0.5).maximum(y).relu_()
    z_above = z.minimum(y_above)
    on_chord = (y_above * width - (z_above - lower) * upper).sign_().relu_()
    along = ((z - lower) * width).addcmul_(y, upper).div_(width**2 + upper**2).clamp_(0, 1)
    return (
        z_above.lerp_(torch.addcmul(lower, along, width), on_chord),
        y_above.lerp_(along * upper, on_chord),
    )


def _neuron_scales(lp: CondensedLP, of_t: Tensor, a: Tensor) -> Tensor:
    """σ ∝ √(range / multiplier), so that one step size suits the inputs and every layer."""
    width = lp.box.upper - lp.box.lower
    shares = torch.cat([of_t, a * width], 2).abs()
    shares = shares / shares.sum(2, keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    typical = shares.square().mean(1, keepdim=True).sqrt()
    inputs, neurons = typical.split([lp.region.size, lp.neurons], 2)
    reference = inputs.square().sum(2, keepdim=True) / inputs.sum(2, keepdim=True)
    neurons = neurons.maximum(LEAST_SHARE * neurons.mean(2, keepdim=True))
    return NEURON_SCALE * width * (reference / neurons).sqrt().nan_to_num(1.0, 1.0).clamp(1e-3, 1e2)
