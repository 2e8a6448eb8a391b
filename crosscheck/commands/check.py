"""The work behind `dualcheck check`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from crosscheck.bridge.network import count_variables, to_numpy
from crosscheck.checks.duality import Recovery
from crosscheck.checks.run import run_checks
from crosscheck.commands.certificates import CertificateFolder
from crosscheck.commands.example_files import CounterexampleFolder
from crosscheck.commands.ladder import Rungs, climb, ladder_table, with_ladder
from crosscheck.commands.objectives import Objectives, load_objectives
from crosscheck.commands.query_claim import claim_of_boxes
from crosscheck.commands.request import QueryRequest, Request
from crosscheck.common.limits import TIME_LIMIT, require_milp_norm, require_seconds
from crosscheck.common.outputs import Evidence
from crosscheck.common.progress import progress
from crosscheck.common.report import Report
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.decide.solvers import require_piecewise_linear
from crosscheck.pages.check import write_html
from crosscheck.pages.markup import require_writable
from fastdual.regions import anchor


@dataclass(frozen=True, eq=False, repr=False)
class QueryReport(Report):
    """A case needs only one positive row, and one negative row does not violate it."""

    ladder: tuple[Rungs, ...] = ()

    @property
    def certified(self) -> NDArray[np.bool_]:
        return np.array([rungs.certified for rungs in self.ladder])

    def _bounds_table(self) -> str:
        """With no verdict, which does not follow from the least row."""
        lines = super()._bounds_table().splitlines()
        return "\n".join(line.rsplit(maxsplit=1)[0] for line in lines)

    @property
    def verdicts(self) -> list[str]:
        return [rungs.verdict for rungs in self.ladder]


def run_check(
    request: Request | QueryRequest,
    intermediate: str,
    recovery: str,
    html: Path | None,
    as_json: bool,
    time_limit: float | None,
    evidence: Evidence,
) -> bool:
    """With a `time_limit`, each example's true minimum is sought too."""
    p = request.p if isinstance(request, Request) else np.inf
    if time_limit is not None:
        require_seconds("--time-limit", time_limit)
        require_milp_norm(p)
    if html is not None:
        require_writable(html)
    objectives = load_objectives(request)
    graph, count = objectives.graph, len(objectives.indices)
    count_variables(graph)
    if time_limit is not None:
        require_piecewise_linear(graph)
    witnesses = evidence.counterexamples and CounterexampleFolder(
        evidence.counterexamples, graph.classes
    )
    inputs = graph.nodes[graph.inputs[0]].size
    folder = evidence.certificates and CertificateFolder(
        evidence.certificates, request.network, inputs, p, time_limit or TIME_LIMIT
    )
    with progress("Checking", count, objectives.notes) as advance:
        report = run_checks(
            graph,
            objectives.region,
            objectives.c,
            intermediate,
            policies={},
            recovery=cast(Recovery, recovery),
            examples=objectives.indices,
            advance=advance,
        )
    ladder: list[Rungs] = []
    if time_limit is not None or objectives.boxes or evidence.counterexamples:
        with progress("Climbing", count) as advance:
            ladder = climb(objectives, report, time_limit, advance)
    if objectives.boxes:
        report = QueryReport(**vars(report), ladder=tuple(ladder))
    title = objectives.what
    if isinstance(request, Request):
        title += f", eps {request.eps:g} {request.ball_words()}"
    if as_json:
        show(with_ladder(report, ladder) if ladder else report.to_json())
    else:
        show(f"{title}\n\n{report}")
        if ladder:
            show(f"\n{ladder_table(objectives.indices, ladder, time_limit is not None)}")
    if html is not None:
        write_html(html, report, graph, objectives.region, objectives.c, intermediate, title=title)
    if witnesses:
        for example, rungs in enumerate(ladder):
            if rungs.witness is not None:
                label = None if objectives.labels is None else int(objectives.labels[example])
                witnesses.write(objectives.indices[example], rungs.witness, label)
        witnesses.note_kept()
    if folder:
        for example, number in enumerate(objectives.indices):
            is_within_lp = bool(report.certified[example])
            if is_within_lp or (ladder and ladder[example].certified):
                claim = _claim(request, objectives, example, report.lp[example])
                if objectives.boxes and not is_within_lp:
                    claim = claim_of_boxes([objectives.boxes[example]], folder.model)
                folder.write(number, claim, is_within_lp)
        folder.print_notes()
    note(OVER_THE_REALS)
    return report.ok and all(rungs.ordered for rungs in ladder)


def _claim(
    request: Request | QueryRequest, objectives: Objectives, example: int, lp: NDArray
) -> dict[str, Any]:
    """For a query: that the best row of each case is positive all over the box."""
    if isinstance(request, Request):
        assert objectives.labels is not None
        centre = anchor(objectives.region)[example]
        return request.claim(to_numpy(centre), int(objectives.labels[example]))
    box = objectives.boxes[example]
    rows = sorted({max(case, key=lambda row: lp[row]) for case in box.cases})
    region = dict(zip(("lower", "upper"), box.outer.tolist(), strict=True))
    return {
        "region": region,
        "rows": box.rows[rows].tolist(),
        "offsets": box.offsets[rows].tolist(),
    }
