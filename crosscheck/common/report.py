"""The result of a cross-check, and its two renderings: a table and JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosscheck.common.terminal import printable

Array = NDArray[np.float64]

FORMAT_VERSION = 1
CHECKS = ("import", "boxes", "kkt", "weak duality", "tightness")
CONDITIONS = ("primal", "dual", "stationarity", "complementarity")
FINDINGS_SHOWN = 3  # for each check; JSON has them all
NAMES_SHOWN = 6


@dataclass(frozen=True)
class Finding:
    """One failure or assumption. `witness` is, by input name, a point that shows it."""

    check: str
    layer: str
    size: float
    example: int
    message: str
    objective: int | None = None
    witness: Mapping[str, Array] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        objective = "" if self.objective is None else f", objective {self.objective}"
        return (
            f"{self.check}: layer {self.layer!r}, error {self.size:.3g} "
            f"(example {self.example}{objective}): {printable(self.message)}"
        )


@dataclass(frozen=True)
class RuleUse:
    """The nonlinear layers on which an α rule is called, and those that take CROWN's α instead."""

    called_on: tuple[str, ...]
    not_called_on: tuple[str, ...]

    def label(self, policy: str) -> str:
        """The heading for its numbers, which must not pass for the rule's own if they are not."""
        if not self.called_on:
            return f"{policy} (not called)"
        return f"{policy} (with crown)" if self.not_called_on else policy

    def note(self, policy: str) -> str:
        """Empty if the rule chose every α."""
        if self.called_on and self.not_called_on:
            return (
                f"The rule {policy!r} was called only on {_layers(self.called_on)}. "
                f"CROWN chose α on {_layers(self.not_called_on)}."
            )
        if self.not_called_on:
            return (
                f"The rule {policy!r} was NOT called, and its numbers are CROWN's: "
                f"a rule cannot choose α on {_layers(self.not_called_on)}."
            )
        return "" if self.called_on else f"The rule {policy!r} was NOT called: no layer has an α."


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Arrays are (examples, objectives), with NaN where a failure left no value.

    lp: the optimum of the LP with every box.
    dual: J over the same boxes, by policy. "lp" is J at the parameters recovered from the LP.
    replayed: the objective's real value at the LP's minimiser; the true minimum is at most this.
    kkt: the four residuals at the LP's minimiser, for the LP's multipliers ("lp") and for each
        policy's backward pass. A loose α breaks complementarity and nothing else.
    worst: the largest error of each check that ran, passed or not.
    assumptions: supplied boxes that were neither proved nor refuted.
    rounding: lp − proved.
    proved: a lower bound over the reals, which rests on no supplied box and no layer under test.
        It is NaN where a box was assumed, and from the first failure on.
    rules: for each policy that is a function, where it was called. "intermediate" is the boxes'.
    """

    examples: Sequence[int]
    lp: Array
    dual: Mapping[str, Array]
    replayed: Array
    kkt: Mapping[str, Mapping[str, Array]]
    worst: Mapping[str, float]
    failures: tuple[Finding, ...]
    assumptions: tuple[Finding, ...]
    rounding: Array | float = 0.0
    proved: Array | float = math.nan
    rules: Mapping[str, RuleUse] = field(default_factory=dict, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether all five checks ran and none failed. There may still be `assumptions`."""
        return not self.failures and all(check in self.worst for check in CHECKS)

    def __bool__(self) -> bool:
        """The same as `ok`, so that `assert check(...)` fails when a check does."""
        return self.ok

    @property
    def certified(self) -> NDArray[np.bool_]:
        """For each example, whether every objective is proved positive, with nothing assumed."""
        assumed = np.isin(self.examples, [finding.example for finding in self.assumptions])
        return self.ok & ~assumed & (np.broadcast_to(self.proved, self.lp.shape) > 0).all(1)

    @property
    def verdicts(self) -> list[str]:
        violated = self.ok & (self.replayed < 0).any(1)
        return np.select([self.certified, violated], ["certified", "violated"], "unknown").tolist()

    @property
    def summary(self) -> str:
        """The outcome in a line. Only a report with nothing assumed says that it passed."""
        if not self.ok:
            return "The cross-check FAILED."
        if not self.assumptions:
            return "All five checks passed."
        layers = _layers([finding.layer for finding in self.assumptions])
        examples = _some([str(finding.example) for finding in self.assumptions])
        return (
            f"No check failed, but the box of {layers} is ASSUMED, not proved, for example(s) "
            f"{examples}. Their bounds hold only if it does."
        )

    def to_json(self) -> str:
        """Strict JSON, with null for NaN and infinity."""
        keys = ("ok", "summary", "examples", "certified", "lp", "dual", "replayed", "kkt")
        checks = {c: {"status": self.status(c), "worst": self.worst.get(c)} for c in CHECKS}
        document = {
            "format": "dualcheck-report",
            "version": FORMAT_VERSION,
            **{key: getattr(self, key) for key in keys},
            "checks": checks,
            "failures": [vars(finding) for finding in self.failures],
            "assumptions": [vars(finding) for finding in self.assumptions],
            "rules": {name: vars(use) for name, use in self.rules.items()},
        }
        return json.dumps(plain(document), allow_nan=False)

    def __str__(self) -> str:
        blocks = [
            "Least objective of each example:\n" + self._bounds_table(),
            *rule_notes(self.rules),
            table(*checks_table(self)),
            _listed("Failures", self.failures),
            _listed("Assumptions, which certify nothing", self.assumptions),
            self.summary,
        ]
        return "\n\n".join(filter(None, blocks))

    def __repr__(self) -> str:
        failures, assumptions = (
            list(map(str, findings[:FINDINGS_SHOWN]))
            for findings in (self.failures, self.assumptions)
        )
        return f"Report(ok={self.ok}, failures={failures}, assumptions={assumptions})"

    def status(self, check: str) -> str:
        """One of "passed", "failed", "assumed" or "not run"."""
        if any(finding.check == check for finding in self.failures):
            return "failed"
        if any(finding.check == check for finding in self.assumptions):
            return "assumed"
        return "passed" if check in self.worst else "not run"

    def _bounds_table(self) -> str:
        policies = {
            policy_label(name, self.rules): values
            for name, values in self.dual.items()
            if name not in ("zero", "one", "random", "lp")
        }
        columns = {
            **policies,
            "dual at LP": self.dual["lp"],
            "LP": self.lp,
            "replayed": self.replayed,
        }
        verdicts = self.verdicts
        rows = [
            [str(example), *(f"{values[i].min():.5g}" for values in columns.values()), verdicts[i]]
            for i, example in enumerate(self.examples)
        ]
        return table(["example", *columns, "verdict"], rows)


def policy_label(policy: str, rules: Mapping[str, RuleUse]) -> str:
    return rules[policy].label(policy) if policy in rules else policy


def rule_notes(rules: Mapping[str, RuleUse]) -> list[str]:
    notes = [use.note(policy) for policy, use in rules.items()]
    return [note for note in notes if note]


def checks_table(report: Report) -> tuple[list[str], list[list[str]]]:
    worst = {check: f"{size:.1e}" for check, size in report.worst.items()}
    rows = [[check, report.status(check), worst.get(check, "-")] for check in CHECKS]
    return ["check", "result", "worst error"], rows


def table(header: list[str], rows: list[list[str]]) -> str:
    """Plain text, with the first column to the left and the others to the right."""
    header, *rows = ([*map(printable, line)] for line in (header, *rows))
    first, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return "\n".join(
        "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)])
        for line in (header, *rows)
    )


def rounded_down(bound: float) -> str:
    """Six digits. Rounding to the nearest could print more than was proved."""
    return f"{float(Context(prec=6, rounding=ROUND_FLOOR).plus(Decimal(repr(bound)))):.6g}"


def rounded_up(bound: float) -> str:
    return f"{0.0 - float(rounded_down(-bound)):.6g}"


def _layers(names: Sequence[str]) -> str:
    return f"layer(s) {_some([repr(name) for name in names])}"


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - NAMES_SHOWN
    return ", ".join(distinct[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _listed(title: str, findings: tuple[Finding, ...]) -> str:
    lines = []
    for check in CHECKS:
        own = sorted((f for f in findings if f.check == check), key=lambda f: -f.size)
        if check == "boxes":
            # A wrong box causes larger errors after it, so the earliest layer is listed first.
            layers = [f.layer for f in findings if f.check == check]
            own.sort(key=lambda f: layers.index(f.layer))
        lines += [f"  {finding}" for finding in own[:FINDINGS_SHOWN]]
        if len(own) > FINDINGS_SHOWN:
            lines.append(f"  {check}: and {len(own) - FINDINGS_SHOWN} more")
    return "\n".join([f"{title}:", *lines]) if lines else ""


def plain(value: Any) -> Any:
    """The value in the types of strict JSON, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
