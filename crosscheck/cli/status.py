"""Turns what a command raises into one line and an exit status."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from crosscheck.common.terminal import flush_output, tell

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


@contextmanager
def exit_status(interrupted: str = "interrupted") -> Iterator[None]:
    try:
        try:
            yield
        finally:
            flush_output()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.exit(FAILED)
    except (ValueError, ArithmeticError, OSError, MemoryError) as error:
        tell(" ".join(["error:", *(str(error) or type(error).__name__).split()]))
        sys.exit(BAD_INPUT if isinstance(error, ValueError) else FAILED)
    except KeyboardInterrupt:
        tell(interrupted)
        sys.exit(INTERRUPTED)
