"""A folder with files by example, in which a run loses nothing that an earlier one saved."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crosscheck.common.outputs import make_folder, write_bytes
from crosscheck.common.terminal import note


class ExampleFiles:
    """Example 7 gets 7.json, or else the first of 7-2.json, 7-3.json and so on that is free."""

    def __init__(self, folder: Path, suffix: str) -> None:
        make_folder(folder)
        self._folder, self._suffix = folder, suffix
        self._beside: list[Path] = []

    def saved(self, example: int) -> Iterator[tuple[Path, bytes]]:
        for path in self._paths(example):
            if not path.exists():
                return
            with suppress(OSError):
                yield path, path.read_bytes()

    def save(self, example: int, content: bytes) -> None:
        """An earlier file is replaced only if it holds this content, or the start of it."""
        path = next((path for path, old in self.saved(example) if content.startswith(old)), None)
        if path is None:
            path = next(path for path in self._paths(example) if not path.exists())
            if path.stem != str(example):
                self._beside.append(path)
        write_bytes(path, content)

    def note_kept(self) -> None:
        if self._beside:
            note(
                f"{len(self._beside)} example(s) already had other files, which are kept; "
                f"the new ones are beside them, as {self._beside[0]}"
            )

    def _paths(self, example: int) -> Iterator[Path]:
        yield self._folder / f"{example}{self._suffix}"
        yield from (self._folder / f"{example}-{number}{self._suffix}" for number in count(2))


class CounterexampleFolder(ExampleFiles):
    def __init__(self, folder: Path, classes: Sequence[int | str] = ()) -> None:
        super().__init__(folder, ".npz")
        self._classes = classes

    def write(self, example: int, point: NDArray, label: int | None) -> None:
        """Save a data set of one example, which `--data` reads. A query's point has no label."""
        file = BytesIO()
        if label is None:
            np.savez(file, x=point[None])
        else:
            np.savez(file, x=point[None], y=[self._classes[label] if self._classes else label])
        self.save(example, file.getvalue())
