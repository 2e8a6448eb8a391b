"""Minimise many objectives over one condensed LP, keeping the best bounds from both sides."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdual.optimize.condensed.ascent import Ascent
from fastdual.optimize.condensed.lp import CondensedLP, Rows, true_first
from fastdual.optimize.condensed.primal_dual import Splitting
from fastdual.optimize.iteration import Iteration
from fastdual.optimize.settings import Optimizer

EVALUATE_EVERY = 10
ASCENT_STEPS = 40  # a multiple of that
# Below this tolerance the steps, too, run in the problem's dtype rather than in float32.
FLOAT32_REACH = 1e-5
# Streaming an example's matrix costs about as much as this many of its rows.
EXAMPLE_OVERHEAD = 8
# Finished objectives are dropped once that leaves no more than this share of the work.
REPACK_BELOW = 0.7


@dataclass
class Progress:
    """The best found so far for each (example, objective)."""

    nu: Tensor
    lower: Tensor  # G(nu)
    upper: Tensor  # the value of a feasible point
    inner: Tensor  # the value of a point that stays feasible with LP-tight boxes
    history: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)


# Which objectives need no more work, besides those whose gap is closed.
Finished = Callable[[Progress], Tensor]


def solve(
    lp: CondensedLP, c: Rows, nu: Tensor, settings: Optimizer, deadline: float, finished: Finished
) -> Progress:
    """Start from the multipliers `nu`. Neither bound ever gets worse."""
    infinity = torch.full_like(c.constant, math.inf)
    best = Progress(nu.clone(), -infinity, infinity, infinity.clone())
    examples = torch.arange(len(nu), device=nu.device)
    rows = torch.arange(nu.shape[1], device=nu.device).expand(len(nu), -1)

    of_t, a = lp.costs(c, nu)
    t, y = lp.region.minimiser(of_t), torch.where(a < 0, math.inf, 0.0).to(a.dtype)
    _offer_dual(best, (examples[:, None], rows), lp, c, nu)
    point: tuple[Tensor, ...] = (t, *_offer_primal(best, (examples[:, None], rows), lp, c, t, y))
    method: Iteration | None = None
    step = 0
    while True:
        best.history.append((step, best.lower.clone(), best.upper.clone()))
        closed = best.upper - best.lower <= settings.tolerance * (1 + best.lower.abs())
        hopeless = best.lower.isinf()  # an overflow
        running = ~(closed | hopeless | finished(best))[examples[:, None], rows]
        out_of_budget = step >= settings.steps or time.monotonic() >= deadline
        if out_of_budget or lp.neurons == 0 or not running.any():
            return best
        if (kept := _repacked(running)) is not None:
            chosen, columns = kept
            lp, c = lp if len(chosen) == len(examples) else lp[chosen], c.pick(*kept)
            examples, rows = examples[chosen], rows[chosen[:, None], columns]
            point = tuple(part[chosen[:, None], columns] for part in point)
            if method is not None:
                method.keep(*kept)
        where = (examples[:, None], rows)
        if method is None:
            method = Ascent(lp, c, best.nu[where])
        elif step == ASCENT_STEPS:
            dtype = torch.float32 if settings.tolerance >= FLOAT32_REACH else nu.dtype
            method = Splitting(lp, c, best.nu[where], point, dtype)
        # Later on, evaluating this often would cost more than the steps that it can save.
        interval = EVALUATE_EVERY * (1 + min(step // 100, 3))
        for _ in range(min(interval, settings.steps - step)):
            method.step()
            step += 1
        hint, t, y = (part.to(nu.dtype) for part in method.hints())
        _offer_dual(best, where, lp, c, hint)
        if isinstance(method, Splitting):
            # Far from the optimum, the dual network at the hint's α is usually better.
            _offer_dual(best, where, lp, c, lp.backward_pass(c, lp.parameters(c, hint)[0])[0])
        t = lp.region.project_(t.clone())
        point = (t, *_offer_primal(best, where, lp, c, t, y))


def _offer_dual(
    best: Progress, where: tuple[Tensor, Tensor], lp: CondensedLP, c: Rows, nu: Tensor
) -> None:
    value, old = lp.dual_value(c, nu), best.lower[where]
    better = (value > old) & value.isfinite()
    best.lower[where] = value.where(better, old)
    best.nu[where] = nu.where(better[..., None], best.nu[where])


def _offer_primal(
    best: Progress,
    where: tuple[Tensor, Tensor],
    lp: CondensedLP,
    c: Rows,
    t: Tensor,
    wanted: Tensor,
) -> tuple[Tensor, Tensor]:
    z, y, inside = lp.feasible(t, wanted)
    offers = [(best.upper, c.at(t, y).where(inside, math.inf))]
    if lp.inner is not None:
        offers.append((best.inner, c.at(t, lp.inner_point(t, wanted))))
    for record, value in offers:
        record[where] = record[where].minimum(value.nan_to_num(math.inf, math.inf, math.inf))
    return z, y


def _repacked(running: Tensor) -> tuple[Tensor, Tensor] | None:
    """The examples that still run, and for each its rows with the running ones first."""
    counts = running.sum(1)
    examples, most = counts.nonzero()[:, 0], int(counts.max())
    work = len(examples) * (most + EXAMPLE_OVERHEAD)
    if work > REPACK_BELOW * len(running) * (running.shape[1] + EXAMPLE_OVERHEAD):
        return None
    return examples, true_first(running[examples])[:, :most]
