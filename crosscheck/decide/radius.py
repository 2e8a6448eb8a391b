"""A certified ε for each example: doubling until a method fails, then bisection."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import fastdual
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.decide.classifier import decide

FIRST_EPS = 2**-6


@dataclass(frozen=True)
class Radius:
    """`eps` was itself certified, unless it is 0."""

    eps: float
    misclassified: bool
    capped: bool  # the largest ε allowed was certified
    undecided: (
        bool  # a solver failed or time ran out at some ε, so the method's radius may be larger
    )


def find_radii(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    labels: Tensor,
    method: str,
    tolerance: float,
    max_eps: float,
    time_limit: float = TIME_LIMIT,
) -> list[Radius]:
    """`ball` is in float64, and its own ε is ignored.

    Unless it is capped, each radius is within `tolerance` of an ε that was not certified.
    An ℓ0 ball's radius is a whole number. `time_limit` is for one example at one ε.
    """
    first, counts = FIRST_EPS, ball.p == 0
    if counts:
        first, max_eps = 1.0, max_eps // 1
    low = ball.x.new_zeros(len(labels))
    high, trial = low + torch.inf, low + min(first, max_eps)
    misclassified, undecided = low.bool(), low.bool()
    searching = ~misclassified
    while searching.any():
        balls = replace(ball, eps=trial)[searching]
        decisions = decide(graph, balls, labels[searching], method, time_limit=time_limit)
        verdicts = np.full(len(labels), "", dtype=object)
        verdicts[searching.cpu().numpy()] = [decision.verdict for decision in decisions]
        proved = searching.new_tensor(verdicts == "certified")
        low, high = trial.where(proved, low), trial.where(searching & ~proved, high)
        misclassified |= searching.new_tensor(verdicts == "misclassified")
        undecided |= searching.new_tensor(verdicts == "undecided")
        trial = torch.where(high.isinf(), (2 * low).clamp(max=max_eps), low + (high - low) / 2)
        trial = trial.floor() if counts else trial
        # The trial meets an end at the cap, and where no float lies between the two.
        searching = (
            ~misclassified
            & (high - low > (0 if counts else tolerance))
            & (low < trial)
            & (trial < high)
        )
    columns = (low, misclassified, low == max_eps, undecided)
    return [Radius(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
