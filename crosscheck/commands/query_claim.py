"""A VNN-LIB query as a certificate's claim, and whether proved claims amount to it. No torch."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from crosscheck.vnnlib import Query, Region
from exact.proof import Claim, Model


def complication(query: Query) -> str | None:
    """What makes it more than a query about one file's output over boxes."""
    network = query.networks[0]
    is_coupled = len(query.mixed) or len(set(query.sources.tolist())) < len(query.sources)
    found = {
        "several networks": len(query.networks) > 1,
        "several inputs or outputs": len(network.inputs) + len(network.outputs) > 2,
        "hidden nodes": network.hidden,
        "a condition that couples an input with another variable": is_coupled
        or any(box.constraints for box in query.regions),
    }
    return next((what for what, is_found in found.items() if is_found), None)


def require_plain(query: Query, file: Path) -> None:
    if what := complication(query):
        raise ValueError(f"{file} has {what}, which certificates do not cover")


def claim_of(query: Query, file: Path, model: Model) -> dict[str, Any]:
    """That no case occurs. Regions, cases and terms are numbered as `query_goal` numbers them."""
    require_plain(query, file)
    sizes = query.networks[0].inputs[0].size, query.networks[0].outputs[0].size
    if sizes != (model.inputs, model.outputs):
        raise ValueError(
            f"{file} has {sizes[0]} input(s) and {sizes[1]} output(s), but the network has "
            f"{model.inputs} and {model.outputs} at a batch size of 1; give matching files"
        )
    return claim_of_boxes(query.regions, model)


def claim_of_boxes(boxes: Sequence[Region], model: Model) -> dict[str, Any]:
    ends = np.array([box.outer for box in boxes]).reshape(len(boxes), 2, model.inputs)
    cases = [case for box in boxes for case in box.conjunctions]
    owner = np.arange(len(boxes)).repeat([len(box.conjunctions) for box in boxes] or 0)
    rows, terms, offsets = np.zeros((0, model.outputs)), np.zeros((0, 1), int), np.zeros((0, 1))
    if boxes:
        longest, table = max(map(len, cases)), boxes[0].on_outputs
        conditions = np.array([case + case[:1] * (longest - len(case)) for case in cases])
        used, lines = np.unique(table.row[conditions].ravel(), return_inverse=True)
        rows, terms = table.rows[used], lines.reshape(len(cases), longest)
        offsets = table.offsets[conditions]
    return {
        "regions": {"lower": ends[:, 0], "upper": ends[:, 1]},
        "rows": rows,
        "cases": {"region": owner, "rows": terms, "offsets": offsets},
    }


def cases_left(wanted: Claim, proved: Iterable[Claim]) -> int:
    """How many cases no proved claim has, whole or by one of their terms, in the same box."""
    known = {case for claim in proved for case in _cases(claim)}
    return sum(
        (box, terms) not in known and not any((box, frozenset([term])) in known for term in terms)
        for box, terms in _cases(wanted)
    )


def _cases(claim: Claim) -> Iterator[tuple[bytes, frozenset[tuple[bytes, float]]]]:
    # Adding 0 turns −0 into 0.
    boxes = [box.tobytes() for box in np.hstack([claim.lower, claim.upper]) + 0.0]
    rows = [row.tobytes() for row in claim.rows + 0.0]
    columns = claim.owner.tolist(), claim.terms.tolist(), claim.offsets.tolist()
    for region, terms, offsets in zip(*columns, strict=True):
        yield boxes[region], frozenset(zip(map(rows.__getitem__, terms), offsets, strict=True))
