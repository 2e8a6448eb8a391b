"""Writing so that a kill at any moment leaves the old file or the new one, and never a part."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import portalocker


def write_atomically(path: Path, content: bytes) -> None:
    """The caller holds the folder's lock, so one name does for the part, and none pile up."""
    part = path.with_name(f"{path.name}.part")
    with _explaining_failure(path):
        with part.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The lock goes when its process does."""
    with ExitStack() as stack:
        with _explaining_failure(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / ".lock").open("ab"))
        try:
            portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        except portalocker.LockException:
            raise ValueError(
                f"another run is writing to {folder}; wait for it, or give another folder"
            ) from None
        yield


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"{path} cannot be written ({error.strerror}); give a writable folder with room in it"
        ) from None
