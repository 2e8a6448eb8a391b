"""A network's errors and losses on examples. Its verdicts are those of `dualcheck certify`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fastdual
from crosscheck.attack import attacked
from crosscheck.cascade import decide
from crosscheck.train.data import Examples
from crosscheck.train.recipe import Job
from crosscheck.train.team import Team
from crosscheck.train.trainer import ball
from fastdual.budget import slices

EXAMPLES_AT_ONCE = 100


@dataclass(frozen=True)
class Scores:
    """Errors are shares of the examples: clean ≤ attacked ≤ the true robust error ≤ certified."""

    examples: int
    clean_error: float
    attacked_error: float
    certified_error: float
    clean_loss: float
    robust_loss: float


@torch.no_grad()
def evaluate(
    graph: fastdual.Graph, examples: Examples, job: Job, team: Team, advance: Callable[[int], None]
) -> Scores:
    sums = torch.zeros(5, dtype=torch.float64)
    for chunk in slices(len(examples), EXAMPLES_AT_ONCE * team.size):
        if len(own := examples[chunk][team.share]):
            sums += sums.new_tensor(_sums(graph, own, job))
        advance(chunk.stop - chunk.start)
    return Scores(len(examples), *(team.total(sums) / len(examples)).tolist())


def _sums(graph: fastdual.Graph, examples: Examples, job: Job) -> list[float]:
    region, labels = ball(job.recipe, examples.x, job.recipe.eps), examples.y
    precise = region.to(torch.float64)
    verdicts = [decision.verdict for decision in decide(graph, precise, labels, job.certify_by)]
    wrong = verdicts.count("misclassified")
    unsure = torch.tensor([verdict not in ("misclassified", "certified") for verdict in verdicts])
    broken = int(attacked(graph, precise[unsure], labels[unsure]).sum()) if unsure.any() else 0
    if job.certify_by == "interval":
        robust = fastdual.robust_loss(graph, region, labels, method="ibp", reduction="sum")
    else:
        robust = fastdual.robust_loss(graph, region, labels, job.certify_by, reduction="sum")
    clean = F.cross_entropy(graph(examples.x).flatten(1), labels, reduction="sum")
    return [wrong, wrong + broken, wrong + int(unsure.sum()), clean.item(), robust.item()]
