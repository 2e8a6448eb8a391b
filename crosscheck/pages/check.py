"""A cross-check's report as one page."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import boxes_for, relaxation_of, without_reversed
from crosscheck.bridge.network import to_numpy
from crosscheck.common.report import (
    CONDITIONS,
    Array,
    Finding,
    Report,
    checks_table,
    policy_label,
    rule_notes,
)
from crosscheck.pages.markup import (
    banner,
    bullets,
    heading,
    html_table,
    image,
    paragraph,
    write_page,
)
from fastdual.dual import Alpha, Boxes, Overrides
from fastdual.importers import Model, graph_of
from fastdual.regions import Regions

EXAMPLES_DRAWN = 3
FINDINGS_SHOWN = 50
# These are in the check to test the dual. As bounds they would only crowd the picture.
NOT_DRAWN = ("zero", "one", "random")


@torch.no_grad()
def write_html(
    path: str | Path,
    report: Report,
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    intermediate: Alpha | Boxes = "wong-kolter",
    *,
    title: str = "Cross-check",
    layers: Overrides | None = None,
) -> None:
    """Write a report as one self-contained page. Give the arguments that `check` was given."""
    graph = graph_of(model, region)
    parts = [
        banner(report.summary, ("caution" if report.assumptions else "good") if report else "bad"),
        *(banner(note, "caution") for note in rule_notes(report.rules)),
        heading("The five checks"),
        html_table(*checks_table(report)),
        *_findings("Failures", report.failures),
        *_findings("Assumptions, which certify nothing", report.assumptions),
        *_bounds(report),
        *_residuals(report),
    ]
    if graph.output_size == 2:
        parts += _pictures(report, Case.of(graph, region, C, layers), intermediate)
    write_page(Path(path), title, parts)


def _findings(title: str, findings: tuple[Finding, ...]) -> Iterator[str]:
    if findings:
        yield heading(title)
        yield bullets(map(str, sorted(findings, key=lambda one: -one.size)[:FINDINGS_SHOWN]))
    if len(findings) > FINDINGS_SHOWN:
        yield paragraph(f"And {len(findings) - FINDINGS_SHOWN} more, which the JSON lists.")


def _bounds(report: Report) -> Iterator[str]:
    columns = [
        ("dual at LP" if name == "lp" else policy_label(name, report.rules), values)
        for name, values in report.dual.items()
    ]
    columns += [("LP", report.lp), ("replayed", report.replayed)]
    verdicts = report.verdicts
    rows = [
        [str(example), *(_number(values[i].min(), ".5g") for _, values in columns), verdicts[i]]
        for i, example in enumerate(report.examples)
    ]
    yield heading("Bounds")
    yield paragraph(
        "The least objective of each example. Every dual must stay below the LP, and equal it at "
        "the LP's multipliers. Replayed is the real network's value at the LP's minimiser."
    )
    yield html_table(["example", *(name for name, _ in columns), "verdict"], rows)


def _residuals(report: Report) -> Iterator[str]:
    if report.kkt:
        yield heading("KKT residuals")
        yield paragraph(
            "The largest residual of each backward pass, read as multipliers at the LP's "
            "minimiser. A loose α breaks complementarity and nothing else."
        )
        rows = [
            [
                "LP" if name == "lp" else policy_label(name, report.rules),
                *(_largest(sizes[key]) for key in CONDITIONS),
            ]
            for name, sizes in report.kkt.items()
        ]
        yield html_table(["multipliers", *CONDITIONS], rows)


def _pictures(report: Report, case: Case, intermediate: Alpha | Boxes) -> Iterator[str]:
    # Imported here because the rest of the page needs no matplotlib.
    from crosscheck.pages.check_plot import output_picture

    if case.c.shape[:2] != report.lp.shape:
        raise ValueError(
            f"the report has {report.lp.shape} examples and objectives, but the region and C have "
            f"{tuple(case.c.shape[:2])}; give the arguments that check was given"
        )
    if isinstance(intermediate, Mapping):
        intermediate = without_reversed(case.problem.claimed_boxes(intermediate))
    yield heading("The outputs")
    yield paragraph(
        "Dots are real outputs at sampled inputs, so the reachable set may be larger. The polygon "
        "holds all that the LP of the listed planes allows. Each line is the dual's bound on one "
        "objective, and its ticks mark the side that it rules out. Only free tangents can take a "
        "line inside the polygon."
    )
    for i, example in enumerate(report.examples[:EXAMPLES_DRAWN]):
        yield heading(f"Example {example}", 3)
        one = slice(i, i + 1)
        duals = {
            policy_label(name, report.rules): values[i]
            for name, values in report.dual.items()
            if name not in NOT_DRAWN
        }
        try:
            relaxation = relaxation_of(case[one], boxes_for(case, one, intermediate), 0)
            figure = output_picture(relaxation, to_numpy(case.c[i]), duals)
        except (fastdual.CrossedBoundsError, exact.SolverError) as error:
            yield paragraph(f"There is no picture: {error}")
        else:
            yield image(figure, f"The reachable outputs, the LP and the dual of example {example}")


def _largest(sizes: Array) -> str:
    return _number(np.fmax.reduce(sizes, axis=None), ".1e")


def _number(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)
