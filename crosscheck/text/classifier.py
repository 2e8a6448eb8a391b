"""A table of embeddings, the network that follows it, and the words and labels that they know."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fastdual
from crosscheck.data.labels import class_numbers
from crosscheck.data.reading import Stored
from crosscheck.data.sentences import Sentence
from crosscheck.text.recipe import TextRecipe
from crosscheck.train.checkpoint import CHECKPOINT, load_checkpoint
from fastdual.models import FourierTransformer, Transformer
from fastdual.regions import Substitutions

VERSION = 1  # of the networks and of how text becomes ids, which a checkpoint does not hold
UNKNOWN = 0  # the id of every word outside the vocabulary; its embedding stays 0
ABSENT = -1  # fills up a word's substitutes
# Embeddings start near 0, so that a word that training seldom meets says little.
FIRST_DEVIATION = 0.002
SENTENCES_AT_ONCE = 256


class BagOfWords(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.mean(1))


class TextClassifier(nn.Module):
    """It takes sentences of one length at a time, so it needs no padding."""

    def __init__(self, recipe: TextRecipe, words: Sequence[str], classes: Sequence[str]) -> None:
        super().__init__()
        self.recipe, self.words, self.classes = recipe, list(words), list(classes)
        self._ids = {word: number for number, word in enumerate(words, start=UNKNOWN + 1)}
        self._ids[""] = ABSENT
        table = FIRST_DEVIATION * torch.randn(1 + len(words), recipe.width)
        table[UNKNOWN] = 0
        self.table = nn.Parameter(table)
        self.body = _body(recipe, len(classes))

    @staticmethod
    def load(folder: Path) -> "TextClassifier":
        """As the last finished epoch of `dualcheck train-text` left it."""
        path, remedy = folder / CHECKPOINT, "give the --out folder of dualcheck train-text"
        checkpoint = load_checkpoint(path, {}, remedy)
        if checkpoint is None or "text_version" not in checkpoint.settings:
            raise ValueError(f"{folder} holds no text classifier; {remedy}")
        settings = checkpoint.settings
        if settings["text_version"] != VERSION:
            raise ValueError(
                f"{path} has a text classifier of version {settings['text_version']}, and this "
                f"dualcheck reads version {VERSION}; upgrade dualcheck"
            )
        try:
            shape = {key: settings[key] for key in ("architecture", "width", "max_words")}
            model = TextClassifier(TextRecipe(**shape), settings["words"], settings["classes"])
            model.load_state_dict(checkpoint.weights)
        except (KeyError, TypeError, RuntimeError):
            raise ValueError(f"the weights in {path} do not fit its settings; {remedy}") from None
        return model.eval()

    @property
    def embeddings(self) -> Tensor:
        """Scaled as in Vaswani et al. (2017). A word gets few steps, so they must be long."""
        return self.table * math.sqrt(self.recipe.width)

    def forward(self, encoded: list[Tensor]) -> Tensor:
        return self.body(F.embedding(torch.stack([own[0] for own in encoded]), self.embeddings))

    def encoded(self, sentence: Sentence) -> Tensor:
        """(options, words) of ids: the words themselves, then their substitutes, then `ABSENT`."""
        options = zip_longest(*((p.word, *p.substitutes) for p in sentence.places), fillvalue="")
        return torch.tensor([[self._ids.get(word, UNKNOWN) for word in row] for row in options])

    def region(self, encoded: list[Tensor], budget: int | None) -> Substitutions:
        """Its options are in the order of each place's substitutes."""
        ids = pad_sequence(encoded, batch_first=True, padding_value=ABSENT).mT
        budget = None if budget is None else min(budget, ids.shape[1])
        return fastdual.substitutions(self.embeddings, ids[..., 0], ids[..., 1:], budget)

    def labels(self, sentences: Sequence[Sentence]) -> Tensor:
        labels = np.array([own.label for own in sentences])
        stored = Stored(labels, labels, [own.line for own in sentences])
        every = np.arange(len(labels))
        return torch.from_numpy(class_numbers(stored, every, len(self.classes), self.classes, ()))

    @torch.no_grad()
    def predictions(self, sentences: Sequence[Sentence]) -> Tensor:
        found = torch.empty(len(sentences), dtype=torch.long)
        for chosen in by_length(sentences, range(len(sentences)), SENTENCES_AT_ONCE):
            found[chosen] = self([self.encoded(sentences[i]) for i in chosen]).argmax(1)
        return found


def by_length(sentences: Sequence[Sentence], order: Iterable[int], most: int) -> list[list[int]]:
    """These positions, in batches of at most `most` whose sentences have one length."""
    groups = defaultdict(list)
    for position in order:
        groups[len(sentences[position].places)].append(position)
    return [own[i : i + most] for own in groups.values() for i in range(0, len(own), most)]


def shrunk(region: Substitutions, share: float) -> Substitutions:
    """Each substitute, moved to this share of its distance from its word."""
    return replace(region, options=region.x[:, :, None].lerp(region.options, share))


def _body(recipe: TextRecipe, classes: int) -> nn.Module:
    sizes = recipe.max_words, recipe.width, classes
    match recipe.architecture:
        case "bag-of-words":
            return BagOfWords(recipe.width, classes)
        case "transformer":
            return Transformer(*sizes, heads=1, norm="none")
        case "fourier-transformer":
            return FourierTransformer(*sizes, gain=0.1, norm="none")
    raise ValueError(f"there is no text architecture {recipe.architecture!r}; upgrade dualcheck")
