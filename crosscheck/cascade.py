"""Decide a batch of examples, each by the cheapest stage that can."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

import fastdual
from crosscheck.certification import certify

Verdict = Literal["misclassified", "attacked", "certified", "not certified", "undecided"]


@dataclass(frozen=True)
class Decision:
    """`margin` is the best lower bound found on the least margin, and −∞ if none was sought."""

    verdict: Verdict
    stage: str
    margin: float


def decide(
    graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor, method: str, attack: bool = True
) -> list[Decision]:
    """`ball` is in float64."""
    result = certify(graph, ball, labels, method)
    return [
        Decision("misclassified", "clean", margin)
        if wrong
        else Decision("certified" if margin > 0 else "not certified", method, margin)
        for wrong, margin in zip(result.misclassified.tolist(), result.margin.tolist(), strict=True)
    ]
