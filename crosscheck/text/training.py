"""The work behind `dualcheck train-text`."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crosscheck.common.limits import MAX_CLASSES
from crosscheck.common.outputs import locked_folder
from crosscheck.common.progress import progress
from crosscheck.common.terminal import show, tell
from crosscheck.data.reading import listed
from crosscheck.data.sentences import Sentence
from crosscheck.data.tables import number_of
from crosscheck.text.classifier import VERSION, TextClassifier, by_length, shrunk
from crosscheck.text.corpus import Corpus
from crosscheck.text.recipe import TextRecipe
from crosscheck.train.checkpoint import CHECKPOINT, Checkpoint, load_checkpoint, save_checkpoint
from crosscheck.train.data import Examples
from crosscheck.train.distributed import World
from crosscheck.train.trainer import Trainer, robust_losses


class SentenceLosses(nn.Module):
    """An example is the position of a sentence."""

    def __init__(self, model: TextClassifier, sentences: Sequence[Sentence]) -> None:
        super().__init__()
        self.model, self.encoded = model, [model.encoded(own) for own in sentences]

    def forward(self, positions: Tensor, y: Tensor, method: str, eps: float) -> Tensor:
        model, batch = self.model, [self.encoded[i] for i in positions.tolist()]
        if method == "standard" or eps == 0:
            return F.cross_entropy(model(batch), y, reduction="none")
        region = shrunk(model.region(batch, model.recipe.budget), eps)
        return robust_losses(model.body, region, y, method, model.recipe)


class SentenceTrainer(Trainer):
    def __init__(self, model: TextClassifier, sentences: Sequence[Sentence]) -> None:
        examples = Examples(torch.arange(len(sentences)), model.labels(sentences))
        world, losses = World(torch.device("cpu")), SentenceLosses(model, sentences)
        super().__init__(model, model.recipe, examples, world, losses)
        self.sentences = sentences
        self.steps = len(by_length(sentences, range(len(sentences)), model.recipe.batch_size))

    def batches(self, draws: torch.Generator) -> list[tuple[Tensor, Tensor]]:
        """A short batch weighs less, so that every sentence counts alike."""
        mean = len(self.sentences) / self.steps
        order = torch.randperm(len(self.sentences), generator=draws).tolist()
        batches = by_length(self.sentences, order, self.recipe.batch_size)
        shuffled = (batches[i] for i in torch.randperm(len(batches), generator=draws).tolist())
        return [(torch.tensor(own), torch.full((len(own),), len(own) / mean)) for own in shuffled]


def run_train_text(recipe: TextRecipe, corpus: Corpus, out: Path) -> None:
    """Run the job, or the rest of it."""
    sentences = corpus.read(recipe.max_words)
    if recipe.method != "standard":
        corpus.require_substitutes(sentences)
    torch.manual_seed(recipe.seed % 2**63)
    model = TextClassifier(recipe, _words(sentences), _classes(sentences, corpus.table))
    trainer = SentenceTrainer(model, sentences)
    settings = asdict(recipe) | {"text_version": VERSION, "data": _digest(sentences)}
    known = {"words": model.words, "classes": model.classes}
    counts = zip(model.classes, trainer.examples.y.bincount().tolist(), strict=True)
    notes = [f"the sentences of each label are {listed([*counts])}"]
    log: list[dict[str, Any]] = []
    with locked_folder(out):
        if (checkpoint := load_checkpoint(out / CHECKPOINT, settings)) is not None:
            trainer.restore(checkpoint.tensors)
            log = checkpoint.log
            notes.append(f"resuming after epoch {len(log)}, from {out / CHECKPOINT}")
        with progress("Training", recipe.epochs * trainer.steps, notes) as advance:
            advance(len(log) * trainer.steps)
            for epoch in range(len(log) + 1, recipe.epochs + 1):
                start = time.process_time()
                loss = trainer.run_epoch(epoch, advance)
                seconds = time.process_time() - start
                log.append({"epoch": epoch, "train_loss": loss, "cpu_seconds": seconds})
                save_checkpoint(
                    out / CHECKPOINT, Checkpoint(settings | known, log, trainer.state())
                )
                tell(f"epoch {epoch}/{recipe.epochs}: loss {loss:.4f}")
    show(
        f"{out}: trained on {len(sentences)} sentence(s) for {len(log)} epoch(s), in "
        f"{sum(entry['cpu_seconds'] for entry in log):.0f} s of CPU time; "
        f"it knows {len(model.words)} words"
    )


def _words(sentences: Sequence[Sentence]) -> list[str]:
    places = (place for sentence in sentences for place in sentence.places)
    return sorted({word for place in places for word in (place.word, *place.substitutes)})


def _classes(sentences: Sequence[Sentence], table: Path) -> list[str]:
    """As each label is first written. 1 and 1.0 are one class."""
    first: dict[float | str, Sentence] = {}
    for sentence in sentences:
        number = number_of(sentence.label)
        other = first.setdefault(sentence.label.casefold() if number is None else number, sentence)
        if number is None and other.label != sentence.label:
            raise ValueError(
                f"{table}: line {other.line} has the label {other.label!r}, and line "
                f"{sentence.line} {sentence.label!r}; write each label in one way"
            )
    if not 2 <= len(first) <= MAX_CLASSES:
        raise ValueError(
            f"{table}: the labels show {len(first)} class(es); give 2 to {MAX_CLASSES}"
        )
    return sorted(sentence.label for sentence in first.values())


def _digest(sentences: Sequence[Sentence]) -> str:
    digest = hashlib.sha256()
    for own in sentences:
        digest.update(ascii((own.label, [(p.word, p.substitutes) for p in own.places])).encode())
    return digest.hexdigest()
