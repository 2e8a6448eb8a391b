"""All that the commands print. Names in it come from users' files, and are shown as text."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

OVER_THE_REALS = "a verdict is about the network over the reals, not its floating-point execution"


def printable(text: str) -> str:
    """One line, with an escape such as \\x1b for each character that could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show(result: str, flush: bool = False) -> None:
    """Lines for standard output."""
    with _explaining_failure():
        print(*map(printable, result.split("\n")), sep="\n", flush=flush)


def flush_output() -> None:
    with _explaining_failure():
        print(end="", flush=True)


def tell(line: str) -> None:
    """One line for standard error. If that cannot be written, there is nowhere to say so."""
    try:
        print(printable(line), file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def note(remark: str) -> None:
    tell(f"note: {remark}")


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise
        raise OSError(
            f"cannot write standard output ({error.strerror}); make room, or send it elsewhere"
        ) from None


def _discard(stream: TextIO) -> None:
    """Otherwise Python tries the unwritten rest again at exit, and fails with its own status."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
