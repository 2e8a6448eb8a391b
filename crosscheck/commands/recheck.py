"""The work behind `dualcheck recheck`. It needs no torch and no solver."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from crosscheck.commands.query_claim import cases_left, claim_of
from crosscheck.common.report import rounded_down
from crosscheck.common.terminal import printable, show
from crosscheck.vnnlib import read_query
from exact.proof import Claim, Model, NotProved, parse_certificate, read_onnx, recheck
from exact.proof.certificate import Certificate
from exact.proof.layers import LARGEST
from exact.proof.stored import MOST_BYTES


def run_recheck(
    network: Path,
    paths: Sequence[Path],
    as_json: bool,
    query: Path | None = None,
    as_real: bool = False,
) -> bool:
    model = read_onnx(network)
    files = [file for path in paths for file in _files(path)]
    wanted = query and Claim.of(claim_of(read_query(query, as_real), query, model), model)
    results, proved = [], []
    for file in files:
        certificate = _read(model, file)
        results.append({"file": str(file), **_rechecked(model, certificate)})
        if wanted and results[-1]["proved"]:
            proved.append(certificate.claim)
        if not as_json:
            show(printable(_line(results[-1])), flush=True)
    count = sum(result["proved"] for result in results)
    ok, text = count == len(results), f"{count} of {len(results)} proved over the reals."
    document: dict[str, Any] = {"certificates": results}
    if wanted:
        left, cases = cases_left(wanted, proved), len(wanted.owner)
        ok, document["query"] = ok and not left, {"file": str(query), "cases": cases, "left": left}
        verdict = f"NOT PROVED: no proved claim has {left:,} of its {cases:,} case(s)"
        text += "\n" + printable(f"{query}: {verdict if left else 'unsat'}")
    document = {"format": "dualcheck-recheck", "version": 1, "ok": ok, **document}
    show(json.dumps(document) if as_json else text)
    return ok


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.json"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise ValueError(f"{path} holds no .json file; give certificates, or their folder")
    return files


def _read(model: Model, file: Path) -> Certificate:
    try:
        if file.stat().st_size > MOST_BYTES:
            raise ValueError(f"is too large: it has more than {MOST_BYTES:,} bytes")
        return parse_certificate(file.read_bytes(), model)
    except OSError as error:
        raise ValueError(f"cannot read {file} ({error.strerror}); give a certificate") from None
    except ValueError as error:
        raise ValueError(
            f"{file} {error}; give its network, or delete it and write it again"
        ) from None


def _rechecked(model: Model, certificate: Certificate) -> dict[str, Any]:
    try:
        # With no case or no input, any number is a bound, and JSON has no infinity.
        bound, reason = float(recheck(model, certificate).min(initial=LARGEST)), None
    except NotProved as error:
        bound, reason = None, str(error)
    claim = certificate.claim.text
    return {"proved": reason is None, "claim": claim, "bound": bound, "reason": reason}


def _line(result: Mapping[str, Any]) -> str:
    if not result["proved"]:
        return f"{result['file']}: NOT PROVED: {result['reason']}"
    bound = rounded_down(result["bound"])
    return f"{result['file']}: proved, by at least {bound}: {result['claim']}"
