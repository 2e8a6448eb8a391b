"""Collects what the checks measure, and turns it into a report."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crosscheck.common.report import CONDITIONS, Array, Finding, Report


class Ledger:
    """Findings come in with an example's position in the batch, and go out with its number."""

    def __init__(self, examples: Sequence[int], objectives: int, duals: Sequence[str]) -> None:
        def blank() -> Array:
            return np.full((len(examples), objectives), np.nan)

        self.examples = examples
        self.lp, self.replayed, self.proved = blank(), blank(), blank()
        self.dual = {name: blank() for name in duals}
        self.kkt: dict[str, dict[str, Array]] = defaultdict(
            lambda: {condition: blank() for condition in CONDITIONS}
        )
        self._worst: dict[str, float] = {}
        self._failures: list[Finding] = []
        self._assumptions: list[Finding] = []

    def judge(self, finding: Finding, allowed: float) -> None:
        """Record a measured error. It fails unless it is at most `allowed`, so NaN fails."""
        size = math.inf if math.isnan(finding.size) else max(float(finding.size), 0.0)
        self._worst[finding.check] = max(self._worst.get(finding.check, 0.0), size)
        if not size <= allowed or size == math.inf:
            self._failures.append(self._numbered(replace(finding, size=size)))

    def fail(self, finding: Finding) -> None:
        self.judge(finding, allowed=-1)

    def assume(self, finding: Finding) -> None:
        self._worst.setdefault(finding.check, 0.0)
        self._assumptions.append(self._numbered(finding))

    def is_clear(self, example: int) -> bool:
        """Whether nothing has failed, and nothing is assumed of this example."""
        assumed = {finding.example for finding in self._assumptions}
        return not self._failures and self.examples[example] not in assumed

    def report(self) -> Report:
        return Report(
            self.examples,
            self.lp,
            self.dual,
            self.replayed,
            dict(self.kkt),
            self._worst,
            tuple(self._failures),
            tuple(self._assumptions),
            self.lp - self.proved,
            self.proved,
        )

    def _numbered(self, finding: Finding) -> Finding:
        return replace(finding, example=self.examples[finding.example])
