"""Writes and locks the files that a command leaves besides its result."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import portalocker


@dataclass(frozen=True)
class Evidence:
    """The folders that get a file for each example that is broken, or proved."""

    counterexamples: Path | None = None
    certificates: Path | None = None


def make_folder(folder: Path) -> None:
    """Fails before the work starts, if the folder cannot take files."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def write_bytes(path: Path, content: bytes) -> None:
    """The file appears whole or not at all, even if the process is killed."""
    with writing_to(path):
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_bytes(content)
            return
        path = path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                flush_to_disk(file)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def locked_file(path: Path, remedy: str) -> Iterator[BinaryIO]:
    """Open a file to read and append, and keep other runs out. The lock ends with its process."""
    with writing_to(path):
        file = path.open("a+b")
    try:
        try:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            raise ValueError(
                f"{path} is in use by another run; wait for that to end, or {remedy}"
            ) from None
        except portalocker.LockException as error:
            raise ValueError(f"cannot lock {path} ({error}); give a path on a local disk") from None
        yield file
    finally:
        with suppress(OSError):  # Closing repeats a failed write, which has been reported.
            file.close()


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    make_folder(folder)
    with locked_file(folder / ".lock", "give another folder"):
        yield


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns the system's error into one that names the path and the remedy."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot write {path} ({error.strerror}); give a writable path") from None
