"""What an audit finds, and its two renderings: a table and JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from crosscheck.common.report import Array, plain, table
from crosscheck.common.terminal import printable

FORMAT_VERSION = 1
SHOWN, SAVED = 2, 10  # the worst findings of each layer, in the text and in JSON
STATUSES = ("proved", "refuted", "open")

Status = Literal["proved", "refuted", "open"]
Kind = Literal["lines", "box", "outputs"]


@dataclass(frozen=True, eq=False, repr=False)
class Side:
    """The lower or the upper ends of some claims. Every array has the tool's own shape.

    The true extreme lies between `proved`, our bound on it, and `reached`, a value that is taken.
    For a line all three are offsets, at the tool's own slope.
    """

    name: Literal["lower", "upper"]
    claimed: Array
    status: NDArray[np.str_]
    proved: Array
    reached: Array
    witnesses: Callable[[int], tuple[Array, ...]]  # by flat position

    @property
    def sign(self) -> int:
        return 1 if self.name == "lower" else -1

    @property
    def error(self) -> Array:
        """How far each refuted claim is off, and 0 for the others."""
        with np.errstate(invalid="ignore"):
            return np.where(self.status == "refuted", self.sign * (self.claimed - self.reached), 0)

    @property
    def is_claimed(self) -> NDArray[np.bool_]:
        return self.claimed != -self.sign * math.inf

    def witness(self, *index: int) -> tuple[Array, ...]:
        """What refutes this entry: each input of the model, or for a line each of its layer's."""
        if self.status[index] != "refuted":
            raise ValueError(f"the claim at {index} is {self.status[index]}, and has no witness")
        return self.witnesses(int(np.ravel_multi_index(index, self.status.shape)) if index else 0)


@dataclass(frozen=True)
class Entry:
    """One claim that is refuted or open. `index` is its place in the tool's array."""

    name: str
    kind: Kind
    layer: str | None
    side: str
    index: tuple[int, ...]
    status: Status
    claimed: float
    proved: float
    reached: float
    error: float
    witness: tuple[Array, ...] | None = field(compare=False, repr=False)

    def __str__(self) -> str:
        what = "line's offset" if self.kind == "lines" else "bound"
        claim = f"{title_of(self)} {list(self.index)}: the {self.side} {what} {self.claimed:.7g}"
        if self.witness is not None and self.kind == "lines":
            z = ", ".join(f"{value:.7g}" for part in self.witness for value in part.flat)
            return f"{claim} is off by {self.error:.3g} at z = {z}"
        if self.witness is not None:
            return f"{claim} is off by {self.error:.3g}: an input gives {self.reached:.7g}"
        if any(map(math.isnan, (self.claimed, self.reached))):
            return f"{claim} cannot be tested, since a number in it is NaN or out of range"
        low, high = sorted([self.proved, self.reached])
        return f"{claim} is open: the true one is in [{low:.7g}, {high:.7g}]"


@dataclass(frozen=True, eq=False, repr=False)
class Verdicts:
    """On all that was claimed under one `name`. `layer` is our name for it.

    `gap` is the mean distance by which a claim is looser than our best bound, and is negative if it
    is tighter. `ratio` is the claimed width over ours, each measured from the value at the centre.
    """

    name: str
    kind: Kind
    layer: str | None
    lower: Side
    upper: Side
    gap: float
    ratio: float

    @property
    def counts(self) -> dict[str, int]:
        """An infinite end claims nothing, and is not counted."""
        claimed = np.concatenate(
            [side.status[side.is_claimed] for side in (self.lower, self.upper)]
        )
        return {status: int((claimed == status).sum()) for status in STATUSES}

    @property
    def status(self) -> Status:
        counts = self.counts
        return "refuted" if counts["refuted"] else "open" if counts["open"] else "proved"

    def worst(self, status: Status, count: int) -> list[Entry]:
        """The refuted claims with the largest errors, or the open ones with the widest ranges."""
        found = []
        for side in self.lower, self.upper:
            with np.errstate(invalid="ignore"):
                sizes = side.error if status == "refuted" else abs(side.reached - side.proved)
            places = np.flatnonzero(side.status == status)
            sizes = np.nan_to_num(sizes.ravel()[places], nan=math.inf)
            found += [(sizes[k], side, places[k]) for k in np.argsort(-sizes, stable=True)[:count]]
        found.sort(key=lambda one: -one[0])
        return [self._entry(side, int(place), status) for _, side, place in found[:count]]

    def _entry(self, side: Side, place: int, status: Status) -> Entry:
        index = tuple(map(int, np.unravel_index(place, side.status.shape)))
        arrays = side.claimed, side.proved, side.reached, side.error
        claimed, proved, reached, error = (array.item(place) for array in arrays)
        witness = side.witnesses(place) if status == "refuted" else None
        where = self.name, self.kind, self.layer, side.name, index
        return Entry(*where, status, claimed, proved, reached, error, witness)

    def __repr__(self) -> str:
        return f"Verdicts({title_of(self)}, {self.counts})"


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """`claims` is in the network's order. `unmatched` says why each other claim was not tested."""

    claims: tuple[Verdicts, ...]
    unmatched: Mapping[str, str]

    @property
    def status(self) -> Status:
        """Bounds that are all infinite claim nothing, and must not pass for audited."""
        counts = self.counts
        if counts["refuted"]:
            return "refuted"
        return "open" if counts["open"] or self.unmatched or not counts["proved"] else "proved"

    def __bool__(self) -> bool:
        """Whether everything is proved, so that `assert audit(...)` can fail."""
        return self.status == "proved"

    @property
    def outputs(self) -> Verdicts | None:
        return next(iter(self._of_kind("outputs").values()), None)

    @property
    def intermediate(self) -> dict[str, Verdicts]:
        return self._of_kind("box")

    @property
    def lines(self) -> dict[str, Verdicts]:
        return self._of_kind("lines")

    @property
    def counts(self) -> dict[str, int]:
        every = [verdicts.counts for verdicts in self.claims]
        return {status: sum(counts[status] for counts in every) for status in STATUSES}

    @property
    def fault(self) -> Entry | None:
        """The worst claim of the first layer at fault. Later layers may only inherit its error."""
        return next(self.entries("refuted", 1), None)

    def entries(self, status: Status, count: int) -> Iterator[Entry]:
        return (entry for verdicts in self.claims for entry in verdicts.worst(status, count))

    @property
    def summary(self) -> str:
        counts = self.counts
        total = f"{sum(counts.values()):,} claim(s)"
        untested = f" {len(self.unmatched)} name(s) matched no layer." if self.unmatched else ""
        if (fault := self.fault) is not None:
            ours = f", our layer {fault.layer!r}" if fault.layer not in (None, fault.name) else ""
            first = f"The first fault is in {title_of(fault)}{ours}."
            return f"REFUTED: {counts['refuted']:,} of {total} are false. {first}{untested}"
        if not any(counts.values()):
            return f"OPEN: nothing was tested.{untested or ' Every end is infinite.'}"
        if self.status == "open":
            left = f"{counts['proved']:,} of {total} are proved, and {counts['open']:,} are open."
            return f"OPEN: nothing is refuted. {left}{untested}"
        return f"PROVED: all {total} hold."

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                title_of(own),
                own.layer or "-",
                *(f"{count:,}" for count in own.counts.values()),
                f"{error:.3g}" if (error := _worst_error(own)) else "-",
                "-" if math.isnan(own.gap) else f"{own.gap:.3g}",
                "-" if math.isnan(own.ratio) else f"{own.ratio:.3g}",
            ]
            for own in self.claims
        ]
        return ["claim", "our layer", *STATUSES, "worst error", "looser by", "width / ours"], rows

    def findings(self, count: int) -> dict[str, list[str]]:
        """Lists of sentences, by their heading. None is empty."""
        lists = {
            "Refuted, first layers first": [*map(str, self.entries("refuted", count))],
            "Open": [*map(str, self.entries("open", count))],
            "Not tested": [f"{name}: {reason}" for name, reason in self.unmatched.items()],
        }
        return {heading: lines for heading, lines in lists.items() if lines}

    def __str__(self) -> str:
        blocks = [
            "\n  ".join([f"{heading}:", *map(printable, lines)])
            for heading, lines in self.findings(SHOWN).items()
        ]
        return "\n\n".join([table(*self.table()), *blocks, printable(self.summary)])

    def __repr__(self) -> str:
        return f"Audit({printable(self.summary)})"

    def to_json(self) -> str:
        """Strict JSON, with null for NaN and infinity."""
        keys = "name", "kind", "layer", "status", "counts", "gap", "ratio"
        arrays = "status", "claimed", "proved", "reached"
        claims = [
            {key: getattr(own, key) for key in keys}
            | {s.name: {key: getattr(s, key) for key in arrays} for s in (own.lower, own.upper)}
            | {"refuted": [vars(entry) for entry in own.worst("refuted", SAVED)]}
            for own in self.claims
        ]
        fault = self.fault
        document = {
            "format": "dualcheck-audit",
            "version": FORMAT_VERSION,
            **{key: getattr(self, key) for key in ("status", "summary", "counts", "unmatched")},
            "fault": fault and vars(fault),
            "claims": claims,
        }
        return json.dumps(plain(document), allow_nan=False)

    def _of_kind(self, kind: Kind) -> dict[str, Verdicts]:
        return {verdicts.name: verdicts for verdicts in self.claims if verdicts.kind == kind}


def title_of(claim: Entry | Verdicts) -> str:
    return "the outputs" if claim.kind == "outputs" else f"the {claim.kind} of {claim.name!r}"


def _worst_error(verdicts: Verdicts) -> float:
    return float(max(side.error.max(initial=0) for side in (verdicts.lower, verdicts.upper)))
