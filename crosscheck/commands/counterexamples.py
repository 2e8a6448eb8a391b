"""The files of `--counterexamples`."""

from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from crosscheck.commands.example_files import ExampleFiles


class CounterexampleFolder(ExampleFiles):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, ".npz")

    def write(self, example: int, point: NDArray, label: int | None) -> None:
        """Save a data set of one example, which `--data` reads. A query's point has no label."""
        file = BytesIO()
        if label is None:
            np.savez(file, x=point[None])
        else:
            np.savez(file, x=point[None], y=[label])
        self.save(example, file.getvalue())
