"""A study as tidy CSV tables: one observation in each row, and one variable in each column."""

import csv
import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from crosscheck.common.outputs import write_bytes
from crosscheck.common.terminal import printable
from crosscheck.studies.result import StudyResults

FORMAT_VERSION = 1
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_SIGNS = ("=", "+", "-", "@")

Row = dict[str, object]


def write_csv(path: Path, study: StudyResults, table: str) -> None:
    tables = {"bounds": _bounds, "parts": _parts}
    if table not in tables:
        raise ValueError(f"table is {table!r}; choose 'bounds' or 'parts'")
    rows = [{**row, "version": FORMAT_VERSION} for row in tables[table](study)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(map(_cell, row.values()) for row in rows)
    write_bytes(path, text.getvalue().encode())


def _bounds(study: StudyResults) -> Iterator[Row]:
    """One row for each ε, example, objective and policy."""
    for trial in study.trials:
        for place in np.ndindex(trial.lp.shape):
            for policy, outcome in trial.policies.items():
                yield {
                    "eps": trial.eps,
                    "example": study.examples[place[0]],
                    "objective": place[1],
                    "policy": policy,
                    "lower": outcome.lower[place],
                    "lp": trial.lp[place],
                    "attack": trial.attack[place],
                    "gap": outcome.gap[place],
                    "unsound": int(outcome.unsound[place]),
                    "seconds": outcome.seconds / outcome.lower.size,
                }


def _parts(study: StudyResults) -> Iterator[Row]:
    """One row for each ε, example, objective, gap and layer."""
    for trial in study.trials:
        below = [("alpha", policy, outcome) for policy, outcome in trial.policies.items()]
        above = [(source, None, gap) for source, gap in trial.above_lp.items()]
        for place in np.ndindex(trial.lp.shape):
            for source, policy, gap in (*below, *above):
                for layer, part in gap.parts.items():
                    yield {
                        "eps": trial.eps,
                        "example": study.examples[place[0]],
                        "objective": place[1],
                        "source": source,
                        "policy": policy,
                        "layer": layer,
                        "kind": gap.kinds[layer],
                        "part": part[place],
                    }


def _cell(value: object) -> object:
    """A missing number is an empty cell, and a user's text stays text."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if not isinstance(value, str):
        return value
    # Where lists are written with semicolons, a spreadsheet starts a new cell after each.
    pieces = printable(value).split(";")
    return ";".join(
        "'" + one if one.lstrip(' "').startswith(FORMULA_SIGNS) else one for one in pieces
    )
