"""The attack of training: a few projected steps up the cross-entropy (Madry et al. 2018)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph import class_scores
from fastdual.importers.model import Groups
from fastdual.regions.shapes import Region

# The length of all steps together. A length of 2 crosses a region, so one step ends in a corner.
PATH_LENGTH = 2.5


def attack_points(
    groups: Groups, regions: Sequence[Region], labels: Tensor, steps: int
) -> list[Tensor]:
    """A point of each region, from a random start.

    Gradients reach the region through it, as an embedding needs, but not the search for it.
    """
    units = [region.support().coordinates() for region in regions]
    with torch.no_grad():
        starts = [unit.origin.new_empty(len(labels), 1, unit.size) for unit in units]
        ts = [unit.feasible(t.uniform_(-1, 1)) for unit, t in zip(units, starts, strict=True)]
        length = ts[0].new_tensor(PATH_LENGTH / steps)
        for _ in range(steps):
            points = [unit.point(t)[:, 0] for unit, t in zip(units, ts, strict=True)]
            gradients = _descent_gradients(groups, points, labels)
            ts = [
                unit.feasible(unit.step(t, unit.cost(gradient[:, None]), length))
                for unit, t, gradient in zip(units, ts, gradients, strict=True)
            ]
        ts = [unit.member(t) for unit, t in zip(units, ts, strict=True)]
    return [unit.point(t)[:, 0] for unit, t in zip(units, ts, strict=True)]


@torch.enable_grad()
def _descent_gradients(groups: Groups, points: list[Tensor], labels: Tensor) -> list[Tensor]:
    """Those of minus the cross-entropy."""
    points = [point.detach().requires_grad_() for point in points]
    scores = class_scores(groups.outputs(points).reshape(len(labels), -1))
    loss = F.cross_entropy(scores, labels.long(), reduction="sum")
    gradients = torch.autograd.grad(-loss, points, materialize_grads=True)
    return [gradient.nan_to_num(0.0) for gradient in gradients]
