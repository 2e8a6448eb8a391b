"""The work behind `dualcheck certify-text`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from crosscheck.common.progress import progress
from crosscheck.common.terminal import OVER_THE_REALS, note, printable, show
from crosscheck.data.sentences import Sentence
from crosscheck.decide.classifier import Verdict
from crosscheck.text.classifier import TextClassifier
from crosscheck.text.corpus import Corpus
from crosscheck.text.recipe import require_budget
from crosscheck.text.verdicts import Effort, Finding, decide_sentences
from crosscheck.train.ablation import with_averaged_mixing

FORMAT, VERSION = "dualcheck-certify-text", 1
VERDICTS: tuple[Verdict, ...] = ("misclassified", "attacked", "certified", "not certified")


def run_certify_text(
    folder: Path, corpus: Corpus, budget: int | None, effort: Effort, as_json: bool
) -> None:
    document = certify_text(TextClassifier.load(folder), corpus, budget, effort)
    show(json.dumps(document) if as_json else _text(document))
    note(OVER_THE_REALS)


def certify_text(
    model: TextClassifier, corpus: Corpus, budget: int | None, effort: Effort
) -> dict[str, Any]:
    """What --json prints."""
    require_budget(budget)
    sentences = corpus.read(model.recipe.max_words)
    corpus.require_substitutes(sentences)
    try:
        labels = model.labels(sentences)
    except ValueError as error:
        raise ValueError(f"{corpus.table}: {error}") from None
    with progress("Certifying", len(sentences), [_coverage(model, sentences)]) as advance:
        advance(0)
        findings = decide_sentences(model, sentences, budget, effort, advance)
    counts, total = Counter(finding.verdict for finding in findings), len(sentences)
    averaged = None
    if (ablated := with_averaged_mixing(model)) is not None:
        averaged = (ablated.predictions(sentences) == labels).sum().item() / total
    return {
        "format": FORMAT,
        "version": VERSION,
        "budget": budget,
        "method": effort.method,
        "examples": total,
        **{verdict.replace(" ", "_"): counts[verdict] for verdict in VERDICTS},
        "clean_accuracy": (total - counts["misclassified"]) / total,
        "attacked_accuracy": (counts["certified"] + counts["not certified"]) / total,
        "certified_accuracy": counts["certified"] / total,
        "averaged_accuracy": averaged,
        "sentences": [_entry(model, *pair) for pair in zip(sentences, findings, strict=True)],
    }


def _coverage(model: TextClassifier, sentences: list[Sentence]) -> str:
    places = [place for sentence in sentences for place in sentence.places]
    known = set(model.words)
    return (
        f"of {len(places)} words and signs, {sum(bool(p.substitutes) for p in places)} have "
        f"substitutes and {sum(p.word not in known for p in places)} are new to the classifier"
    )


def _entry(model: TextClassifier, sentence: Sentence, finding: Finding) -> dict[str, Any]:
    return {
        "line": sentence.line,
        "text": sentence.text,
        "label": sentence.label,
        "verdict": finding.verdict,
        "stage": finding.stage,
        "prediction": model.classes[finding.prediction],
        "counterexample": sentence.rewritten(finding.changes) if finding.changes else None,
        "changes": [[sentence.places[i].word, word] for i, word in finding.changes.items()],
    }


def _text(document: dict[str, Any]) -> str:
    lines = []
    for entry in document["sentences"]:
        lines.append(f"line {entry['line']}: {entry['verdict']}: {entry['text']}")
        if entry["counterexample"]:
            changes = ", ".join(" -> ".join(change) for change in entry["changes"])
            lines.append(f"  is {entry['prediction']} with {changes}: {entry['counterexample']}")
    budget = "any number of" if document["budget"] is None else f"up to {document['budget']}"
    kinds = ("clean", "attacked", "certified")
    shares = ", ".join(f"{kind} {document[f'{kind}_accuracy']:.2%}" for kind in kinds)
    lines += ["", f"accuracy on {document['examples']} sentence(s), {budget} word(s): {shares}"]
    if (averaged := document["averaged_accuracy"]) is not None:
        lines.append(
            f"clean accuracy if the mixing sees only the mean of the words: {averaged:.2%}"
        )
    # A line break in a user's sentence must not start a line that looks like a verdict.
    return "\n".join(map(printable, lines))
