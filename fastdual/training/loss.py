"""Cross-entropy at the margins' lower bounds, which is at least the worst in the region."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdual.bounds import bound, interval_bound
from fastdual.dual.policies import DEFAULT_POLICY, Alpha
from fastdual.dual.problem import margins
from fastdual.graph import class_scores
from fastdual.importers.model import Model
from fastdual.optimize.settings import Optimizer
from fastdual.regions.shapes import Regions, as_regions
from fastdual.training.modes import as_trained

METHODS = ("dual", "crown-ibp", "ibp")
REDUCTIONS = ("mean", "sum", "none")


def robust_loss(
    model: Model,
    region: Regions,
    labels: Tensor,
    alpha: Alpha | Optimizer = DEFAULT_POLICY,
    *,
    method: str = "dual",
    clean_weight: float = 0.0,
    reduction: str = "mean",
    memory: int | None = None,
) -> Tensor:
    """log(1 + Σ_j exp(−J_j)) ≥ the cross-entropy anywhere in the region; J bounds the margins.

    labels: (batch,) class numbers. For one logit they are 0 or 1, and the cross-entropy is binary.
    alpha: as for `bound`. "ibp" has no use for it.
    method: "dual" is the dual over its own boxes (Wong & Kolter 2018), "crown-ibp" the dual over
        interval boxes (Zhang et al. 2020), and "ibp" intervals alone (Gowal et al. 2018).
    clean_weight: the share of the result that is the plain cross-entropy at the region's centre.
    reduction: "mean", "sum", or "none" for (batch,).

    A final softmax, log-softmax or sigmoid is skipped: the loss is that of the logits before it.
    In training mode BatchNorm takes its statistics from the centres, and they hold for the whole
    region. Dropout acts on the clean term only. A bound that overflows gives an infinite loss.
    """
    for name, value, choices in ("method", method, METHODS), ("reduction", reduction, REDUCTIONS):
        if value not in choices:
            raise ValueError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
    if not 0 <= clean_weight <= 1:
        raise ValueError(f"clean_weight is {clean_weight}; give a share from 0 to 1")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError(
            "a bound never calls the model's forward, so DistributedDataParallel would not average "
            "its gradients; wrap fastdual.RobustLoss(model) in it instead, and call that"
        )
    centres = [own.centre for own in as_regions(region)]
    groups, outputs = as_trained(model, region, centres, run=clean_weight > 0)
    labels = torch.as_tensor(labels, device=centres[0].device)
    if labels.shape != centres[0].shape[:1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; give one class number for each of the "
            f"{len(centres[0])} examples"
        )
    c = margins(labels, groups.graphs[0].output_size)
    terms = []
    if clean_weight < 1:
        if method == "ibp":
            found = interval_bound(groups, region, c, memory=memory)
        else:
            boxes = "interval" if method == "crown-ibp" else None
            groups = replace(groups, for_loss=True)
            found = bound(groups, region, c, alpha, intermediate=boxes, upper=False, memory=memory)
        terms.append((1 - clean_weight) * F.pad(-found.lower, (1, 0)).logsumexp(1))
    if clean_weight > 0:
        assert outputs is not None
        clean = F.cross_entropy(class_scores(outputs), labels.long(), reduction="none")
        terms.append(clean_weight * clean)
    losses = sum(terms[1:], terms[0])
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


class RobustLoss(nn.Module):
    """`robust_loss` as a module that holds the model, for DistributedDataParallel to wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, region: Regions, labels: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return robust_loss(self.model, region, labels, *arguments, **options)
