"""The work behind `dualcheck certify`."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from crosscheck.commands.example_files import CounterexampleFolder
from crosscheck.commands.records import open_records, settings_of
from crosscheck.commands.request import Request, Task, Workers
from crosscheck.commands.summaries import certify_document, certify_tables
from crosscheck.commands.workers import load_task, spread
from crosscheck.common.limits import require_milp_norm, require_seconds
from crosscheck.common.outputs import Evidence
from crosscheck.common.progress import progress
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.decide.classifier import TIMED, Decision, decide


def run_certify(
    request: Request,
    method: str,
    workers: Workers,
    record_file: Path | None,
    as_json: bool,
    time_limit: float,
    evidence: Evidence,
) -> None:
    require_seconds("--time-limit", time_limit)
    if method == "milp":
        require_milp_norm(request.p)
    task = load_task(request, workers)
    keeper = _Keeper(request, task, evidence, method, time_limit)
    decisions: dict[int, Decision] = {}
    retried: dict[int, float] = {}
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
            retried = {i: d.margin for i, d in records.finished.items() if i not in decisions}
        if decisions:
            notes.append(f"resuming: {record_file} already holds {len(decisions)} example(s)")
        work = partial(decide, method=method)
        if method in TIMED:
            work = partial(work, time_limit=time_limit, record=keeper.wants_trees)
        results = stack.enter_context(spread(work, request, task, workers, decisions, retried))
        advance = stack.enter_context(progress("Certifying", len(task.indices), notes))
        advance(len(decisions))
        keeper.keep(decisions)
        for decided in results:
            # Before the records, so that a resumed run misses no file.
            keeper.keep(decided)
            if records is not None:
                records.append(decided)
            decisions |= {example: replace(one, trees=()) for example, one in decided.items()}
            advance(len(decided))
    keeper.print_notes()
    document = certify_document(method, decisions)
    text = f"{_heading(request, task)}\n\n{certify_tables(document)}"
    show(json.dumps(document) if as_json else text)
    if records is not None and records.estimated:
        note(
            f"{len(records.estimated)} of the certified example(s) come from records of an older "
            "dualcheck, which only estimated its rounding and could certify falsely; "
            "to prove them again, give --records a new file"
        )
    note(OVER_THE_REALS)


class _Keeper:
    """Saves the counterexamples and the certificates that were asked for."""

    def __init__(
        self, request: Request, task: Task, evidence: Evidence, method: str, time_limit: float
    ) -> None:
        self._request, self._task, self._branches = request, task, method == "complete"
        self._certificates, self._unsaved = None, 0
        if evidence.certificates is not None:
            from crosscheck.commands.certificates import CertificateFolder

            limits = task.ball.x[0].numel(), request.p, time_limit
            self._certificates = CertificateFolder(evidence.certificates, request.network, *limits)
        folder = evidence.counterexamples
        self._witnesses = folder and CounterexampleFolder(folder, task.graph.classes)

    @property
    def wants_trees(self) -> bool:
        return self._branches and self._certificates is not None and self._certificates.takes_trees

    def keep(self, decisions: Mapping[int, Decision]) -> None:
        for example, decision in decisions.items():
            row = example - self._task.indices[0]
            x, label = self._task.ball.x[row].numpy(), int(self._task.labels[row])
            if self._witnesses and decision.witness is not None:
                self._witnesses.write(example, decision.witness, label)
            elif self._witnesses and decision.verdict == "attacked":
                self._unsaved += not any(self._witnesses.saved(example))
            elif self._certificates and decision.verdict == "certified":
                claim = self._request.claim(x, label)
                within_lp = not self._branches and decision.stage != "milp"
                self._certificates.write(example, claim, within_lp, decision.trees)

    def print_notes(self) -> None:
        if self._certificates:
            self._certificates.print_notes()
        if self._witnesses:
            self._witnesses.note_kept()
        if self._unsaved:
            note(
                f"an earlier run attacked {self._unsaved} example(s) and saved nothing; "
                "delete their records to get their counterexamples"
            )


def _heading(request: Request, task: Task) -> str:
    return (
        f"{request.network.name}: the margins of {len(task.indices)} example(s), "
        f"eps {request.eps:g} {request.ball_words()}"
    )
