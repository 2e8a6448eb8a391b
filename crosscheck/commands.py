"""The work behind each command. Results go to standard output, and all else to standard error."""

import json
import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

import fastdual
from crosscheck.cascade import Decision, decide
from crosscheck.outputs import make_folder
from crosscheck.progress import progress
from crosscheck.radius import Radius, find_radii
from crosscheck.records import open_records, settings_of
from crosscheck.request import TIME_LIMIT, Request, Task, Workers, require_seconds
from crosscheck.summaries import certify_document, certify_tables, radius_document, radius_table
from crosscheck.witness import save_counterexample
from crosscheck.workers import spread


def run_check(
    request: Request, intermediate: str, recovery: str, html: Path | None, as_json: bool
) -> bool:
    # Only this command needs a solver.
    from crosscheck.bridge import count_variables
    from crosscheck.check_duality import Recovery
    from crosscheck.checker import run_checks
    from crosscheck.html_check import write_check_html
    from crosscheck.html_page import require_writable

    if html is not None:
        require_writable(html)
    task = request.load()
    count_variables(task.graph)
    C = fastdual.margins(task.labels, task.graph.output_size)
    with progress("Checking", len(task.indices), task.notes) as advance:
        report = run_checks(
            task.graph,
            task.ball,
            C,
            intermediate,
            policies={},
            recovery=cast(Recovery, recovery),
            examples=task.indices,
            advance=advance,
        )
    title = _heading(request, task)
    print(report.to_json() if as_json else f"{title}\n\n{report}")
    if html is not None:
        write_check_html(html, report, task.graph, task.ball, C, intermediate, title)
    return report.ok


def run_certify(
    request: Request,
    method: str,
    workers: Workers,
    record_file: Path | None,
    as_json: bool,
    time_limit: float = TIME_LIMIT,
    counterexamples: Path | None = None,
) -> None:
    require_seconds("--time-limit", time_limit)
    task = request.load()
    make_folder(counterexamples)
    decisions: dict[int, Decision] = {}
    notes, records = list(task.notes), None
    with ExitStack() as stack:
        if record_file is not None:
            settings = settings_of(request, task, method)
            records = stack.enter_context(open_records(record_file, settings))
            decisions |= {
                example: decision
                for example, decision in records.finished.items()
                if decision.time_limit is None or decision.time_limit >= time_limit
            }
        if decisions:
            notes.append(f"resuming: {record_file} already holds {len(decisions)} example(s)")
        work = partial(decide, method=method, time_limit=time_limit)
        results = stack.enter_context(spread(work, request, task, workers, decisions))
        advance = stack.enter_context(progress("Certifying", len(task.indices), notes))
        advance(len(decisions))
        for decided in results:
            # Before the records, so that a resumed run misses no file.
            for example, decision in decided.items():
                if counterexamples is not None and decision.witness is not None:
                    label = int(task.labels[example - task.indices[0]])
                    save_counterexample(counterexamples, example, decision.witness, label)
            if records is not None:
                records.append(decided)
            decisions |= decided
            advance(len(decided))
    document = certify_document(method, decisions)
    text = f"{_heading(request, task)}\n\n{certify_tables(document)}"
    print(json.dumps(document) if as_json else text)


def run_radius(
    request: Request, method: str, tolerance: float, max_eps: float, workers: Workers, as_json: bool
) -> None:
    for option, value in {"--tolerance": tolerance, "--max-eps": max_eps}.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{option} is {value:g}; give a positive, finite number")
    task = request.load()
    radii: dict[int, Radius] = {}
    work = partial(find_radii, method=method, tolerance=tolerance, max_eps=max_eps)
    with (
        spread(work, request, task, workers) as results,
        progress("Bisecting", len(task.indices), task.notes) as advance,
    ):
        advance(0)
        for found in results:
            radii |= found
            advance(len(found))
    document = radius_document(method, tolerance, max_eps, radii)
    heading = (
        f"{request.network.name}: the certified radii of {len(radii)} example(s), "
        f"to {tolerance:g} {request.ball_words()}"
    )
    print(json.dumps(document) if as_json else f"{heading}\n\n{radius_table(document)}")


def _heading(request: Request, task: Task) -> str:
    return (
        f"{request.network.name}: the margins of {len(task.indices)} example(s), "
        f"eps {request.eps:g} {request.ball_words()}"
    )
