"""The method for a condensed LP: Adam on α, and then a primal-dual iteration up to the optimum.

Both give feasible points as well as multipliers, so this method knows its gap.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fastdual.optimize import adam
from fastdual.optimize.condensed.lp import CondensedLP, Rows
from fastdual.optimize.condensed.primal_dual import PrimalDual
from fastdual.optimize.solve import Method, Places, Progress

AVERAGING = 0.15  # the weight of each of Adam's minimisers in their running mean
# Below this tolerance the steps, too, run in the problem's dtype rather than in float32.
FLOAT32_REACH = 1e-5
# Where boxes cut, no iterate may be feasible. Then this many steps without a gain end a row.
PATIENCE = 200


class Finisher(Method[str]):
    round = adam.QUICK.round

    def __init__(
        self, lp: CondensedLP, c: Rows, nu: Tensor, tolerance: float, after: Progress | None = None
    ) -> None:
        """Start from the multipliers ν. `after` is the progress of the ascent that found them."""
        self.lp, self.c, self.tolerance = lp, c, tolerance
        self.best = Progress.start({"nu": nu}, lp.dual_value(c, nu))
        self.best.stalled |= lp.neurons == 0
        self.ascends_until = adam.QUICK_STEPS if after is None else 0
        self.iteration: _CondensedAscent | PrimalDual | None = None
        of_t, a = lp.costs(c, nu)
        wanted = torch.where(a < 0, math.inf, 0.0).to(a.dtype)
        self._offer_point(slice(None), lp.region.minimiser(of_t), wanted)
        if after is not None:
            # The ascent knew no feasible point, so its records take this first one.
            self.best.step, upper = after.step, self.best.upper.clone()
            self.best.history = {step: (lower, upper) for step, (lower, _) in after.history.items()}

    def advance(self, steps: int, places: Places) -> None:
        lp, c, best = self.lp, self.c, self.best
        ascending = best.step < self.ascends_until
        if ascending and self.iteration is None:
            self.iteration = _CondensedAscent(lp, c, best.multipliers["nu"][places])
        elif not ascending and not isinstance(self.iteration, PrimalDual):
            dtype = torch.float32 if self.tolerance >= FLOAT32_REACH else best.lower.dtype
            self.iteration = PrimalDual(lp, c, best.multipliers["nu"][places], self.point, dtype)
        assert self.iteration is not None
        for _ in range(steps):
            self.iteration.step()
        nu, t, y = (part.to(best.lower.dtype) for part in self.iteration.hints())
        best.offer(places, {"nu": nu}, lp.dual_value(c, nu))
        if not ascending:
            # Far from the optimum, the dual network at the hint's α is usually better.
            nu = lp.backward_pass(c, lp.parameters(c, nu)[0])[0]
            best.offer(places, {"nu": nu}, lp.dual_value(c, nu))
        self._offer_point(places, lp.region.feasible(t), y)
        if earlier := [step for step in best.history if step <= best.step - PATIENCE]:
            gain = best.lower - best.history[earlier[-1]][0]
            best.stalled |= best.upper.isinf() & (gain <= self.tolerance * (1 + best.lower.abs()))

    def _offer_point(self, places: Places | slice, t: Tensor, wanted: Tensor) -> None:
        z, y, inside = self.lp.feasible(t, wanted)
        self.point: tuple[Tensor, ...] = t, z, y
        offers = [(self.best.upper, self.c.at(t, y).where(inside, math.inf))]
        if self.lp.inner is not None:
            offers.append((self.best.ceiling, self.c.at(t, self.lp.inner_point(t, wanted))))
        for record, value in offers:
            record[places] = record[places].minimum(value.nan_to_num(math.inf, math.inf, math.inf))

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        if len(examples) < len(self.c.constant):
            self.lp = self.lp[examples]
        self.c = self.c.pick(examples, rows)
        self.point = tuple(part[examples[:, None], rows] for part in self.point)
        if self.iteration is not None:
            self.iteration.keep(examples, rows)


class _CondensedAscent:
    """The ascent on α, with its gradient in closed form, in float32.

    J(α) is attained where t minimises its cost and each y lies on the line that the pass chose.
    There ∂J/∂α = [a]₊z.
    """

    def __init__(self, lp: CondensedLP, c: Rows, nu: Tensor) -> None:
        self.adam = adam.Adam(lp.parameters(c, nu)[0].float(), adam.QUICK)
        self.lp, self.c = lp.float(), Rows(*(part.float() for part in c))
        self.t, self.y = torch.zeros_like(self.c.t), torch.zeros_like(self.c.y)

    def step(self) -> None:
        lp, alpha = self.lp, self.adam.point
        nu, a = lp.backward_pass(self.c, alpha)
        t = lp.region.minimiser(torch.baddbmm(self.c.t, nu, lp.z.t))
        z = torch.baddbmm(lp.z.constant[:, None], t, lp.z.t.mT)
        uses_alpha = a.sign().relu_()
        slope = torch.lerp(lp.slope, alpha, uses_alpha)
        y = (uses_alpha - 1) * (lp.slope * lp.box.lower)
        for block in lp.blocks:
            y[..., block].addcmul_(slope[..., block], z[..., block])
            if block.stop < lp.neurons:
                z[..., block.stop :] += y[..., block] @ lp.z.y[:, block.stop :, block].mT
        self.adam.step(a.relu_().mul_(z))
        alpha.clamp_(0, 1)
        weight = max(AVERAGING, 1 / self.adam.steps)
        self.t.lerp_(t, weight)
        self.y.lerp_(y, weight)

    def hints(self) -> tuple[Tensor, Tensor, Tensor]:
        """ν, t and y."""
        return self.lp.backward_pass(self.c, self.adam.point)[0], self.t, self.y

    def keep(self, examples: Tensor, rows: Tensor) -> None:
        if len(examples) < len(self.t):
            self.lp = self.lp[examples]
        self.c = self.c.pick(examples, rows)
        self.t, self.y = self.t[examples[:, None], rows], self.y[examples[:, None], rows]
        self.adam.select(lambda tensor: tensor[examples[:, None], rows])
