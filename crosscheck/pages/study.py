"""An α study as one page."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from crosscheck.pages.markup import banner, heading, html_table, image, paragraph, write_page
from crosscheck.pages.study_plots import LEAST_GAP, Figures, figures_of
from crosscheck.studies.result import StudyResults
from crosscheck.studies.tables import (
    above_lp_note,
    alerts,
    gap_table,
    kind_table,
    layer_table,
    notes,
    trial_heading,
)


def write_study_html(path: Path, study: StudyResults, title: str) -> None:
    figures = figures_of(study)
    sections = _overview(study), _gaps(study, figures), _sources(study, figures), _alphas(figures)
    write_page(path, title, chain(*sections))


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
    yield paragraph(above_lp_note(study))
    for trial in study.trials:
        yield heading(trial_heading(study, trial), 3)
        yield html_table(*gap_table(study, trial))


def _gaps(study: StudyResults, figures: Figures) -> Iterator[str]:
    yield heading("Gap by policy")
    yield paragraph(
        "The least gap, the quartiles and the largest, over all objectives. On logarithmic axes, "
        f"a gap below {LEAST_GAP:g} is drawn as that."
    )
    yield image(figures["gap_by_policy"], "Box plots of the gap by policy")
    if figure := figures.get("gap_against_eps"):
        yield heading("Gap against ε")
        yield image(figure, "The mean gap and the share certified against ε")
    if figure := figures.get("convergence"):
        yield heading("Convergence")
        yield paragraph("The optimiser closes in on the LP from both sides, without solving it.")
        yield image(figure, "The optimiser's distance from the LP by step")


def _sources(study: StudyResults, figures: Figures) -> Iterator[str]:
    yield heading("Gap by kind of relaxation and by layer")
    yield paragraph(
        "The gap equals the sum of multiplier × slack, for the policy's backward pass at the LP's "
        "minimiser. A neuron's part is how far that point lies from the line which the policy "
        "chose for it, times its dual. An input's part arises where the policy's worst input is "
        "not the LP's. The gaps above the LP are divided in the same way, by the LP's own "
        "multipliers at the attack's input."
    )
    yield image(figures["gap_by_kind"], "The part of the mean gap of each kind of relaxation")
    yield image(figures["gap_by_layer"], "Each layer's part of the mean gap")
    for trial in study.trials:
        yield heading(trial_heading(study, trial), 3)
        yield html_table(*kind_table(trial))
        yield html_table(*layer_table(trial))


def _alphas(figures: Figures) -> Iterator[str]:
    if figure := figures.get("optimal_alpha"):
        yield heading("Optimal α by ReLU")
        yield paragraph(
            "The α read from the LP's multipliers, over all examples, objectives and ε. It counts "
            "the n cases where α matters: the neuron is unstable and its dual is negative. The "
            "optimum need not be unique; this is the solver's."
        )
        yield image(figure, "Histograms of the optimal α")
