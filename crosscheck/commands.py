"""The work behind each command. Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import fastdual
from crosscheck.certification import certify
from crosscheck.report import table
from crosscheck.request import Request, Task

CERTIFY_FORMAT_VERSION = 1


def run_check(request: Request, intermediate: str, recovery: str, as_json: bool) -> bool:
    # Only this command needs a solver.
    from crosscheck.bridge import count_variables
    from crosscheck.check_duality import Recovery
    from crosscheck.checker import run_checks

    task = request.load()
    count_variables(task.graph)
    with _progress("Checking", task) as advance:
        report = run_checks(
            task.graph,
            task.ball,
            fastdual.margins(task.labels, task.graph.output_size),
            intermediate,
            policies={},
            recovery=cast(Recovery, recovery),
            examples=task.indices,
            advance=advance,
        )
    print(report.to_json() if as_json else f"{_heading(request, task)}\n\n{report}")
    return report.ok


def run_certify(request: Request, method: str, as_json: bool) -> None:
    task = request.load()
    with _progress("Certifying", task) as advance:
        result = certify(task.graph, task.ball, task.labels, method, advance)
    total, verdicts = len(task.indices), result.certified.tolist()
    counts = {
        "examples": total,
        "misclassified": int(result.misclassified.sum()),
        "certified": sum(verdicts),
    }
    if as_json:
        document = {
            "format": "dualcheck-certify",
            "version": CERTIFY_FORMAT_VERSION,
            "method": method,
            **counts,
            "certified_examples": [i for i, ok in zip(task.indices, verdicts, strict=True) if ok],
        }
        print(json.dumps(document))
        return
    shown = {
        "certified": counts["certified"],
        "misclassified (clean error)": counts["misclassified"],
        "not certified (certified error)": total - counts["certified"],
    }
    rows = [[label, str(count), f"{count / total:.2%}"] for label, count in shown.items()]
    print(f"{_heading(request, task)}\n\n{table([method, 'examples', 'share'], rows)}")


def _heading(request: Request, task: Task) -> str:
    clip = "" if request.clip is None else ", clipped to [{:g}, {:g}]".format(*request.clip)
    return (
        f"{request.network.name}: the margins of {len(task.indices)} example(s), "
        f"eps {request.eps:g} in the l-{request.p:g} norm{clip}"
    )


@contextmanager
def _progress(verb: str, task: Task) -> Iterator[Callable[[int], None]]:
    """A bar that shows from its first call, even with 0, so that a refusal stays a single line."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    handle = bar.add_task(verb, total=len(task.indices))

    def advance(count: int) -> None:
        if not bar.live.is_started:
            for note in task.notes:
                print(f"note: {note}", file=sys.stderr)
            bar.start()
        bar.advance(handle, count)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
