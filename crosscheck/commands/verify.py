"""The work behind `dualcheck verify`: its arguments, its time-out and its two result formats."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from crosscheck.common.layer_files import layer_notes, layers_from
from crosscheck.common.limits import TIME_LIMIT, require_seconds
from crosscheck.common.outputs import write_bytes
from crosscheck.common.progress import live_line
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.decide.outcome import VERIFY_THREAD, Clock, Outcome, Witness
from crosscheck.vnnlib import Query, read_query

if TYPE_CHECKING:
    from crosscheck.commands.certificates import QueryCertificate

# The work stops this long before the time-out, and is waited for during half of that.
RESERVE_SECONDS, RESERVE_SHARE = 2.0, 0.2


@dataclass
class _Work:
    query_file: Path
    networks: list[str]
    as_real: bool
    device: str
    clock: Clock
    layers: Sequence[Path]
    certificate_file: Path | None
    query: Query = field(init=False)
    certificate: "QueryCertificate | None" = None
    notes: tuple[str, ...] = ()

    def __call__(self) -> Outcome:
        self.query = read_query(self.query_file, self.as_real)
        paths = _model_paths(self.query, self.networks)
        if self.certificate_file is not None:
            from crosscheck.commands.certificates import QueryCertificate

            about = paths[0], self.query, self.query_file
            self.certificate = QueryCertificate(self.certificate_file, *about)
        # Loading torch takes seconds, so it counts against the time-out too.
        from crosscheck.commands.query_network import load_model
        from crosscheck.common.devices import graph_on, usable_device
        from crosscheck.decide.query import verify

        device = usable_device(self.device)
        with layers_from(self.layers):
            graph = load_model(paths, self.query)
            trees = self.certificate.trees_for(graph) if self.certificate else None
            graph = graph_on(graph, device)
            self.notes = layer_notes(graph)
            return verify(graph, self.query, self.clock, device, trees)


def run_verify(
    query_file: Path,
    networks: list[str],
    timeout: float | None,
    result_file: Path | None,
    as_real: bool,
    as_json: bool,
    device: str = "cpu",
    layers: Sequence[Path] = (),
    certificate: Path | None = None,
) -> None:
    if result_file is not None and result_file.name.endswith((".onnx", ".vnnlib", ".gz")):
        raise ValueError(f"--result-file would overwrite {result_file}; give it a name of its own")
    if result_file and certificate and result_file.resolve() == certificate.resolve():
        raise ValueError(f"--result-file would overwrite {certificate}; give it a name of its own")
    # First, so that neither a failure nor a kill leaves an earlier run's verdict in the file.
    _write_result(result_file, "error\n")
    if timeout is not None:
        require_seconds("--timeout", timeout)
    seconds = math.inf if timeout is None else timeout
    reserve = min(RESERVE_SECONDS, RESERVE_SHARE * seconds)
    work = _Work(
        query_file, networks, as_real, device, Clock(seconds - reserve), layers, certificate
    )
    with live_line(lambda: f"{work.clock.stage}: {work.clock.progress}"):
        outcome = _within(seconds - reserve / 2, work) or work.clock.timed_out
    verdict, witness = outcome.verdict, outcome.witness
    printed = filed = ""
    if witness is not None:
        printed = _assignment(work.query, witness)
        filed = _flat_assignment(witness) if work.query.networks[0].name is None else printed
    _write_result(result_file, f"{verdict.replace('timed-out', 'timeout')}\n{filed}")
    document = {"format": "dualcheck-verify", "version": 1, **asdict(outcome)}
    show(json.dumps(document) if as_json else f"{verdict}\n{printed}".rstrip(), flush=True)
    if outcome.reason:
        note(f"{outcome.stage}: {outcome.reason}")
    for remark in (*work.notes, OVER_THE_REALS):
        note(remark)
    if verdict == "unsat" and work.certificate:
        work.certificate.write(timeout or TIME_LIMIT)
    elif certificate is not None:
        note(f"only unsat has a certificate, so {certificate} was not written")


def _within(seconds: float, work: Callable[[], Outcome]) -> Outcome | None:
    """The work looks at its clock often, but one long step must not hold up the answer."""
    result: Future[Outcome] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name=VERIFY_THREAD, daemon=True).start()
    return result.result() if wait([result], min(seconds, threading.TIMEOUT_MAX)).done else None


def _model_paths(query: Query, given: list[str]) -> list[Path]:
    """The file of each network. One that is equal to another has none of its own."""
    needed = [network.name for network in query.networks if network.equal_to is None]
    wanted = " ".join(f"--network {name or 'NAME'}=MODEL.onnx" for name in needed)
    if len(given) != len(needed):
        raise ValueError(f"the query takes {len(needed)} network file(s); give {wanted}")
    paths: dict[str | None, Path] = {}
    for option in given:
        name, mapped, path = option.partition("=")
        if len(needed) == 1 and (not mapped or Path(option).is_file()):
            paths[needed[0]] = Path(option)
        elif needed == [None]:
            paths[None] = Path(path)
        elif not mapped or name in paths:
            raise ValueError(f"each network needs one file, under its name; give {wanted}")
        elif name not in needed:
            raise ValueError(f"the query declares no network {name!r} with a file; give {wanted}")
        else:
            paths[name] = Path(path)
    return [paths[network.equal_to or network.name] for network in query.networks]


def _assignment(query: Query, witness: Witness) -> str:
    lines = []
    for tensor, values in query.assignment(witness.x, witness.y):
        shape = ",".join(map(str, tensor.shape))
        lines += [f"{tensor.name} {tensor.kind or 'real'} [{shape}]", *map(_decimal, values)]
    return "\n".join(lines) + "\n"


def _flat_assignment(witness: Witness) -> str:
    pairs = (
        f"({name}_{index} {_decimal(value)})"
        for name, values in (("X", witness.x), ("Y", witness.y))
        for index, value in enumerate(values)
    )
    return "(" + "\n ".join(pairs) + ")\n"


def _decimal(value: float) -> str:
    """With no exponent, which not every reader of assignments takes."""
    return format(Decimal(repr(value)), "f")


def _write_result(path: Path | None, text: str) -> None:
    if path is not None:
        write_bytes(path, text.encode())
