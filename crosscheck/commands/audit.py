"""The work behind `dualcheck audit`."""

from dataclasses import replace
from pathlib import Path

import fastdual
from crosscheck.audits.claims_file import read_claims
from crosscheck.audits.run import audit
from crosscheck.commands.request import Request
from crosscheck.common.devices import graph_on, usable_device
from crosscheck.common.limits import require_seconds
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.pages.audit import write_audit
from crosscheck.pages.markup import require_writable


def run_audit(
    request: Request,
    path: Path,
    tolerance: float | None,
    seconds: float,
    html: Path | None,
    as_json: bool,
) -> str:
    """The audit's status."""
    require_seconds("--seconds", seconds)
    if html is not None:
        require_writable(html)
    device = usable_device(request.device)
    claims = read_claims(path)
    task = request.load(labelled=claims["margins"])
    for remark in task.notes:
        note(remark)
    if claims.pop("margins"):
        claims["C"] = fastdual.margins(task.labels, task.graph.output_size)
    graph, ball = graph_on(task.graph, device), replace(task.ball, x=task.ball.x.to(device))
    result = audit(graph, ball, **claims, tolerance=tolerance, seconds=seconds)
    title = f"Audit of {path.name}, eps {request.eps:g} {request.ball_words()}"
    show(result.to_json() if as_json else f"{title}\n\n{result}")
    if html is not None:
        write_audit(html, result, title)
    note(OVER_THE_REALS)
    return result.status
