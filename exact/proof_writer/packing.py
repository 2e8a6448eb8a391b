"""A certificate as JSON of version 2."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from exact.proof import Claim, Model
from exact.proof.certificate import FORMAT, VERSION, Certificate
from exact.proof.hints import KINDS, Table
from exact.proof.stored import TYPES, load

READABLE = 32  # An array of so few entries is written out.
FEW_TABLES = 16  # of one kind and type. More are joined, though that leaves gaps in them.


def packed(array: np.ndarray) -> Any:
    """In the smallest type that holds it exactly."""
    if 0 < array.size <= READABLE:
        return array.tolist()
    with np.errstate(over="ignore"):
        names = ("int32",) if array.dtype.kind in "ib" else ("float16", "float32", "float64")
        name = next(name for name in names if np.array_equal(array.astype(name, copy=False), array))
    entries = np.ascontiguousarray(array, TYPES[name]).reshape(-1, 1).view(np.uint8)
    deflated = base64.b64encode(zlib.compress(entries.T.tobytes(), 4)).decode()
    return {"type": name, "shape": list(array.shape), "deflated": deflated}


def claim_in(stated: dict[str, Any], model: Model) -> Claim:
    """The claim as the checker will read it from the file."""
    return Claim.of(load(json.dumps(stated, default=packed)), model)


def text_of(certificate: Certificate, claim: dict[str, Any]) -> str:
    trees, (ends,), leaves = certificate.trees, certificate.ends, certificate.leaves
    document = {
        "format": FORMAT,
        "version": VERSION,
        "network_sha256": certificate.network_sha256,
        "claim": claim,
        "trees": {key: getattr(trees, key) for key in ("regions", "neuron", "point", "sweep")},
        "ends": {
            "node": ends.node,
            "neuron": ends.neuron,
            "upper": (ends.sign < 0).astype(int),
            "multipliers": [table._asdict() for table in ends.hints.tables],
        },
        "leaves": {
            "node": leaves.node,
            "case": leaves.case,
            "weights": leaves.weights,
            "multipliers": [table._asdict() for table in leaves.hints.tables],
        },
    }
    return json.dumps(document, allow_nan=False, default=packed) + "\n"


def joined(tables: Iterable[Table]) -> tuple[Table, ...]:
    """The same multipliers in few tables, since each pass is looked up in every one."""
    groups: dict[tuple, list[Table]] = {}
    for table in tables:
        if table.values.size:
            # A table of ν has no value that stands for a gap.
            own = table.neurons.tobytes() if table.kind == "nu" else b""
            groups.setdefault((KINDS.index(table.kind), table.values.itemsize, own), []).append(
                table
            )
    return tuple(_join(run) for _, group in sorted(groups.items()) for run in _runs(group))


def _runs(tables: list[Table]) -> Iterator[list[Table]]:
    count = 1 if tables[0].kind == "nu" else FEW_TABLES
    length = -(-len(tables) // count)
    return (tables[start : start + length] for start in range(0, len(tables), length))


def _join(tables: list[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    passes = np.unique(np.concatenate([table.passes for table in tables]))
    neurons = np.unique(np.concatenate([table.neurons for table in tables]))
    kind, dtype = tables[0].kind, tables[0].values.dtype
    values = np.full((len(passes), len(neurons)), -1 if kind == "alpha" else 0, dtype)
    for table in tables:
        at = np.ix_(passes.searchsorted(table.passes), neurons.searchsorted(table.neurons))
        values[at] = table.values
    return Table(kind, passes, neurons, values)
