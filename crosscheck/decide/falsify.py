"""The search for a witness: random points, then projected descent on each case. It is seeded."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from crosscheck.common.devices import batch_factor
from crosscheck.decide.goal import Goal
from crosscheck.decide.outcome import Clock

# As shares of the box's width. Points take turns: long first steps leave a plateau.
FIRST_STEPS, LAST_STEP = (1.0, 0.25), 0.002
ELEMENTS_AT_ONCE = 1 << 23
KEPT = 16


def batch_limit(goal: Goal) -> int:
    size = sum(node.size for node in goal.graph.nodes.values()) + goal.cases.numel()
    return max(1, batch_factor(goal.lower.device) * ELEMENTS_AT_ONCE // size)


def nearest_points(
    goal: Goal, clock: Clock, starts: int, steps: int, samples: int = 0
) -> Iterator[Tensor]:
    """The best points of `starts` descents for each open case, in batches.

    With `samples`, the descents start from the best of so many random points.
    """
    # Drawn on the CPU, so that every device starts from the same points.
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(starts), device="cpu")
    device = goal.lower.device

    def random(count: int) -> Tensor:
        # Up to two thirds of the coordinates land on the box's faces, where witnesses often are.
        spread = 1 + 2 * rand(count, 1)
        shares = 0.5 + spread * (rand(count, len(goal.lower)) - 0.5)
        return goal.lower + shares.clamp(0, 1).to(device) * (goal.upper - goal.lower)

    cases, limit = goal.open.nonzero()[:, 0], batch_limit(goal)
    if samples:
        pool = random(max(min(samples, limit), starts))
        nearest = goal.distances(pool.float())[:, cases].topk(starts, 0, largest=False).indices
    every = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (starts, len(cases))))
    for start, case in (part.T for part in every.split(limit)):
        points = pool[nearest[start, case]] if samples else random(len(case))
        yield descend(goal, clock, points, cases[case], goal.lower, goal.upper, steps)
        if not clock.left:
            return


def descend(
    goal: Goal, clock: Clock, x: Tensor, cases: Tensor, lower: Tensor, upper: Tensor, steps: int
) -> Tensor:
    """Signed gradient steps with momentum, in float32. Each point has its own case."""
    x, lower, upper = x.float(), lower.float(), upper.float()
    best, least, momentum = x, torch.full_like(x[:, 0], torch.inf), torch.zeros_like(x)
    # The n-th point of each case, so that every case gets every length.
    order = cases.argsort(stable=True).argsort()
    first = x.new_tensor(FIRST_STEPS)[order % len(FIRST_STEPS), None]
    for step in range(steps + 1):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            distance = goal.row_values(x).gather(1, goal.cases[cases]).amax(1)
            (gradient,) = torch.autograd.grad(distance.sum(), x, materialize_grads=True)
        x, distance = x.detach(), distance.detach()
        best, least = x.where((distance < least)[:, None], best), least.fmin(distance)
        if not clock.left:
            break
        scale = gradient.abs().amax(1, keepdim=True)
        momentum = momentum / 2 + (gradient / scale).nan_to_num(0.0)
        size = first * (LAST_STEP / first) ** (step / steps)
        x = (x - size * (upper - lower) * momentum.sign()).clamp(lower, upper)
    return best[least.argsort()[:KEPT]].double().clamp(goal.lower, goal.upper)
