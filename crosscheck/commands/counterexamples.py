"""The files of `--counterexamples`."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosscheck.commands.example_files import ExampleFiles


class CounterexampleFolder(ExampleFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, ".npz")

    def write(self, example: int, point: NDArray, label: int | None) -> None:
        """As a data set of one example, which `--data` reads. That of a query has no label."""
        arrays: dict[str, Any] = (
            {"x": point[None]} if label is None else {"x": point[None], "y": [label]}
        )
        np.savez(file := BytesIO(), **arrays)
        self.save(example, file.getvalue())
