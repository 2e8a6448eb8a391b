"""The entry points: a query from a file, or from text."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from crosscheck.vnnlib.comparisons import Comparisons
from crosscheck.vnnlib.declarations import Declarations
from crosscheck.vnnlib.formula import Disjuncts, conjoined, disjuncts
from crosscheck.vnnlib.query import Query
from crosscheck.vnnlib.regions import query_of
from crosscheck.vnnlib.syntax import Form, QueryError, Stretch, Word, commands, shown

MAX_BYTES = 256 << 20  # unpacked


def read_query(path: Path, as_real: bool = False) -> Query:
    """A .vnnlib or .vnnlib.gz file. Raises ValueError, with the line and the remedy."""
    try:
        return parse_query(_text(path), as_real)
    except QueryError as error:
        raise ValueError(f"{path}, {error}") from None


def _text(path: Path) -> str:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError(f"{path} is cut short or is not gzipped; download it again") from None
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror}); give a .vnnlib file") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} has more than {MAX_BYTES >> 20} MiB of text; split the query")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text; save it as UTF-8, or end its name in .gz if it is gzipped"
        ) from None


def parse_query(text: str, as_real: bool = False) -> Query:
    """`as_real` reads tensors of floating-point types as real."""
    names, table, line = Declarations(as_real), Comparisons(), 1
    shared: list[range] = []
    alternatives: Disjuncts = [()]
    for line, found in _assertions(commands(text), names, table):
        if len(found) == 1:
            shared += found[0]
        else:
            alternatives = found if alternatives == [()] else conjoined(line, [alternatives, found])
    networks = names.networks()
    del names, text  # These take most of the memory so far.
    return query_of(networks, table, shared, alternatives, line)


def _assertions(
    forms: Iterator[Form | Stretch], names: Declarations, table: Comparisons
) -> Iterator[tuple[int, Disjuncts]]:
    """Each with its line. The declarations on the way go to `names`."""
    for form in forms:
        line = form.line
        match form:
            case Stretch() if (text := form.text).startswith("(declare"):
                if not names.declare_in_bulk(form):
                    yield from _assertions(form.forms(), names, table)
            case Stretch():
                if (places := table.add_in_bulk(text, names.variables)) is None:
                    yield from _assertions(form.forms(), names, table)
                else:
                    yield line + text.count("\n", 0, text.rfind("(assert")), [(places,)]
            case Form(_, "assert", [condition]):
                yield line, disjuncts(condition, names, table)
            case Form(_, "declare-const", _):
                names.declare_const(form)
            case Form(_, "declare-network", _):
                names.declare_network(form)
            case Form(_, "vnnlib-version", [Word(_, "<1.0>" | "<2.0>" | "<2.1>")]):
                pass
            case Form(_, "vnnlib-version", _):
                raise QueryError(line, "this 'vnnlib-version' is not supported; write <2.0>")
            case Form(_, "assert", _):
                raise QueryError(line, "'assert' takes one condition; join several with 'and'")
            case _:
                raise QueryError(line, f"the command {shown(form)} is not supported; remove it")
