"""Decide a batch of examples, each by the cheapest stage that can.

An LP method's answer is the LP's. "Certified" rests on an outward dual bound, and "not
certified" on a point that is feasible for that LP and has a margin of at most 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

import fastdual
from crosscheck.common.devices import batch_factor
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.decide.attack import attack as find_points
from crosscheck.decide.bounds import least_margins
from crosscheck.decide.witness import replay
from fastdual.boxes import only_relus
from fastdual.dual import slices
from fastdual.graph import TooManyUnstableError

Verdict = Literal["misclassified", "attacked", "certified", "not certified", "undecided"]

OPTIMIZING = ("optimized", "lp-last", "lp-all", "milp")
# Steps for each box and for the margins. Most examples are clear after very few.
EFFORTS = ((0, 10), (20, 30), (100, 300), (500, 2000))
EFFORTS_BEFORE_MILP = 2
TOLERANCE = 1e-5
EXAMPLES_AT_ONCE = 500
ELEMENTS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Decision:
    """`margin` is the best lower bound found on the least margin, and −∞ if none was sought.

    An attacked example has its `witness`, and one that the MILP left undecided its `time_limit`.
    """

    verdict: Verdict
    stage: str
    margin: float
    time_limit: float | None = None
    witness: NDArray | None = field(default=None, compare=False, repr=False)


@torch.no_grad()
def decide(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    labels: Tensor,
    method: str,
    attack: bool = True,
    time_limit: float = TIME_LIMIT,
) -> list[Decision]:
    """`ball` is in float64. `method` is a fixed policy, "interval", or one of `OPTIMIZING`."""
    if method == "milp":
        from crosscheck.bridge.tight_boxes import require_piecewise_linear

        require_piecewise_linear(graph)
    size = sum(node.size for node in graph.nodes.values()) + graph.output_size**2
    factor = batch_factor(ball.x.device)
    most = max(1, min(factor * EXAMPLES_AT_ONCE, factor * ELEMENTS_AT_ONCE // size))
    decisions = []
    for chunk in slices(len(labels), most):
        decisions += _Cascade(graph, ball[chunk], labels[chunk], method).run(attack, time_limit)
    return decisions


# A stage gets the open examples. It returns lower bounds on their least margins, and where it has
# shown that the method fails; either may be None.
Stage = Callable[[Tensor], tuple[Tensor | None, Tensor | None]]


class _Cascade:
    def __init__(
        self, graph: fastdual.Graph, ball: fastdual.Ball, labels: Tensor, method: str
    ) -> None:
        self.graph, self.ball, self.labels, self.method = graph, ball, labels, method
        self.c = fastdual.margins(labels, graph.output_size).double()
        # In float64, so that neither TF32 nor autocast can change a prediction.
        self.outputs = graph(ball.x).flatten(1)
        self.margin = torch.full_like(labels, -torch.inf, dtype=torch.float64)
        self.decided: dict[int, tuple[Verdict, str]] = {}
        self.witnesses: dict[int, NDArray] = {}

    def run(self, attack: bool, time_limit: float) -> list[Decision]:
        self._apply("clean", self._clean, "misclassified")
        if self.method not in OPTIMIZING:
            return self._finish(self.method, self._fixed, "not certified")
        if attack:
            self._apply("attack", self._attack, "attacked")
        self._apply("crown", self._fixed, "not certified")
        if self.method == "milp":
            for effort in EFFORTS[:EFFORTS_BEFORE_MILP]:
                self._apply("optimized", partial(self._optimize, *effort), None)
            self._apply("milp", partial(self._search, time_limit), "attacked")
            return self._decisions(Decision("undecided", "milp", -torch.inf, time_limit))
        for effort in EFFORTS[:-1]:
            self._apply("optimized", partial(self._optimize, *effort), "not certified")
        last = partial(self._optimize, *EFFORTS[-1])
        if self.method == "optimized":
            return self._finish("optimized", last, "not certified")
        self._apply("optimized", last, "not certified")
        return self._finish("highs", self._solve, "undecided")

    def _apply(self, name: str, stage: Stage, failure: Verdict | None) -> None:
        still_open = [i for i in range(len(self.labels)) if i not in self.decided]
        if not still_open:
            return
        examples = self.labels.new_tensor(still_open)
        lower, failed = stage(examples)
        if failed is not None and failure is not None:
            self.decided.update(dict.fromkeys(examples[failed].tolist(), (failure, name)))
        if lower is not None:
            self.margin[examples] = self.margin[examples].fmax(lower)
            for index in examples[self.margin[examples] > 0].tolist():
                self.decided.setdefault(index, ("certified", name))

    def _finish(self, name: str, stage: Stage, otherwise: Verdict) -> list[Decision]:
        self._apply(name, stage, "not certified")
        return self._decisions(Decision(otherwise, name, -torch.inf))

    def _decisions(self, otherwise: Decision) -> list[Decision]:
        return [
            Decision(*self.decided[i], margin, witness=self.witnesses.get(i))
            if i in self.decided
            else replace(otherwise, margin=margin)
            for i, margin in enumerate(self.margin.tolist())
        ]

    def _clean(self, examples: Tensor) -> tuple[None, Tensor]:
        outputs = self.outputs[examples]
        return None, (outputs.argmax(1) != self.labels[examples]) | outputs.isnan().any(1)

    def _attack(self, examples: Tensor) -> tuple[None, Tensor]:
        found, points = find_points(self.graph, self.ball[examples], self.labels[examples])
        return None, self._replayed(examples, found, points)

    def _replayed(self, examples: Tensor, candidates: Tensor, points: Tensor) -> Tensor:
        """Which candidates break the original model too. Their points are kept."""
        confirmed = torch.zeros_like(candidates)
        if len(chosen := examples[candidates]):
            ball, labels = self.ball[chosen], self.labels[chosen]
            broken, rounded = replay(self.graph, ball, labels, points[candidates])
            self.witnesses.update(
                zip(chosen[broken].tolist(), rounded[broken].cpu().numpy(), strict=True)
            )
            confirmed[candidates] = broken
        return confirmed

    def _fixed(self, examples: Tensor) -> tuple[Tensor, None]:
        policy = "crown" if self.method in OPTIMIZING else self.method
        boxes = "wong-kolter" if self.method == "lp-last" else None
        ball, c = self.ball[examples], self.c[examples]
        clean = (c @ self.outputs[examples, :, None]).squeeze(2)
        return least_margins(self.graph, ball, c, clean, policy, boxes), None

    def _optimize(self, box_steps: int, steps: int, examples: Tensor) -> tuple[Tensor, Tensor]:
        """Examples past the optimiser's limit are singled out, and left to the next stage."""
        try:
            return self._optimize_all(box_steps, steps, examples)
        except TooManyUnstableError:
            if len(examples) == 1:
                return self.margin[examples], torch.zeros_like(examples, dtype=torch.bool)
            lower, failed = zip(
                *(self._optimize(box_steps, steps, half) for half in examples.chunk(2)), strict=True
            )
            return torch.cat(lower), torch.cat(failed)

    def _optimize_all(self, box_steps: int, steps: int, examples: Tensor) -> tuple[Tensor, Tensor]:
        boxes = fastdual.Optimizer(steps=box_steps, tolerance=TOLERANCE)
        # Only the boxes of a ReLU network can be optimised, and only there is the gap known.
        tightest = boxes if only_relus(self.graph.bind(self.ball.x)) else None
        bounds = fastdual.bound(
            self.graph,
            self.ball[examples],
            self.c[examples],
            fastdual.Optimizer(steps=steps, tolerance=TOLERANCE, decide=True),
            intermediate="wong-kolter" if self.method == "lp-last" else tightest,
            upper=False,
            outward=True,
        )
        history = bounds.convergence
        if history is None:
            return bounds.lower.amin(1), torch.zeros_like(examples, dtype=torch.bool)
        feasible = history.upper[-1] if history.ceiling is None else history.ceiling
        return bounds.lower.amin(1), feasible.amin(1) <= 0

    def _solve(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        # Only this stage needs a solver, and most runs never get here.
        from crosscheck.decide.lp_margins import solve_margins

        boxes = "wong-kolter" if self.method == "lp-last" else "lp"
        lower, feasible = solve_margins(self.graph, self.ball[examples], self.c[examples], boxes)
        return lower, feasible <= 0

    def _search(self, time_limit: float, examples: Tensor) -> tuple[Tensor, Tensor]:
        from crosscheck.decide.milp_margins import search_margins

        ball, c = self.ball[examples], self.c[examples]
        lower, points = search_margins(self.graph, ball, c, time_limit)
        return lower, self._replayed(examples, ~(lower > 0), points)
