"""Files that a command writes besides its result."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class Evidence:
    """The folders that get a file for each example that is broken, or proved."""

    counterexamples: Path | None = None
    certificates: Path | None = None


NO_EVIDENCE = Evidence()


def make_folder(folder: Path) -> None:
    """Fails before the work starts, if the folder cannot take files."""
    with _explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@contextmanager
def write_file(path: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all."""
    with _explaining_failure(path):
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as file:
                yield file
            return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        with _explaining_failure(path):
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error.strerror}); give a writable path") from None
