"""Many small problems at once: min q·x over x in [0, 1]ⁿ with G·x ≤ h, and perhaps ‖w∘x‖₂ ≤ 1.

The answers are only hints. Any multipliers λ ≥ 0 give a valid bound, which the caller evaluates.
Tensors are in float64, with one problem in each row.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_STEPS = 60
TO_THE_BOUNDARY = 0.995  # the share of the longest feasible step that is taken
JITTER = 1e-14  # keeps Newton's system definite where constraints repeat each other


def solve(
    q: Tensor, G: Tensor, h: Tensor, w: Tensor | None, tolerance: float
) -> tuple[Tensor, Tensor]:
    """x and λ. The rows of G should have an ℓ1 norm of about 1."""
    unit = q.abs().sum(1, keepdim=True).clamp(min=torch.finfo(q.dtype).tiny)
    q = q / unit
    x, lam = _with_one_constraint(q, G, h)
    left = (_times(G, x) - h).amax(1) > tolerance / 100
    if w is not None:
        left |= (w * x).square().sum(1) > 1
    if left.any():
        own = None if w is None else w[left]
        x[left], lam[left] = _interior_point(q[left], G[left], h[left], own, tolerance)
    return x, lam * unit


def _with_one_constraint(q: Tensor, G: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The optimum under the constraint that the best corner breaks most. Often it keeps to all.

    This is a fractional knapsack (Dantzig 1957): entries leave the corner, the cheapest first.
    """
    corner, every = (q < 0).to(q.dtype), torch.arange(len(q), device=q.device)
    excess, worst = (_times(G, corner) - h).max(1, keepdim=True)
    relief = G[every, worst[:, 0]] * (2 * corner - 1)
    prices, order = (q.abs() / relief).where(relief > 0, torch.inf).sort(1)
    relief = relief.relu().gather(1, order)
    shares = ((excess - relief.cumsum(1) + relief) / relief).where(relief > 0, 0).clamp(0, 1)
    price = prices.where(shares > 0, 0).amax(1, keepdim=True)
    moved = torch.zeros_like(q).scatter(1, order, shares)
    return (corner - moved).abs(), torch.zeros_like(h).scatter(1, worst, price)


def _interior_point(
    q: Tensor, G: Tensor, h: Tensor, w: Tensor | None, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The predictor-corrector method of Mehrotra (1992). A problem leaves once it is solved."""
    size, count = q.shape[1], h.shape[1]
    parts = [size, size, count + (w is not None)]
    # The slacks of x ≥ 0, of x ≤ 1 and of the constraints, and the multipliers of the same.
    slacks = q.new_full((len(q), sum(parts)), 0.5)
    duals = torch.cat([q.relu(), (-q).relu(), q.new_zeros(len(q), parts[2])], 1) + 1 / size
    best_x, best_lam = torch.zeros_like(q), torch.zeros_like(h)
    best_error, running = torch.full_like(q[:, 0], torch.inf), torch.arange(len(q), device=q.device)
    for _ in range(MOST_STEPS):
        (x, _, room), (at_zero, at_one, lam) = slacks.split(parts, 1), duals.split(parts, 1)
        slopes, broken, curvature = G, _times(G, x) - h, 0.0 * lam[:, :1]
        if w is not None:
            slopes = torch.cat([G, (w * w * x)[:, None]], 1)
            broken = torch.cat([broken, ((w * x).square().sum(1, keepdim=True) - 1) / 2], 1)
            curvature = lam[:, -1:] * w * w
        primal, dual = broken + room, q + _times(slopes.mT, lam) - at_zero + at_one
        products = slacks * duals
        error = products.sum(1) + dual.abs().sum(1) + ((1 + lam) * primal.abs()).amax(1)
        better = error < best_error[running]
        places = running[better]
        best_x[places], best_lam[places] = x[better], lam[better, :count]
        best_error[places] = error[better]
        going = error > tolerance  # false for NaN, too
        if not going.any():
            break
        newton = _newton(slacks, duals, parts, slopes, curvature, primal, dual)
        slacks, duals = _step(slacks, duals, products, newton)
        if not going.all():
            running, slacks, duals = running[going], slacks[going], duals[going]
            q, G, h, w = q[going], G[going], h[going], None if w is None else w[going]
    return best_x, best_lam


# From the wanted change of each product slack·dual to the changes of the slacks and the duals.
Newton = Callable[[Tensor], tuple[Tensor, Tensor]]


def _newton(
    slacks: Tensor,
    duals: Tensor,
    parts: list[int],
    slopes: Tensor,
    curvature: Tensor,
    primal: Tensor,
    dual: Tensor,
) -> Newton:
    """The system is reduced to the constraints or to the entries of x, whichever are fewer."""
    ratios = duals / slacks
    from_zero, from_one, stiffness = ratios.split(parts, 1)
    diagonal, few_constraints = from_zero + from_one + curvature, parts[2] <= parts[0]
    if few_constraints:
        matrix = (slopes / diagonal[:, None]) @ slopes.mT + torch.diag_embed(1 / stiffness)
    else:
        matrix = slopes.mT @ (slopes * stiffness[..., None]) + torch.diag_embed(diagonal)
    matrix.diagonal(dim1=1, dim2=2).mul_(1 + JITTER)
    factor = torch.linalg.cholesky_ex(matrix).L

    def solved(right: Tensor) -> Tensor:
        return torch.cholesky_solve(right[..., None], factor)[..., 0]

    def newton(wanted: Tensor) -> tuple[Tensor, Tensor]:
        wanted = wanted / slacks
        at_zero, at_one, at_constraints = wanted.split(parts, 1)
        pull, push = at_zero - at_one - dual, primal + at_constraints / stiffness
        if few_constraints:
            lam = solved(_times(slopes, pull / diagonal) + push)
            x = (pull - _times(slopes.mT, lam)) / diagonal
            room = (at_constraints - lam) / stiffness
        else:
            x = solved(pull - _times(slopes.mT, stiffness * push))
            room = -primal - _times(slopes, x)
        moved = torch.cat([x, -x, room], 1)
        return moved, wanted.addcmul_(ratios, moved, value=-1)

    return newton


def _step(slacks: Tensor, duals: Tensor, products: Tensor, newton: Newton) -> tuple[Tensor, Tensor]:
    def longest(of_slacks: Tensor, of_duals: Tensor) -> Tensor:
        steepest = (of_slacks / slacks).amin(1).minimum((of_duals / duals).amin(1))
        return TO_THE_BOUNDARY / F.threshold(-steepest, TO_THE_BOUNDARY, TO_THE_BOUNDARY)[:, None]

    of_slacks, of_duals = newton(-products)
    length, second_order = longest(of_slacks, of_duals), of_slacks * of_duals
    mean = products.mean(1, keepdim=True)
    predicted = (1 - length) * mean + length**2 * second_order.mean(1, keepdim=True)
    target = mean * (predicted / mean).clamp(0, 1) ** 3
    of_slacks, of_duals = newton(target - products - second_order)
    length = longest(of_slacks, of_duals)
    return slacks.addcmul(length, of_slacks), duals.addcmul(length, of_duals)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (vectors[:, None] @ matrices.mT)[:, 0]
