"""The error and loss curves of one run, or of several side by side."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

Log = Sequence[Mapping[str, Any]]

BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"
ERRORS = {"certified_error": BLUE, "attacked_error": ORANGE, "clean_error": GREEN}
LOSSES = {"robust_loss": BLUE, "clean_loss": GREEN}


def curves_png(logs: Mapping[str, Log]) -> bytes:
    """A column for each titled log, with the errors above the losses."""
    figure = Figure(figsize=(1 + 4.5 * len(logs), 6), layout="constrained")
    grid = figure.subplots(2, len(logs), sharex="col", sharey="row", squeeze=False)
    for (errors, losses), (title, log) in zip(grid.T, logs.items(), strict=True):
        epochs = [entry["epoch"] for entry in log]
        for axes, series, unit in ((errors, ERRORS, 100), (losses, LOSSES, 1)):
            for key, colour in series.items():
                values = [math.nan if entry[key] is None else unit * entry[key] for entry in log]
                axes.plot(epochs, values, ".-", color=colour, label=key.partition("_")[0])
            axes.grid(alpha=0.3)
        errors.set_title(title, parse_math=False)
        losses.set_xlabel("epoch")
        losses.xaxis.set_major_locator(MaxNLocator(integer=True))
    # Logarithmic, but with room for a zero.
    grid[0, 0].set_yscale("symlog", linthresh=1, linscale=0.5)
    grid[0, 0].set(ylim=(0, 120), yticks=[0, 1, 2, 5, 10, 20, 50, 100], ylabel="error, %")
    grid[1, 0].set_yscale("symlog", linthresh=0.01, linscale=0.3)
    grid[1, 0].set(ylim=(0, None), ylabel="cross-entropy")
    for axes in grid[:, -1]:
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.legend()
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
