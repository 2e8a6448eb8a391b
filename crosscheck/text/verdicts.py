"""A verdict for each sentence, from the stages of `decide`, and its counterexample in words."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

import fastdual
from crosscheck.bridge.import_check import require_faithful
from crosscheck.data.sentences import Sentence
from crosscheck.decide.bounds import fixed_policy
from crosscheck.decide.classifier import ATTACKS, Verdict, margin_goal
from crosscheck.decide.search import Search, Stage
from crosscheck.text.classifier import TextClassifier, by_length
from crosscheck.text.enumeration import enumerate_sentences
from fastdual.regions import Substitutions

SENTENCES_AT_ONCE = 128


@dataclass(frozen=True)
class Effort:
    method: str  # the tightest bound to try: "interval", "crown-ibp" or "crown"
    enumerate: int  # the most sentences of a region that are tried one by one

    def stages(self) -> Iterator[Stage]:
        """Intervals go first, since they settle most sentences of a robustly trained network."""
        yield "interval", partial(fixed_policy, policy="interval")
        yield from ATTACKS
        if self.method != "interval":
            yield "crown-ibp", partial(fixed_policy, boxes="interval")
        if self.method == "crown":
            yield "crown", fixed_policy
        if self.enumerate:
            yield "enumeration", partial(enumerate_sentences, most=self.enumerate)


@dataclass(frozen=True)
class Finding:
    """`prediction` is the class of the sentence, or of its counterexample if it has one."""

    verdict: Verdict
    stage: str
    prediction: int
    changes: dict[int, str] = field(default_factory=dict)  # the counterexample's words, by position


@torch.no_grad()
def decide_sentences(
    model: TextClassifier,
    sentences: Sequence[Sentence],
    budget: int | None,
    effort: Effort,
    advance: Callable[[int], None] = lambda _: None,
) -> list[Finding]:
    labels = model.labels(sentences)
    findings: dict[int, Finding] = {}
    for chosen in by_length(sentences, range(len(sentences)), SENTENCES_AT_ONCE):
        batch = [sentences[i] for i in chosen]
        found = _decide_batch(model, batch, labels[chosen], budget, effort)
        findings |= dict(zip(chosen, found, strict=True))
        advance(len(chosen))
    return [findings[i] for i in range(len(sentences))]


def _decide_batch(
    model: TextClassifier,
    batch: list[Sentence],
    labels: Tensor,
    budget: int | None,
    effort: Effort,
) -> Iterator[Finding]:
    region = model.region([model.encoded(own) for own in batch], budget)
    graph = fastdual.trace(model.body, region.x)
    region = region.to(torch.float64)
    require_faithful(graph, region)
    outputs = graph(region.x)
    predictions = outputs.argmax(1)
    wrong = (predictions != labels) | outputs.isnan().any(1)
    search = Search(margin_goal(graph, region, labels))
    search.given_up |= wrong[search.goal.owner]
    search.run(effort.stages())
    last = search.by_region(search.last_stage, "amax")
    proved, witnesses = search.by_region(search.ruled_out, "amin"), search.witness_by_region()
    for i, prediction in enumerate(predictions.tolist()):
        if wrong[i]:
            yield Finding("misclassified", "clean", prediction)
        elif (witness := witnesses.get(i)) is not None:
            point = region.x.new_tensor(witness.x).view(region.x.shape[1:])
            changes = _changes(batch[i], region, i, point)
            prediction = witness.y.index(max(witness.y))
            yield Finding("attacked", search.stages[last[i]], prediction, changes)
        else:
            verdict: Verdict = "certified" if proved[i] else "not certified"
            yield Finding(verdict, search.stages[last[i]], prediction)


def _changes(sentence: Sentence, region: Substitutions, i: int, point: Tensor) -> dict[int, str]:
    """A witness is a sentence of the region, so each changed row is one of its options exactly."""
    changes = {}
    for position in (point != region.x[i]).any(1).nonzero()[:, 0].tolist():
        matches = (region.options[i, position] == point[position]).all(1).tolist()
        changes[position] = sentence.places[position].substitutes[matches.index(True)]
    return changes
