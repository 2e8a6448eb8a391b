"""A PGD attack. It has no random start, so its result does not depend on the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdual
from crosscheck.decide.witness import least_margin
from fastdual.optimize import UnitRegion, scale_of
from fastdual.regions import support_of

STEPS = 20
FIRST_STEP, LAST_STEP = 0.6, 0.05  # as shares of the region's radius


def attacked(graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor) -> Tensor:
    """Whether a point of each example's region was found that the network misclassifies."""
    return attack(graph, ball, labels)[0]


def attack(graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor) -> tuple[Tensor, Tensor]:
    """`attacked`, and the worst point found for each example."""
    support = support_of(ball)
    region, centre, scale = UnitRegion.of([support]), support.centre, scale_of(support)
    found, points = torch.zeros_like(labels, dtype=torch.bool), centre.clone()
    for loss in (least_margin, _log_likelihood):
        left = (~found).nonzero()[:, 0]
        if len(left) == 0:
            break
        own, x, reach, y = region[left], centre[left], scale[left], labels[left]
        t = best = x.new_zeros(len(left), 1, region.size)
        least = x.new_full((len(left),), torch.inf)
        for size in torch.linspace(FIRST_STEP, LAST_STEP, STEPS + 1, device="cpu").tolist():
            with torch.enable_grad():
                t = t.detach().requires_grad_()
                outputs = graph((x + reach * t.reshape(x.shape)).float()).flatten(1)
                (gradient,) = torch.autograd.grad(loss(outputs, y).sum(), t, materialize_grads=True)
            t, margin = t.detach(), least_margin(outputs.detach(), y)
            best, least = t.where((margin < least)[:, None, None], best), least.fmin(margin)
            t = own.project_(t + size * own.minimiser(gradient.nan_to_num()))
        points[left] = x + reach * best.reshape(x.shape)
        # The search ran in float32, but only a replay in float64 counts.
        if len(hits := left[least <= 0]):
            found[hits] = least_margin(graph(points[hits]).flatten(1), labels[hits]) < 0
    return found, points


def _log_likelihood(outputs: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(outputs, labels, reduction="none")
