"""Writes certificates for `check` and `certify`, and rechecks them. It needs no torch."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crosscheck.commands.example_files import ExampleFiles
from crosscheck.common.report import rounded_down
from crosscheck.common.terminal import note, printable, show
from exact.proof import Model, NotProved, parse_certificate, read_onnx, recheck


class CertificateFolder:
    """Refuses a network or a region that certificates do not cover, before any work is done."""

    def __init__(self, folder: Path, network: Path, inputs: int, p: float = math.inf) -> None:
        if p != math.inf:
            raise ValueError("certificates cover boxes and --norm inf; leave out --certificates")
        self._model = read_onnx(network)
        if self._model.inputs != inputs:
            raise ValueError(f"{network}: certificates need a batch size that is dynamic or 1")
        self._files = ExampleFiles(folder, ".json")
        self._missing: list[int] = []

    def write(self, example: int, claim: dict[str, Any], within_lp: bool = True) -> None:
        from exact.proof_writer import write_certificate

        if "label" in claim and self._model.outputs == 1:
            # A claim's label names the largest output, so a lone logit is claimed by its sign.
            sign = 1.0 if claim["label"] else -1.0
            claim = {"region": claim["region"], "rows": [[sign]], "offsets": [0.0]}
        if any(self._states(old, claim) for _, old in self._files.saved(example)):
            return
        text = write_certificate(self._model, claim) if within_lp else None
        if text is None:
            self._missing.append(example)
            return
        self._files.save(example, text.encode())

    def print_notes(self) -> None:
        self._files.note_kept()
        if self._missing:
            shown = ", ".join(map(str, sorted(self._missing)[:20]))
            note(
                f"{len(self._missing)} certified example(s) have no certificate, since the "
                f"LP does not prove them beyond rounding: {shown}"
            )

    def _states(self, content: bytes, claim: dict[str, Any]) -> bool:
        try:
            document = json.loads(content)
            return (document["network_sha256"], document["claim"]) == (self._model.sha256, claim)
        except (ValueError, KeyError, TypeError, RecursionError):
            return False


def run_recheck(network: Path, paths: Sequence[Path], as_json: bool) -> bool:
    model = read_onnx(network)
    files = [file for path in paths for file in _files(path)]
    results = []
    for file in files:
        results.append({"file": str(file), **_rechecked(model, file)})
        if not as_json:
            show(printable(_line(results[-1])), flush=True)
    proved = sum(result["proved"] for result in results)
    ok = proved == len(results)
    document = {"format": "dualcheck-recheck", "version": 1, "ok": ok, "certificates": results}
    show(json.dumps(document) if as_json else f"{proved} of {len(results)} proved over the reals.")
    return ok


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.json"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise ValueError(f"{path} holds no .json file; give certificates, or their folder")
    return files


def _rechecked(model: Model, file: Path) -> dict[str, Any]:
    try:
        certificate = parse_certificate(file.read_bytes(), model)
    except OSError as error:
        raise ValueError(f"cannot read {file} ({error.strerror}); give a certificate") from None
    except ValueError as error:
        raise ValueError(
            f"{file} {error}; delete it, and write it again with --certificates"
        ) from None
    try:
        bound, reason = float(recheck(model, certificate).min()), None
    except NotProved as error:
        bound, reason = None, str(error)
    claim = certificate.claim.text
    return {"proved": reason is None, "claim": claim, "bound": bound, "reason": reason}


def _line(result: Mapping[str, Any]) -> str:
    if not result["proved"]:
        return f"{result['file']}: NOT PROVED: {result['reason']}"
    bound = rounded_down(result["bound"])
    return f"{result['file']}: proved, by at least {bound}: {result['claim']}"
