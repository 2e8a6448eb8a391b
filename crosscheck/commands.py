"""The work behind each command. Results go to standard output, and all else to standard error."""

import json
from typing import cast

import fastdual
from crosscheck.certification import certify
from crosscheck.progress import progress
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
    with progress("Checking", len(task.indices), task.notes) as advance:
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
    with progress("Certifying", len(task.indices), task.notes) as advance:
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
