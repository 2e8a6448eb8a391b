"""The entry points: a query from a file, or from text."""

import gzip
import zlib
from pathlib import Path

from crosscheck.vnnlib.declarations import Declarations
from crosscheck.vnnlib.formula import Disjuncts, conjoined, disjuncts
from crosscheck.vnnlib.query import Atom, Query
from crosscheck.vnnlib.regions import regions_of
from crosscheck.vnnlib.syntax import Form, QueryError, Word, commands, shown

MAX_BYTES = 32 << 20  # unpacked


def read_query(path: Path, as_real: bool = False) -> Query:
    """A .vnnlib or .vnnlib.gz file. Raises ValueError, with the line and the remedy."""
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
        return parse_query(content.decode("utf-8-sig"), as_real)
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text; save it as UTF-8, or end its name in .gz if it is gzipped"
        ) from None
    except QueryError as error:
        raise ValueError(f"{path}, {error}") from None


def parse_query(text: str, as_real: bool = False) -> Query:
    """`as_real` reads tensors of floating-point types as real."""
    names, line = Declarations(as_real), 1
    shared: list[Atom] = []
    alternatives: Disjuncts = [()]
    for form in commands(text):
        line = form.line
        match form:
            case Form(_, "assert", [condition]):
                found = disjuncts(condition, names)
                if len(found) == 1:
                    shared += found[0]
                else:
                    alternatives = conjoined(line, [alternatives, found])
            case Form(_, "declare-const", _):
                names.declare_const(form)
            case Form(_, "declare-network", _):
                names.declare_network(form)
            case Form(_, "vnnlib-version", [Word(_, "<2.0>" | "<1.0>")]):
                pass
            case Form(_, "vnnlib-version", _):
                raise QueryError(line, "this 'vnnlib-version' is not supported; write <2.0>")
            case Form(_, "assert", _):
                raise QueryError(line, "'assert' takes one condition; join several with 'and'")
            case _:
                raise QueryError(line, f"the command {shown(form)} is not supported; remove it")
    inputs, outputs = names.tensors()
    regions = regions_of(shared, alternatives, inputs, outputs, line)
    return Query(names.network, inputs, outputs, regions)
