"""An α study as one page."""

from collections.abc import Iterator
from pathlib import Path

from crosscheck.pages import study_plots as plots
from crosscheck.pages.markup import banner, heading, html_table, image, paragraph, write_page
from crosscheck.studies.result import StudyResults
from crosscheck.studies.tables import alerts, gap_table, notes, source_table, trial_heading


def write_study_html(path: Path, study: StudyResults, title: str) -> None:
    write_page(path, title, [*_overview(study), *_gaps(study), *_sources(study), *_alphas(study)])


def _overview(study: StudyResults) -> Iterator[str]:
    for alert in alerts(study):
        yield banner(alert, "bad")
    for note in notes(study):
        yield banner(note, "caution")
    examples, objectives = study.trials[0].lp.shape
    yield paragraph(
        f"{examples} example(s) with {objectives} objective(s) each. The gap is LP − J: how far a "
        "policy's bound J stays below the best that any α can reach over the same boxes. An "
        "example is certified if all its bounds are positive. Times leave out the boxes."
    )
    for trial in study.trials:
        yield heading(trial_heading(study, trial), 3)
        yield html_table(*gap_table(trial))


def _gaps(study: StudyResults) -> Iterator[str]:
    yield heading("Gap by policy")
    yield paragraph(
        "The least gap, the quartiles and the largest, over all objectives. On logarithmic axes, "
        f"a gap below {plots.LEAST_GAP:g} is drawn as that."
    )
    yield image(plots.gap_by_policy(study), "Box plots of the gap by policy")
    if len(study.trials) > 1:
        yield heading("Gap against ε")
        yield image(plots.gap_against_eps(study), "The mean gap and the share certified against ε")
    if any(one.convergence for trial in study.trials for one in trial.policies.values()):
        yield heading("Convergence")
        yield paragraph("The optimiser closes in on the LP from both sides, without solving it.")
        yield image(plots.convergence(study), "The optimiser's distance from the LP by step")


def _sources(study: StudyResults) -> Iterator[str]:
    yield heading("Gap by layer")
    yield paragraph(
        "The gap equals the sum of multiplier × slack, for the policy's backward pass at the LP's "
        "minimiser. A neuron's part is how far that point lies from the line which the policy "
        "chose for it, times its dual. An input's part arises where the policy's worst input is "
        "not the LP's."
    )
    yield image(plots.gap_by_layer(study), "Each layer's part of the mean gap")
    for trial in study.trials:
        yield heading(trial_heading(study, trial), 3)
        yield html_table(*source_table(trial))


def _alphas(study: StudyResults) -> Iterator[str]:
    if study.trials[0].optimal_alpha:
        yield heading("Optimal α by layer")
        yield paragraph(
            "The α read from the LP's multipliers, over all examples, objectives and ε. It counts "
            "the n cases where α matters: the neuron is unstable and its dual is negative. The "
            "optimum need not be unique; this is the solver's."
        )
        yield image(plots.optimal_alpha(study), "Histograms of the optimal α")
