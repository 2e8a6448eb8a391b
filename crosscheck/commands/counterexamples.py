"""The files of `--counterexamples`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosscheck.commands.outputs import write_file


def save_counterexample(folder: Path, example: int, point: NDArray, label: int | None) -> None:
    """As a data set of one example, which `--data` reads. That of a query has no label."""
    arrays: dict[str, Any] = (
        {"x": point[None]} if label is None else {"x": point[None], "y": [label]}
    )
    with write_file(folder / f"{example}.npz") as file:
        np.savez(file, **arrays)
