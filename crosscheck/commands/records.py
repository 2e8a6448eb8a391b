"""The record file of `certify`: a line of settings, then one line of JSON for each example."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, get_args

from crosscheck.commands.request import Request, Task
from crosscheck.common.layer_files import layers_digest
from crosscheck.common.outputs import flush_to_disk, locked_file, writing_to
from crosscheck.common.report import plain
from crosscheck.decide.classifier import Decision, Verdict

FORMAT, VERSION = "dualcheck-records", 1
_RECORD_START = b'{"example": '
_ANOTHER_FILE = "give --records another file"


def settings_of(request: Request, task: Task, method: str) -> dict[str, Any]:
    """All that a decision depends on. Files count by their content, so that they may move.

    The device does not count: a verdict allows for rounding, wherever it was computed.
    """
    data = hashlib.sha256(task.ball.x.numpy().astype("<f8").tobytes())
    data.update(task.labels.numpy().astype("<i8").tobytes())
    settings = {
        "method": method,
        "eps": request.eps,
        "norm": f"{request.p:g}",
        "clip": plain(request.clip),
        "select": f"{task.indices[0]}:{task.indices[-1] + 1}",
        "network_sha256": hashlib.sha256(request.whole_network()).hexdigest(),
        "data_sha256": data.hexdigest(),
    }
    if request.outputs:
        settings["outputs"] = list(task.graph.outputs)
    if digest := layers_digest():
        settings["layers_sha256"] = digest
    return settings


class Records:
    """A locked record file. `finished` holds, by example, what earlier runs decided.

    `estimated` are those among them that were certified without outward rounding.
    """

    def __init__(self, path: Path, file: BinaryIO, settings: dict[str, Any]) -> None:
        self._path, self._file = path, file
        self.finished: dict[int, Decision] = {}
        self.estimated: set[int] = set()
        file.seek(0)
        content = file.read()
        header = _line({"format": FORMAT, "version": VERSION, "settings": settings})
        if header.startswith(content):  # new, or killed before its first record
            self._write(header[len(content) :])
            return
        lines = content.rstrip().splitlines(keepends=True) or [b""]
        self._check_header(_parsed(lines[0]), settings)
        if len(lines) > 1 and _is_torn(lines[-1]):
            lines.pop()
            content = b"".join(lines)
        self._read_records(lines[1:], range(*map(int, settings["select"].split(":"))))
        # Only now is the file known to be this run's, and safe to change.
        file.truncate(len(content))
        if not content.endswith((b"\n", b"\r")):
            self._write(b"\n")

    def append(self, decisions: Mapping[int, Decision]) -> None:
        self._write(b"".join(_record(example, one) for example, one in decisions.items()))

    def _write(self, content: bytes) -> None:
        with writing_to(self._path):
            self._file.write(content)
            flush_to_disk(self._file)

    def _check_header(self, header: Any, settings: dict[str, Any]) -> None:
        match header:
            case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
                raise ValueError(
                    f"{self._path} has version {version} of the record format, and this dualcheck "
                    f"reads version {VERSION}; upgrade dualcheck, or {_ANOTHER_FILE}"
                )
            case {"format": name, "version": int(), "settings": dict(saved)} if name == FORMAT:
                differences = [
                    f"{key} {_shown(saved.get(key))} (now {_shown(settings.get(key))})"
                    for key in settings | saved
                    if saved.get(key) != settings.get(key)
                ]
                if differences:
                    raise ValueError(
                        f"{self._path} was written with {' and '.join(differences)}; "
                        f"resume with the same settings, or {_ANOTHER_FILE}"
                    )
            case _:
                raise ValueError(
                    f"{self._path} is not a dualcheck record file in UTF-8; {_ANOTHER_FILE}"
                )

    def _read_records(self, lines: list[bytes], examples: range) -> None:
        for number, line in enumerate(lines, start=2):
            if line.isspace():
                continue
            where = f"{self._path}, line {number}"
            match _parsed(line):
                case {
                    "example": int(example),
                    "verdict": verdict,
                    "stage": str(stage),
                    "margin": float() | int() | None as margin,
                    **rest,
                } if (
                    example in examples
                    and verdict in get_args(Verdict)
                    and isinstance(limit := rest.get("time_limit"), float | int | None)
                ):
                    margin = -math.inf if margin is None else margin
                    decision = Decision(verdict, stage, margin, limit)
                    if verdict == "certified" and rest.get("outward") is not True:
                        self.estimated.add(example)
                case _:
                    raise ValueError(f"{where}: is not a record of this run; delete that line")
            # An example that ran out of time may have been tried again.
            if example in self.finished and self.finished[example].time_limit is not None:
                del self.finished[example]
            if self.finished.setdefault(example, decision) != decision:
                raise ValueError(
                    f"{where}: contradicts an earlier record of example {example}; delete both"
                )


@contextmanager
def open_records(path: Path, settings: dict[str, Any]) -> Iterator[Records]:
    """Start or resume `path`. Raises ValueError, and changes nothing, if it is not this run's."""
    with writing_to(path):
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file; {_ANOTHER_FILE}")
    with locked_file(path, _ANOTHER_FILE) as file:
        with writing_to(path):
            records = Records(path, file, settings)
        yield records


def _record(example: int, decision: Decision) -> bytes:
    entry = {key: getattr(decision, key) for key in ("verdict", "stage", "margin")}
    if decision.verdict == "certified":
        entry["outward"] = True
    if decision.time_limit is not None:
        entry["time_limit"] = decision.time_limit
    return _line({"example": example, **entry})


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(plain(entry), allow_nan=False).encode() + b"\n"


def _parsed(line: bytes) -> Any:
    """None if the line is not JSON."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None


def _is_torn(line: bytes) -> bool:
    """Whether this is the beginning of a record, as a killed run leaves it."""
    return _RECORD_START.startswith(line[: len(_RECORD_START)]) and _parsed(line) is None


def _shown(setting: Any) -> str:
    """Hashes are cut short."""
    return setting[:16] if isinstance(setting, str) else json.dumps(setting)
