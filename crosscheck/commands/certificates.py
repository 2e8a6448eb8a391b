"""Writes certificates for `check`, `certify` and `verify`. It loads torch only to search."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosscheck.commands.example_files import ExampleFiles
from crosscheck.commands.query_claim import claim_of, require_plain
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.common.outputs import write_bytes, writing_to
from crosscheck.common.terminal import note
from crosscheck.pages.markup import require_writable
from crosscheck.vnnlib import Query
from exact.proof import Model, NotProved, read_onnx
from exact.proof.stored import MOST_BYTES
from exact.proof_writer import claim_in, packed, write_certificate

if TYPE_CHECKING:
    import fastdual
    from crosscheck.bridge.checker_graph import Matched
    from fastdual.branch import Tree


class CertificateFolder:
    """Refuses a network or a region that certificates do not cover, before any work is done."""

    def __init__(
        self,
        folder: Path,
        network: Path,
        inputs: int,
        p: float = math.inf,
        seconds: float = TIME_LIMIT,
    ) -> None:
        if p != math.inf:
            raise ValueError("certificates cover boxes and --norm inf; leave out --certificates")
        self.model, self._network, self._seconds = read_onnx(network), network, seconds
        if self.model.inputs != inputs:
            raise ValueError(f"{network}: certificates need a batch size that is dynamic or 1")
        self._files = ExampleFiles(folder, ".json")
        self._missing: list[int] = []

    @cached_property
    def _own_graph(self) -> Matched | None:
        import fastdual
        from crosscheck.bridge.checker_graph import matched

        return matched(fastdual.load_onnx(self._network), self.model)

    @property
    def takes_trees(self) -> bool:
        """Whether the record of a search on the network's own graph is of use."""
        return self._own_graph is not None

    def write(
        self, example: int, claim: dict[str, Any], within_lp: bool, trees: Sequence[Tree] = ()
    ) -> None:
        if "label" in claim and self.model.outputs == 1:
            # A claim's label names the largest output, so a lone logit is claimed by its sign.
            sign = 1.0 if claim["label"] else -1.0
            claim = {"region": claim["region"], "rows": [[sign]], "offsets": [0.0]}
        if any(_states(old, self.model, claim) for _, old in self._files.saved(example)):
            return
        text = write_certificate(self.model, claim) if within_lp else None
        if text is None:
            from crosscheck.commands.tree_certificate import certificate_of

            with suppress(NotProved):
                text = certificate_of(self.model, claim, self._own_graph, trees, self._seconds)
        if text is None:
            self._missing.append(example)
        else:
            self._files.save(example, text.encode())

    def print_notes(self) -> None:
        self._files.note_kept()
        if self._missing:
            shown = ", ".join(map(str, sorted(self._missing)[:20]))
            note(
                f"{len(self._missing)} certified example(s) have no certificate, since they hold "
                f"by no more than rounding, or need a longer --time-limit: {shown}"
            )


class QueryCertificate:
    """Refuses a network, a query or a file that it cannot serve, before any work is done."""

    def __init__(self, file: Path, network: Path, query: Query, query_file: Path) -> None:
        require_plain(query, query_file)
        self._file, self._model = file, read_onnx(network)
        self._claim = claim_of(query, query_file, self._model)
        try:
            claim_in(self._claim, self._model)
        except ValueError as error:
            raise ValueError(f"certificates do not cover {query_file} ({error})") from None
        with writing_to(file), suppress(FileNotFoundError):
            if file.is_file() and file.stat().st_size:
                with file.open("rb") as stream:
                    if not _states(stream.read(MOST_BYTES), self._model, self._claim):
                        raise ValueError(
                            f"{file} holds something other than a certificate for this query and "
                            "network; give --certificate another name, or delete the file"
                        )
        require_writable(file)
        self._own_graph: Matched | None = None
        self._trees: list[Tree] = []

    def trees_for(self, graph: fastdual.Graph) -> list[Tree] | None:
        """The list to which a search on this graph should add its record, if that is of use."""
        from crosscheck.bridge.checker_graph import matched

        self._own_graph = matched(graph, self._model)
        return self._trees if self._own_graph else None

    def write(self, seconds: float) -> None:
        from crosscheck.commands.tree_certificate import certificate_of

        try:
            text = certificate_of(self._model, self._claim, self._own_graph, self._trees, seconds)
        except NotProved as error:
            raise NotProved(f"the verdict stands, but it has no certificate: {error}") from None
        write_bytes(self._file, text.encode())


def _states(content: bytes, model: Model, claim: dict[str, Any]) -> bool:
    try:
        document, stated = json.loads(content), json.loads(json.dumps(claim, default=packed))
        return (document["network_sha256"], document["claim"]) == (model.sha256, stated)
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
