"""A PGD attack. It has no random start, so its result does not depend on the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fastdual
from fastdual.optimize.inputs import UnitRegion, scale_of
from fastdual.support import support_of

STEPS = 20
FIRST_STEP, LAST_STEP = 0.6, 0.05  # as shares of the region's radius


def attacked(graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor) -> Tensor:
    """Whether a point of each example's region was found that the network misclassifies."""
    support = support_of(ball)
    region, centre, scale = UnitRegion.of([support]), support.centre, scale_of(support)
    found = torch.zeros_like(labels, dtype=torch.bool)
    for loss in (_least_margin, _log_likelihood):
        left = (~found).nonzero()[:, 0]
        if len(left) == 0:
            break
        own, x, reach, y = region[left], centre[left], scale[left], labels[left]
        t = best = x.new_zeros(len(left), 1, region.size)
        least = x.new_full((len(left),), torch.inf)
        for size in torch.linspace(FIRST_STEP, LAST_STEP, STEPS + 1).tolist():
            with torch.enable_grad():
                t = t.detach().requires_grad_()
                outputs = graph((x + reach * t.reshape(x.shape)).float()).flatten(1)
                (gradient,) = torch.autograd.grad(loss(outputs, y).sum(), t, materialize_grads=True)
            t, margin = t.detach(), _least_margin(outputs.detach(), y)
            best, least = t.where((margin < least)[:, None, None], best), least.fmin(margin)
            t = own.project_(t + size * own.minimiser(gradient.nan_to_num()))
        # The search ran in float32, but only a replay in float64 counts.
        found[left] = _least_margin(graph(x + reach * best.reshape(x.shape)).flatten(1), y) < 0
    return found


def _least_margin(outputs: Tensor, labels: Tensor) -> Tensor:
    others = outputs.scatter(1, labels[:, None], -torch.inf)
    return outputs.gather(1, labels[:, None])[:, 0] - others.amax(1)


def _log_likelihood(outputs: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(outputs, labels, reduction="none")
