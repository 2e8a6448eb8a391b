"""The plots of an α study."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from crosscheck.common.outputs import make_folder, write_bytes
from crosscheck.common.report import Array
from crosscheck.pages.figures import (
    COLOURS,
    FORMATS,
    colour,
    legend,
    line_style,
    literal,
    panels,
    rendered,
)
from crosscheck.studies.result import ALPHA_EDGES, Gap, StudyResults, Trial
from crosscheck.studies.tables import labelled_gaps

Figures = Mapping[str, Figure]

# Logarithmic axes draw smaller gaps here: they are below the solver's tolerance.
LEAST_GAP = 1e-8
OTHERS_COLOUR = "#c8c8c8"


def figures_of(study: StudyResults) -> Figures:
    """Every plot that has something to show, by name."""
    outcomes = [one for trial in study.trials for one in trial.policies.values()]
    plots = {
        gap_by_policy: True,
        gap_against_eps: len(study.trials) > 1,
        convergence: any(one.convergence for one in outcomes),
        gap_by_kind: True,
        gap_by_layer: True,
        optimal_alpha: bool(study.trials[0].optimal_alpha),
    }
    return {plot.__name__: plot(study) for plot, applies in plots.items() if applies}


def save_figures(study: StudyResults, folder: Path, format: str) -> list[Path]:
    if format not in FORMATS:
        raise ValueError(f"the figures' format is {format!r}; choose {' or '.join(FORMATS)}")
    make_folder(folder)
    files = {folder / f"{name}.{format}": figure for name, figure in figures_of(study).items()}
    for path, figure in files.items():
        write_bytes(path, rendered(figure, format))
    return list(files)


def gap_by_policy(study: StudyResults) -> Figure:
    figure, grid = _row_panels(study, study.policies)
    for axes, trial in zip(grid, study.trials, strict=True):
        for row, outcome in enumerate(trial.policies.values()):
            if (gaps := outcome.gap[np.isfinite(outcome.gap)]).size:
                least, low, median, high, most = _floored(np.percentile(gaps, range(0, 101, 25)))
                axes.plot([least, most], [row, row], color=colour(row), marker="|", lw=1)
                axes.plot([low, high], [row, row], color=colour(row), lw=9, solid_capstyle="butt")
                axes.plot(median, row, "o", color="white", markeredgecolor="black", markersize=5)
        axes.set_xlabel("LP − J")
    _log_scale(grid, "x")
    return figure


def gap_against_eps(study: StudyResults) -> Figure:
    trials = sorted(study.trials, key=lambda trial: trial.eps or 0)
    eps = [trial.eps or 0 for trial in trials]
    figure, (gap, log_gap, certified) = panels(3, 3.4)
    handles = {}
    for position, name in enumerate(study.policies):
        outcomes, style = [trial.policies[name] for trial in trials], line_style(position)
        means = np.array([one.statistics["mean"] for one in outcomes])
        (handles[name],) = gap.plot(eps, means, **style)
        log_gap.plot(eps, _floored(means), **style)
        certified.plot(eps, [one.certified.mean() for one in outcomes], **style)
    shares = [trial.lp_certified.mean() for trial in trials]
    (handles["LP"],) = certified.plot(eps, shares, "k--", marker="x")
    gap.set(xlabel="ε", ylabel="mean of LP − J")
    log_gap.set(xlabel="ε", ylabel="the same, logarithmic")
    _log_scale([log_gap], "y")
    certified.set(xlabel="ε", ylabel="certified", ylim=(-0.04, 1.04))
    certified.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in gap, log_gap, certified:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    legend(figure, handles)
    return figure


def convergence(study: StudyResults) -> Figure:
    figure, grid = panels(len(study.trials), 3.2, sharey=True)
    handles = {}
    for axes, trial in zip(grid, study.trials, strict=True):
        for position, (name, outcome) in enumerate(trial.policies.items()):
            if (curve := outcome.convergence) is not None:
                style = line_style(position)
                style["markevery"] = [-1]
                (handles[name],) = axes.plot(curve.steps, _floored(curve.below), **style)
                axes.plot(curve.steps, _floored(curve.above), linestyle=":", **style)
        axes.set(title=_title(trial), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    grid[0].set_ylabel("mean distance from the LP")
    _log_scale(grid, "y")
    handles["dual bound, below"] = Line2D([], [], color="grey")
    handles["feasible point, above"] = Line2D([], [], color="grey", linestyle=":")
    legend(figure, handles)
    return figure


def gap_by_kind(study: StudyResults) -> Figure:
    return _stacked_parts(study, lambda gap: gap.by_kind)


def gap_by_layer(study: StudyResults) -> Figure:
    return _stacked_parts(study, lambda gap: gap.by_layer)


def _stacked_parts(study: StudyResults, parts_of: Callable[[Gap], dict[str, float]]) -> Figure:
    """One bar for each gap. If the colours do not suffice, the smallest parts share one."""
    labels = [label for label, _ in labelled_gaps(study.trials[0])]
    names = list(parts_of(study.trials[0].relaxation))
    bars = [[parts_of(gap) for _, gap in labelled_gaps(trial)] for trial in study.trials]
    # (trials, bars, names), with nothing drawn for a failed LP or an infinite gap.
    parts = np.array([[[bar.get(name, 0) for name in names] for bar in own] for own in bars])
    parts = np.nan_to_num(parts, posinf=0, neginf=0)
    # Each ε has a scale of its own, so each has an equal say in which parts are large.
    shares = np.abs(parts).sum(1) / (np.abs(parts).sum((1, 2)) + LEAST_GAP)[:, None]
    largest = np.argsort(-shares.sum(0), kind="stable")[: len(COLOURS)].tolist()
    series = [(names[i], colour(largest.index(i)), parts[..., i]) for i in sorted(largest)]
    if others := len(names) - len(largest):
        series.append((f"{others} more", OTHERS_COLOUR, np.delete(parts, largest, -1).sum(-1)))

    figure, grid = _row_panels(study, labels, sharex=False)
    handles = {}
    for trial, axes in enumerate(grid):
        # Only a part of what tighter boxes gain can be negative. It is drawn to the left of 0.
        left, right = np.zeros((2, len(labels)))
        for name, fill, values in series:
            part = values[trial]
            starts = np.where(part < 0, left, right)
            handles[name] = axes.barh(range(len(labels)), part, 0.6, starts, color=fill)
            left, right = left + np.minimum(part, 0), right + np.maximum(part, 0)
        axes.axhline(len(study.policies) - 0.5, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel="mean gap", xlim=(1.05 * left.min(), 1.05 * max(right.max(), LEAST_GAP)))
        axes.xaxis.set_major_locator(MaxNLocator(3))
    legend(figure, handles)
    return figure


def optimal_alpha(study: StudyResults) -> Figure:
    layers = list(study.trials[0].optimal_alpha)
    figure, grid = panels(len(layers), 2.4, sharey=True)
    edges = np.array(ALPHA_EDGES)
    inner, ends = (edges[1:-2] + edges[2:-1]) / 2, [-0.1, 1.1]
    for axes, layer in zip(grid, layers, strict=True):
        counts = np.sum([trial.optimal_alpha[layer] for trial in study.trials], axis=0)
        shares = counts / max(counts.sum(), 1)
        axes.bar(ends, shares[[0, -1]], 0.09, color=COLOURS[0])
        axes.bar(inner, shares[1:-1], 0.09, color=COLOURS[1])
        axes.set_xticks([ends[0], 0.2, 0.5, 0.8, ends[1]], ["= 0", "0.2", "0.5", "0.8", "= 1"])
        axes.set(title=f"{literal(layer)} (n = {counts.sum():,})", xlabel="α", ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _row_panels(
    study: StudyResults, labels: Sequence[str], sharex: bool = True
) -> tuple[Figure, list[Axes]]:
    """One panel for each ε, with one row for each label."""
    count = len(labels)
    figure, grid = panels(len(study.trials), 1.3 + 0.3 * count, sharex=sharex, sharey=True)
    for axes, trial in zip(grid, study.trials, strict=True):
        axes.set_title(_title(trial))
        axes.tick_params(labelbottom=True)
    grid[0].set_yticks(range(count), map(literal, labels))
    grid[0].set_ylim(count - 0.5, -0.5)
    return figure, grid


def _title(trial: Trial) -> str:
    return "" if trial.eps is None else f"ε = {trial.eps:g}"


def _floored(gaps: Array) -> Array:
    return np.where(gaps == math.inf, math.nan, np.maximum(gaps, LEAST_GAP))


def _log_scale(grid: list[Axes], axis: str) -> None:
    """For axes that share it. If every LP failed there is nothing to take the logarithm of."""
    values = (getattr(line, f"get_{axis}data")() for axes in grid for line in axes.lines)
    if any(np.isfinite(one).any() for one in values):
        grid[0].set(**{f"{axis}scale": "log"})
