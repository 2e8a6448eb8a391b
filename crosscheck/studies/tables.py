"""The study's tables and warnings, as strings that both the text and the page show."""

from __future__ import annotations

import math

from crosscheck.common.report import rule_notes, table
from crosscheck.studies.result import StudyResults, Trial

Table = tuple[list[str], list[list[str]]]  # a header and rows

NEURONS_SHOWN = 3


def as_text(study: StudyResults) -> str:
    blocks = []
    for trial in study.trials:
        blocks += [
            f"{trial_heading(study, trial)}\n{table(*gap_table(trial))}",
            f"Where the mean gap comes from:\n{table(*source_table(trial))}",
        ]
    return "\n\n".join([*blocks, *notes(study), *alerts(study)])


def eps_label(trial: Trial) -> str:
    return "the given region" if trial.eps is None else f"eps {trial.eps:g}"


def trial_heading(study: StudyResults, trial: Trial) -> str:
    time = _milliseconds(trial.box_seconds, trial)
    return f"At {eps_label(trial)}, over {study.intermediate} boxes ({time} ms/example):"


def gap_table(trial: Trial) -> Table:
    rows = [
        [
            f"{name} (UNSOUND)" if outcome.unsound.any() else name,
            *map(_gap, outcome.statistics.values()),
            _milliseconds(outcome.seconds, trial),
            f"{outcome.certified.mean():.1%}",
        ]
        for name, outcome in trial.policies.items()
    ]
    lp = [_milliseconds(trial.lp_seconds, trial), f"{trial.lp_certified.mean():.1%}"]
    header = ["policy", "mean gap", "median gap", "max gap", "ms/example", "certified"]
    return header, [*rows, ["LP", "-", "-", "-", *lp]]


def source_table(trial: Trial) -> Table:
    layers = list(next(iter(trial.policies.values())).by_layer)
    rows = []
    for name, outcome in trial.policies.items():
        neurons = [f"{n.layer}[{n.position}]" for n in outcome.worst_neurons(NEURONS_SHOWN)]
        rows.append([name, *map(_gap, outcome.by_layer.values()), " ".join(neurons) or "-"])
    return ["policy", *layers, "worst neurons"], rows


def notes(study: StudyResults) -> list[str]:
    """What the numbers do not say: that they rest on unaudited boxes, or are not a rule's own."""
    lines = rule_notes(study.rules)
    if study.assumed:
        lines.append(
            f"The supplied boxes are ASSUMED, not audited: {', '.join(map(repr, study.assumed))}. "
            "Bounds and certified shares hold only if they do. Run the cross-check to audit them."
        )
    return lines


def alerts(study: StudyResults) -> list[str]:
    """What must not be overlooked: failed LPs, and bounds above the LP."""
    lines = [
        f"The LP FAILED on {trial.lp_failures} of {trial.lp.size} objective(s) at "
        f"{eps_label(trial)}. They have no gap, and the LP does not certify them."
        for trial in study.trials
        if trial.lp_failures
    ]
    return lines + [
        f"UNSOUND: {name} is above the LP on {outcome.unsound.sum()} objective(s) at "
        f"{eps_label(trial)}, by up to {-outcome.gap[outcome.unsound].min():.3g}. "
        "Run the cross-check to find the layer at fault."
        for trial in study.trials
        for name, outcome in trial.policies.items()
        if outcome.unsound.any()
    ]


def _gap(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3g}"


def _milliseconds(seconds: float, trial: Trial) -> str:
    return f"{1000 * seconds / len(trial.lp):.2f}"
