"""A network's errors and losses on examples. Its verdicts are those of `dualcheck certify`."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.decide.classifier import attacked, decide
from crosscheck.train.data import Examples
from crosscheck.train.distributed import World
from crosscheck.train.recipe import Job
from crosscheck.train.trainer import ball
from fastdual.dual import slices
from fastdual.graph import class_scores, logits_of

EXAMPLES_AT_ONCE = 100
ROUNDING = 0.1  # room for float32's error in a loss
SCORES = ("clean_error", "attacked_error", "certified_error", "clean_loss", "robust_loss")


@torch.no_grad()
def evaluate(
    graph: fastdual.Graph,
    examples: Examples,
    job: Job,
    world: World,
    advance: Callable[[int], None],
) -> dict[str, float]:
    """Errors are shares of the examples: clean ≤ attacked ≤ the true robust error ≤ certified."""
    sums = torch.zeros(len(SCORES), dtype=torch.float64)
    for chunk in slices(len(examples), EXAMPLES_AT_ONCE * world.size):
        own = examples[chunk][world.shard]
        if len(own):
            sums += sums.new_tensor(_sums(graph, own, job))
        advance(chunk.stop - chunk.start)
    means = (world.all_reduce(sums) / len(examples)).tolist()
    return {"examples": len(examples), **dict(zip(SCORES, means, strict=True))}


def _sums(graph: fastdual.Graph, examples: Examples, job: Job) -> list[float]:
    region, labels = ball(job.recipe, examples.x, job.recipe.eps), examples.y
    if job.certify_by == "interval":
        robust = fastdual.robust_loss(graph, region, labels, method="ibp", reduction="none")
    else:
        robust = fastdual.robust_loss(graph, region, labels, job.certify_by, reduction="none")
    precise = region.to(torch.float64)
    require_faithful(graph, precise)
    outputs = class_scores(logits_of(graph)(precise.x))
    wrong = (outputs.argmax(1) != labels) | outputs.isnan().any(1)
    # Positive margins keep the loss under log(classes), so the other examples need no second bound.
    hopeful = ~wrong & ((robust < math.log(outputs.shape[1]) + ROUNDING) | ~robust.isfinite())
    certified = torch.zeros_like(wrong)
    if hopeful.any():
        decisions = decide(graph, precise[hopeful], labels[hopeful], job.certify_by)
        certified[hopeful] = torch.tensor([d.verdict == "certified" for d in decisions])
    broken, unsure = wrong.clone(), ~wrong & ~certified
    if unsure.any():
        broken[unsure] = attacked(graph, precise[unsure], labels[unsure])
    clean = F.cross_entropy(outputs, labels, reduction="none")
    return [values.sum().item() for values in (wrong, broken, ~certified, clean, robust)]
