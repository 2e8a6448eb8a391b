"""Reads sentences with their labels, and the words that may replace theirs."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from crosscheck.common.limits import MAX_SUBSTITUTES
from crosscheck.data.reading import Reading
from crosscheck.data.tables import read_labelled_cells, read_rows, read_text

Synonyms = Mapping[str, Sequence[str]]

_CHOICE = re.compile(r"\{([^{}|]*(?:\|[^{}|]*)+)\}")
_UNCLOSED = re.compile(r"\{[^{}|]*\|[^{}]*")
# On the kinds of `_kind`: a word, which a joiner does not end, or a run of other signs.
_WORD = re.compile(r"w+(?:jw+)*|[js]+")


@dataclass(frozen=True)
class Place:
    """A word of a sentence, and where the text has it."""

    start: int
    end: int
    word: str
    substitutes: tuple[str, ...]


@dataclass(frozen=True)
class Sentence:
    line: int
    text: str
    label: str
    places: tuple[Place, ...]

    @staticmethod
    def of(line: int, cell: str, label: str, synonyms: Synonyms) -> "Sentence":
        """{good|fine|nice} in the cell is the word good, with those substitutes and no others."""
        text, places = "", []
        for number, part in enumerate(_CHOICE.split(cell)):
            own = None
            if number % 2:
                choices = [choice.strip() for choice in part.split("|")]
                part, own = choices[0], [_one_word(choice) for choice in choices]
            elif unclosed := _UNCLOSED.search(part):
                raise ValueError(f"{unclosed[0][:40]!r} has no closing brace; add one")
            for start, end in _spans(part):
                word = _folded(part[start:end])
                others = dict.fromkeys(own or synonyms.get(word, ()))
                others.pop(word, None)
                if len(others) > MAX_SUBSTITUTES:
                    raise ValueError(
                        f"{word!r} has {len(others)} substitutes; give at most {MAX_SUBSTITUTES}"
                    )
                places.append(Place(len(text) + start, len(text) + end, word, tuple(others)))
            text += part
        if not places:
            raise ValueError("there is no text; fill it in, or delete the line")
        if [(place.start, place.end) for place in places] != _spans(text):
            raise ValueError("braces hold only a part of a word; put them around the whole of it")
        return Sentence(line, text, label, tuple(places))

    def rewritten(self, changes: Mapping[int, str]) -> str:
        """The text with other words at these positions."""
        text = self.text
        words = [changes.get(i, place.word) for i, place in enumerate(self.places)]
        for position in sorted(changes, reverse=True):
            place = self.places[position]
            text = text[: place.start] + changes[position] + text[place.end :]
        # A sign in place of a word, or the reverse, could run together with its neighbour.
        reads_back = [_folded(text[start:end]) for start, end in _spans(text)] == words
        return text if reads_back else " ".join(words)


def read_sentences(
    path: Path, reading: Reading, synonyms: Synonyms, longest: int
) -> list[Sentence]:
    """`reading.columns` names the one column of text. A sentence has at most `longest` words."""
    sentences = []
    try:
        for line, (cell,), label in read_labelled_cells(path, reading):
            try:
                sentences.append(Sentence.of(line, cell, label, synonyms))
            except ValueError as error:
                raise ValueError(f"on line {line}, {error}") from None
            if (count := len(sentences[-1].places)) > longest:
                raise ValueError(
                    f"line {line} has {count} words and signs, and the classifier takes {longest}; "
                    "shorten it, or train with a larger --max-words"
                )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return sentences


def read_synonyms(path: Path, encoding: str | None) -> Synonyms:
    """A JSON object of lists, or lines that each hold a word and then its substitutes."""
    synonyms: dict[str, list[str]] = {}
    entries = _json_entries if path.suffix.lower() == ".json" else _table_entries
    try:
        for where, words in entries(path, encoding):
            try:
                word, *others = map(_one_word, words)
            except ValueError as error:
                raise ValueError(f"{where}, {error}") from None
            synonyms.setdefault(word, []).extend(others)
        if not any(synonyms.values()):
            raise ValueError("holds no substitutes; write lines such as good,fine,nice")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return synonyms


def is_word(text: str) -> bool:
    return _spans(text) == [(0, len(text))]


def _table_entries(path: Path, encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    for line, (word, *others) in read_rows(path, encoding):
        yield f"on line {line}", [word, *filter(None, others)]


def _json_entries(path: Path, encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    remedy = 'write it as {"good": ["fine", "nice"]}'
    try:
        # As pairs, so that a word that stands twice keeps both of its lists.
        pairs = json.loads(read_text(path, encoding), object_pairs_hook=tuple)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error}); {remedy}") from None
    if not isinstance(pairs, tuple):
        raise ValueError(f"is no JSON object; {remedy}")
    for word, others in pairs:
        if not (isinstance(others, list) and all(isinstance(other, str) for other in others)):
            raise ValueError(f"{word[:40]!r} has no list of words; {remedy}")
        yield f"under {word[:40]!r}", [word.strip(), *map(str.strip, others)]


def _one_word(text: str) -> str:
    if not is_word(text):
        raise ValueError(
            f"{text[:40]!r} is not one word; a substitution puts one word in place of another"
        )
    return _folded(text)


def _spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD.finditer("".join(map(_kind, text)))]


def _kind(character: str) -> str:
    """Part of a word, a joiner, a space or another sign. Python's \\w would leave out accents."""
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return "w"
    if character in "'’-":
        return "j"
    return " " if category[0] == "Z" or category in ("Cc", "Cf") else "s"


def _folded(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower()).replace("’", "'")
