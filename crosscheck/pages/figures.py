"""What all plots share. Figures are made without pyplot, so no global state is touched."""

import io
import math
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from crosscheck.common.terminal import printable

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#333333")
MARKERS = "osD^vP"
WIDTH = 9.0  # inches: the width of the page
COLUMNS = 3
# The key under which each format would record the time, so that two runs would differ.
FORMATS = {"pdf": "CreationDate", "svg": "Date"}


def panels(count: int, height: float = 3.0, **shared: Any) -> tuple[Figure, list[Axes]]:
    """A grid of `count` axes, each `height` inches high."""
    columns = 2 if count == 4 else min(count, COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH if count > 1 else 7.0, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[count:]:
        axes.remove()
    return figure, grid[:count]


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def line_style(position: int) -> dict[str, Any]:
    return {"color": colour(position), "marker": MARKERS[position % len(MARKERS)], "markersize": 4}


def literal(text: str) -> str:
    """A user's text, which matplotlib would read as a formula between two dollar signs."""
    # Its warning about a missing glyph would take a control character to the terminal.
    return printable(text).replace("$", r"\$")


def legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    # As many columns as fit across the figure, at about eleven characters an inch.
    columns = max(1, int(11 * figure.get_figwidth() / (max(map(len, handles)) + 6)))
    # Further rows make the figure taller, so that they take no room from the plots.
    figure.set_figheight(figure.get_figheight() + 0.2 * ((len(handles) - 1) // columns))
    blanks = ["-"] * len(handles)
    box = figure.legend(
        handles.values(), blanks, loc="outside lower center", ncols=columns, frameon=False
    )
    # Set afterwards, since a legend drops the labels that start with an underscore.
    for text, label in zip(box.get_texts(), handles, strict=True):
        text.set_text(literal(label))


def rendered(figure: Figure, format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=format, metadata={FORMATS[format]: None}, dpi=150)
    return file.getvalue()
