"""Reads a CSV table: a line of names, and then one example on each line.

Whatever could be read in two ways is refused, with its line.
"""

import csv
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crosscheck.common.limits import MAX_TABLE_BYTES
from crosscheck.data.reading import Reading, Stored, listed

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

# Commas come last, since they also occur in the names and numbers of the other kinds.
_SEPARATORS = "\t;,"
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_WHOLE_NUMBERS = re.compile(r"\d{1,18}(?: \d{1,18})*", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TRUTHS = {"false": 0.0, "true": 1.0}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
# pandas gives such a name to a column that had none, when it reads a table.
_NO_NAME = re.compile(r"|Unnamed: [\d.]+")
_NO_EXAMPLES = "holds no examples; save at least one below the columns' names"


def read_table(path: Path, reading: Reading, labelled: bool) -> Stored:
    text = read_text(path, reading.encoding)
    separator = _separator(text)
    rows = _rows(text, separator)
    header = _Header.of(*next(rows, (1, [])), reading, labelled)
    numbers = _Numbers(header.names)
    lines, examples, labels = [], [], []
    for line, cells in rows:
        header.require_fit(line, cells)
        lines.append(line)
        examples.append(numbers.read(line, cells, header.inputs))
        if labelled and header.label is not None:
            labels.append(_label(line, cells[header.label], reading))
    if not lines:
        raise ValueError(_NO_EXAMPLES)
    if cells[0].casefold() in _SUMMARIES and cells[0] not in reading.classes:
        raise ValueError(f"line {line} starts with {cells[0]!r}, so it is no example; delete it")
    numbers.require_one_meaning(separator)
    values = [number_of(label) for label in labels]
    y = np.array(labels if None in values else values) if labelled else None
    return Stored(np.array(examples), y, lines, () if reading.columns else (header.note(),))


def read_labelled_cells(path: Path, reading: Reading) -> Iterator[tuple[int, list[str], str]]:
    """Each example's line, its cells in `reading.columns` as text, and its label."""
    rows = read_rows(path, reading.encoding)
    header = _Header.of(*next(rows, (1, [])), reading, labelled=True)
    assert header.label is not None
    line = None
    for line, cells in rows:
        header.require_fit(line, cells)
        yield line, [cells[i] for i in header.inputs], _label(line, cells[header.label], reading)
    if line is None:
        raise ValueError(_NO_EXAMPLES)


def read_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    text = read_text(path, encoding)
    return _rows(text, _separator(text))


def number_of(cell: str) -> float | None:
    """A point and a comma are both taken as the decimal mark. None if it is no finite number."""
    if not _NUMBER.fullmatch(cell):
        return _TRUTHS.get(cell.lower())
    number = float(cell.replace(",", "."))
    return number if math.isfinite(number) else None


def read_text(path: Path, encoding: str | None) -> str:
    """With every line ended by a line feed."""
    remedy = "save it as UTF-8, or give --encoding, such as utf-16 or cp1252"
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError(
                f"is larger than {MAX_TABLE_BYTES >> 20} MiB, the limit for a table; "
                "save it with numpy.savez(path, x=examples, y=labels)"
            )
        text = path.read_text(encoding or "utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); give a readable file") from None
    except LookupError:
        raise ValueError(f"there is no encoding {encoding!r}; {remedy}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding} text; {remedy}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a zero byte, which text does not; {remedy}")
    return text


def _separator(text: str) -> str:
    """The one that the line of names has outside its quotes."""
    lines = re.sub(r'"[^"]*"', "name", text[: 1 << 16]).split("\n")
    names = next(filter(str.strip, lines), "")
    return next((separator for separator in _SEPARATORS if separator in names), ",")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error}); check its quotes") from None


def _label(line: int, cell: str, reading: Reading) -> str:
    if cell.casefold() in _MISSING and cell not in reading.classes:
        raise ValueError(f"line {line} has no label, only {cell!r}; fill it in, or delete the line")
    return cell


@dataclass(frozen=True)
class _Header:
    """The columns' names, and what each column is for, by its position."""

    line: int
    names: list[str]
    inputs: list[int]
    label: int | None
    unnamed: list[int]  # these may hold nothing, except that the first column may name the rows

    @staticmethod
    def of(line: int, names: list[str], reading: Reading, labelled: bool) -> "_Header":
        if not names:
            raise ValueError("is empty; save a line of names, and then one line for each example")
        asked = [*reading.columns, *([] if reading.label is None else [reading.label])]
        _require_names(line, names, asked)
        if labelled and reading.label is None:
            raise ValueError(f"has the columns {listed(names)}; name the labels' one with --label")
        found = [_position(line, names, name) for name in asked]
        if len(set(found)) < len(found):
            raise ValueError("a column is named twice in --columns and --label; name each once")
        label = None if reading.label is None else found.pop()
        if reading.columns:
            return _Header(line, names, found, label, [])
        unnamed = [i for i, name in enumerate(names) if _NO_NAME.fullmatch(name)]
        inputs = sorted(set(range(len(names))) - {label, *unnamed})
        if not inputs:
            raise ValueError(f"line {line} names no column of inputs; save them beside the labels")
        last = {name: i for i, name in enumerate(names)}
        for column in inputs:
            if last[names[column]] != column:
                raise ValueError(f"line {line} has {names[column]!r} twice; rename one of them")
        return _Header(line, names, inputs, label, unnamed)

    def require_fit(self, line: int, cells: list[str]) -> None:
        if len(cells) != len(self.names):
            raise ValueError(
                f"line {line} has {len(cells)} cell(s), but the names on line {self.line} are "
                f"{len(self.names)}; start with one line that names every column, and put quotes "
                "around a cell that holds the separator"
            )
        for column in self.unnamed:
            names_the_row = column == 0 and (number_of(cells[0]) or 0.0).is_integer()
            if cells[column] and not names_the_row:
                raise ValueError(
                    f"line {line} has {cells[column]!r} in column {column + 1}, which has no name "
                    f"on line {self.line}; start with one line that names every column"
                )

    def note(self) -> str:
        inputs = listed([self.names[column] for column in self.inputs])
        skipped = "; the first column is taken as row names" if 0 in self.unnamed else ""
        return f"the inputs are the columns {inputs}, in that order{skipped}; --columns sets others"


def _require_names(line: int, names: list[str], asked: list[str]) -> None:
    """Refuses a first line that may be an example. A name may be a number if that is ruled out."""
    numbers = [name for name in names if number_of(name) is not None]
    folded = {name.casefold() for name in names}
    has_a_word = any(number_of(name) is None and name.casefold() in folded for name in asked)
    numbered_by_pandas = names == ["", *map(str, range(len(names) - 1))]
    if numbers and not has_a_word and not numbered_by_pandas:
        raise ValueError(
            f"line {line} has the number {numbers[0]!r} where the columns' names belong; "
            "start with a line of names, or name the labels' column with --label"
        )


def _position(line: int, names: list[str], wanted: str) -> int:
    """Letter case counts only where it tells two columns apart."""
    found = [i for i, name in enumerate(names) if name == wanted]
    found = found or [i for i, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if len(found) > 1:
        raise ValueError(f"line {line} has {wanted!r} twice; rename one of them")
    if not found:
        raise ValueError(
            f"line {line} has no column {wanted!r}, only {listed(names)}; "
            "give one of these, or delete what stands above the columns' names"
        )
    return found[0]


@dataclass
class _Numbers:
    """Reads the inputs, and keeps what they show of the table's decimal mark."""

    names: list[str]
    first_with: dict[str, str] = field(default_factory=dict)  # a cell's place, for "." and ","
    is_decimal: bool = False  # whether some cell's mark cannot be one between thousands

    def read(self, line: int, cells: list[str], columns: list[int]) -> NDArray[np.float64]:
        chosen = [cells[column] for column in columns]
        joined = " ".join(chosen)
        # A row of pixels is checked as a whole, which is several times as fast.
        if _WHOLE_NUMBERS.fullmatch(joined) and joined.count(" ") < len(chosen):
            return np.array(chosen, np.float64)
        return np.array([self._number(line, cells[column], column) for column in columns])

    def require_one_meaning(self, separator: str) -> None:
        """1,234 and 1.234 can each be a fraction or a whole number."""
        remedy = "save it with commas between columns, decimal points and no thousands separators"
        if len(self.first_with) > 1:
            raise ValueError(f"{', but '.join(self.first_with.values())}; {remedy}")
        for mark, place in self.first_with.items():
            if not self.is_decimal and (separator, mark) != (",", "."):
                raise ValueError(f"{place}, where {mark!r} may mark thousands; {remedy}")

    def _number(self, line: int, cell: str, column: int) -> float:
        number = number_of(cell)
        if number is None:
            problem = "is not a plain number; write it without units, % or thousands separators"
            if cell.casefold() in _MISSING:
                problem = "is a missing value; fill it in, or delete the line"
            elif not any(map(str.isdigit, cell)):
                problem = "is not a number; mend it, or choose the inputs with --columns"
            raise ValueError(f"{self._place(line, cell, column)}, which {problem}")
        for mark in ".,":
            if mark in cell:
                if mark not in self.first_with:
                    self.first_with[mark] = self._place(line, cell, column)
                self.is_decimal = self.is_decimal or not _THOUSANDS.fullmatch(cell)
        return number

    def _place(self, line: int, cell: str, column: int) -> str:
        return f"line {line} has {cell[:40]!r} in the column {self.names[column]!r}"
