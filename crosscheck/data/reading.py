"""What the user says about a data file, and what a reader finds in it. It needs no numpy."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.typing import NDArray

KINDS = "an .npz with x and y, an .npy, a .csv table, or a folder of MNIST IDX files"
NAMES_SHOWN = 12


@dataclass(frozen=True)
class Reading:
    """Each field is the option with that name."""

    label: str | None = None  # a table's column, or the labels' file beside an .npy
    classes: tuple[str, ...] = ()  # the labels, in the order of the network's outputs
    columns: tuple[str, ...] = ()  # a table's columns, in the order of the network's inputs
    encoding: str | None = None
    channels_last: bool = False

    @staticmethod
    def of(
        label: str | None,
        classes: str | None,
        columns: str | None,
        encoding: str | None,
        channels_last: bool,
    ) -> Reading:
        """From the command line, where a list is written as a line of CSV."""
        return Reading(label, _names(classes), _names(columns), encoding, channels_last)


AS_SAVED = Reading()


@dataclass(frozen=True, eq=False)
class Stored:
    """The examples and the labels as a file has them."""

    x: NDArray
    y: NDArray | None
    lines: Sequence[int] = ()  # in a table, the line of each example
    notes: tuple[str, ...] = ()

    def place(self, example: int) -> str:
        return f"line {self.lines[example]}" if self.lines else f"example {example}"


def listed(names: Sequence[object]) -> str:
    """For a message. A long list loses its middle."""
    shown = [repr(name) for name in names]
    if len(shown) > NAMES_SHOWN:
        shown[NAMES_SHOWN - 2 : -1] = ["..."]
    return ", ".join(shown)


def _names(text: str | None) -> tuple[str, ...]:
    rows = csv.reader((text or "").splitlines(), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row)
