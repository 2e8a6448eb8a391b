"""The files and the columns that hold the sentences and their substitutes."""

from dataclasses import dataclass
from pathlib import Path

from crosscheck.data.reading import Reading
from crosscheck.data.sentences import Sentence, read_sentences, read_synonyms


@dataclass(frozen=True)
class Corpus:
    table: Path
    synonyms: Path | None = None
    text: str = "text"
    label: str = "label"
    encoding: str | None = None

    def read(self, longest: int) -> list[Sentence]:
        synonyms = read_synonyms(self.synonyms, self.encoding) if self.synonyms else {}
        reading = Reading(self.label, columns=(self.text,), encoding=self.encoding)
        return read_sentences(self.table, reading, synonyms, longest)

    def require_substitutes(self, sentences: list[Sentence]) -> None:
        """Without any, every correct sentence would be certified, and that would say nothing."""
        if not any(place.substitutes for sentence in sentences for place in sentence.places):
            raise ValueError(
                f"no word of {self.table} has a substitute; give --synonyms a list that has some "
                "of its words, or write them into the text as {good|fine|nice}"
            )
