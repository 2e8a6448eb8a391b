"""The study's tables and warnings, as strings that both the text and the page show."""

from __future__ import annotations

import math

from crosscheck.common.report import policy_label, rule_notes, table
from crosscheck.studies.result import ROUNDING, Gap, StudyResults, Trial

Table = tuple[list[str], list[list[str]]]  # a header and rows


def as_text(study: StudyResults) -> str:
    blocks = []
    for trial in study.trials:
        blocks += [
            f"{trial_heading(study, trial)}\n{table(*gap_table(study, trial))}",
            f"Where the mean gap comes from:\n{table(*kind_table(trial))}",
            table(*layer_table(trial)),
        ]
    return "\n\n".join([*blocks, above_lp_note(study), *notes(study), *alerts(study)])


def labelled_gaps(trial: Trial) -> list[tuple[str, Gap]]:
    """Each policy's gap below the LP, and then the gaps above it."""
    above = [(f"({source})", gap) for source, gap in trial.above_lp.items()]
    return [*trial.policies.items(), *above]


def above_lp_note(study: StudyResults) -> str:
    if study.tighter is None:
        return "(relaxation) is the distance from the LP up to an attack, which no α can close."
    return (
        f"(boxes) is what the LP gains over {study.tighter} boxes, and (relaxation) is the "
        "distance from there up to an attack. No α can close either."
    )


def eps_label(trial: Trial) -> str:
    return "the given region" if trial.eps is None else f"eps {trial.eps:g}"


def trial_heading(study: StudyResults, trial: Trial) -> str:
    time = _milliseconds(trial.box_seconds, trial)
    return f"At {eps_label(trial)}, over {study.intermediate} boxes ({time} ms/example):"


def gap_table(study: StudyResults, trial: Trial) -> Table:
    rows = [
        [
            policy_label(name, study.rules) + (" (UNSOUND)" if outcome.unsound.any() else ""),
            *map(_gap, outcome.statistics.values()),
            _milliseconds(outcome.seconds, trial),
            f"{outcome.certified.mean():.1%}",
            _worst_neuron(outcome),
        ]
        for name, outcome in trial.policies.items()
    ]
    lp = [_milliseconds(trial.lp_seconds, trial), f"{trial.lp_certified.mean():.1%}"]
    rows.append(["LP", "-", "-", "-", *lp, "-"])
    rows += [
        [label, *map(_gap, gap.statistics.values()), "-", "-", _worst_neuron(gap)]
        for label, gap in labelled_gaps(trial)[len(trial.policies) :]
    ]
    header = ["policy", "mean gap", "median gap", "max gap", "ms/example", "certified"]
    return [*header, "worst neuron"], rows


def kind_table(trial: Trial) -> Table:
    columns = [(label, gap.by_kind) for label, gap in labelled_gaps(trial)]
    return _parts_table("kind", columns)


def layer_table(trial: Trial) -> Table:
    columns = [(label, gap.by_layer) for label, gap in labelled_gaps(trial)]
    return _parts_table("layer", columns)


def _parts_table(corner: str, columns: list[tuple[str, dict[str, float]]]) -> Table:
    rows = [[name, *(_gap(parts[name]) for _, parts in columns)] for name in columns[0][1]]
    return [corner, *(label for label, _ in columns)], rows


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
    """What must not be overlooked: failed LPs, false claims, and bounds above the LP."""
    lines = [
        f"The LP FAILED on {trial.lp_failures} of {trial.lp.size} objective(s) at "
        f"{eps_label(trial)}. They have no gap, and the LP does not certify them."
        for trial in study.trials
        if trial.lp_failures
    ]
    lines += [
        f"UNSOUND at {eps_label(trial)}: {len(trial.faults)} false claim(s), over which nothing is "
        f"certified. The first: {trial.faults[0]}"
        for trial in study.trials
        if trial.faults
    ]
    return lines + [
        f"UNSOUND: {name} is above the LP on {above.sum()} objective(s) at "
        f"{eps_label(trial)}, by up to {-outcome.gap[above].min():.3g}. "
        "Run the cross-check to find the layer at fault."
        for trial in study.trials
        for name, outcome in trial.policies.items()
        if (above := outcome.unsound & (outcome.gap < 0)).any()
    ]


def _worst_neuron(gap: Gap) -> str:
    return " ".join(f"{one.layer}[{one.position}]" for one in gap.worst_neurons(1)) or "-"


def _gap(value: float) -> str:
    if abs(value) < ROUNDING:
        return "0"
    return "-" if math.isnan(value) else f"{value:.3g}"


def _milliseconds(seconds: float, trial: Trial) -> str:
    return f"{1000 * seconds / len(trial.lp):.2f}"
