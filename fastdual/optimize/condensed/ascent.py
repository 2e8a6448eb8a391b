"""The first steps: Adam on α, with the gradient in closed form.

J(α) is attained where t minimises its cost and each y lies on the line that the pass chose, and
there ∂J/∂α = [a]₊z. This closes most of the gap at once and needs no set-up, but it can stall.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fastdual.optimize.condensed.lp import CondensedLP, Rows
from fastdual.optimize.iteration import Iteration

FIRST_RATE, RATE_DECAY = 0.5, 0.85
MOMENTUM, MEMORY = 0.5, 0.99
AVERAGING = 0.15  # the weight of each step's point in the primal hint


class Ascent(Iteration):
    per_example = ("lp",)
    per_row = ("alpha", "mean", "square", "t", "y")

    def __init__(self, lp: CondensedLP, c: Rows, nu: Tensor) -> None:
        self.alpha = lp.parameters(c, nu)[0].float()
        self.lp, self.c, self.steps = lp.float(), Rows(*(part.float() for part in c)), 0
        self.mean, self.square = torch.zeros_like(self.alpha), torch.zeros_like(self.alpha)
        self.t, self.y = torch.zeros_like(self.c.t), torch.zeros_like(self.alpha)

    def step(self) -> None:
        lp, (nu, a) = self.lp, self.lp.backward_pass(self.c, self.alpha)
        t = lp.region.minimiser(torch.baddbmm(self.c.t, nu, lp.z.t))
        z = torch.baddbmm(lp.z.constant[:, None], t, lp.z.t.mT)
        uses_alpha = a.sign().relu_()
        slope = torch.lerp(lp.slope, self.alpha, uses_alpha)
        y = (uses_alpha - 1) * (lp.slope * lp.box.lower)
        for block in lp.blocks:
            y[..., block].addcmul_(slope[..., block], z[..., block])
            if block.stop < lp.neurons:
                z[..., block.stop :] += y[..., block] @ lp.z.y[:, block.stop :, block].mT
        gradient = a.relu_().mul_(z)

        rate, self.steps = FIRST_RATE * RATE_DECAY**self.steps, self.steps + 1
        rate *= (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(gradient.square_(), 1 - MEMORY)
        self.alpha.addcmul_(self.mean, (self.square + 1e-30).rsqrt_(), value=rate).clamp_(0, 1)
        weight = max(AVERAGING, 1 / self.steps)
        self.t.lerp_(t, weight)
        self.y.lerp_(y, weight)

    def hints(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.lp.backward_pass(self.c, self.alpha)[0], self.t, self.y

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        super().keep(examples, rows)
        self.c = self.c.pick(examples, rows)
