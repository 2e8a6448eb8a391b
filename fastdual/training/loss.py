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
from fastdual.importers.model import Groups, Model
from fastdual.optimize.settings import Optimizer
from fastdual.regions.shapes import Regions, as_regions
from fastdual.training.attack import attack_points
from fastdual.training.modes import as_evaluated, as_trained

METHODS = ("dual", "crown-ibp", "ibp")
COMBINATIONS = ("margins", "losses")
REDUCTIONS = ("mean", "sum", "none")


def robust_loss(
    model: Model,
    region: Regions,
    labels: Tensor,
    alpha: Alpha | Optimizer = DEFAULT_POLICY,
    *,
    method: str = "dual",
    clean_weight: float = 0.0,
    attack_weight: float = 0.0,
    combine: str = "margins",
    attack_steps: int = 1,
    reduction: str = "mean",
    memory: int | None = None,
) -> Tensor:
    """log(1 + Σ_j exp(−J_j)) ≥ the cross-entropy anywhere in the region; J bounds the margins.

    labels: (batch,) class numbers. For one logit they are 0 or 1, and the cross-entropy is binary.
    alpha: as for `bound`. "ibp" has no use for it.
    method: "dual" is the dual over its own boxes (Wong & Kolter 2018), "crown-ibp" the dual over
        interval boxes (Zhang et al. 2020), and "ibp" intervals alone (Gowal et al. 2018).
    clean_weight: the share of the result that is the plain cross-entropy at the region's centre.
    attack_weight: an attack's share of the rest, beside the bound (De Palma et al. 2024). With
        any, the loss may be below the worst in the region. At 1 it is adversarial training.
    combine: the weighted mean is of the "margins" (CC-IBP) or of the two "losses" (MTL-IBP).
    attack_steps: the attack's steps, from a start that torch's generator draws.
    reduction: "mean", "sum", or "none" for (batch,).

    A final softmax, log-softmax or sigmoid is skipped: the loss is that of the logits before it.
    In training mode BatchNorm takes its statistics from the attack's points, or else from the
    centres, and they hold for the whole region. Dropout acts at those points only. A bound that
    overflows gives an infinite loss.
    """
    _require_choice("method", method, METHODS)
    _require_choice("combine", combine, COMBINATIONS)
    _require_choice("reduction", reduction, REDUCTIONS)
    for name, share in ("clean_weight", clean_weight), ("attack_weight", attack_weight):
        if not 0 <= share <= 1:
            raise ValueError(f"{name} is {share}; give a share from 0 to 1")
    if not isinstance(attack_steps, int) or attack_steps < 1:
        raise ValueError(f"attack_steps is {attack_steps!r}; give a whole number, 1 or more")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError(
            "a bound never calls the model's forward, so DistributedDataParallel would not average "
            "its gradients; wrap fastdual.RobustLoss(model) in it instead, and call that"
        )
    regions = as_regions(region)
    centres = [own.centre for own in regions]
    groups = as_evaluated(model, region)
    labels = torch.as_tensor(labels, device=centres[0].device)
    if labels.shape != centres[0].shape[:1]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}; give one class number for each of the "
            f"{len(centres[0])} examples"
        )
    c = margins(labels, groups.graphs[0].output_size)
    attacks = attack_weight > 0 and clean_weight < 1
    points = attack_points(groups, regions, labels, attack_steps) if attacks else centres
    groups, outputs = as_trained(model, region, groups, points, run=attacks or clean_weight > 0)
    terms = []
    if clean_weight < 1:
        shares = []  # each set of margins, with its weight
        if attack_weight < 1:
            shares.append((1 - attack_weight, _lower(groups, region, c, alpha, method, memory)))
        if attacks:
            assert outputs is not None
            shares.append((attack_weight, _margins_at(outputs, labels)))
        terms.append((1 - clean_weight) * _combined(shares, combine))
    if clean_weight > 0:
        clean = groups.outputs(centres).reshape(len(labels), -1) if attacks else outputs
        assert clean is not None
        scores = class_scores(clean)
        terms.append(clean_weight * F.cross_entropy(scores, labels.long(), reduction="none"))
    losses = sum(terms[1:], terms[0])
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _lower(
    groups: Groups,
    region: Regions,
    c: Tensor,
    alpha: Alpha | Optimizer,
    method: str,
    memory: int | None,
) -> Tensor:
    if method == "ibp":
        return interval_bound(groups, region, c, memory=memory).lower
    boxes = "interval" if method == "crown-ibp" else None
    groups = replace(groups, for_loss=True)
    return bound(groups, region, c, alpha, intermediate=boxes, upper=False, memory=memory).lower


def _margins_at(outputs: Tensor, labels: Tensor) -> Tensor:
    """In the order of `margins`. A product with those would turn a masked class's −∞ into NaN."""
    scores, own = class_scores(outputs), labels.long()[:, None]
    others = torch.arange(scores.shape[1] - 1, device=scores.device)
    return scores.gather(1, own) - scores.gather(1, others + (others >= own))


def _combined(shares: list[tuple[float, Tensor]], combine: str) -> Tensor:
    def cross_entropy(values: Tensor) -> Tensor:
        return F.pad(-values, (1, 0)).logsumexp(1)

    if combine == "margins":
        return cross_entropy(torch.stack([share * values for share, values in shares]).sum(0))
    return torch.stack([share * cross_entropy(values) for share, values in shares]).sum(0)


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(choices)}")


class RobustLoss(nn.Module):
    """`robust_loss` as a module that holds the model, for DistributedDataParallel to wrap."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, region: Regions, labels: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return robust_loss(self.model, region, labels, *arguments, **options)
