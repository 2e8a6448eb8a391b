"""Turns what a command raises into one line and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@contextmanager
def exit_status(interrupted: str = "interrupted") -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError, ChildProcessError, MemoryError) as error:
        print("error:", *(str(error) or type(error).__name__).split(), file=sys.stderr)
        raise typer.Exit(BAD_INPUT if isinstance(error, ValueError) else FAILED) from None
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
