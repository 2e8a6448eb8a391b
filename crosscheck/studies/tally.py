"""Running totals of one gap. Nothing of a neuron is kept beyond the objective it came from."""

from collections.abc import Mapping

import numpy as np

from crosscheck.common.report import Array
from crosscheck.studies.result import Curve, Gap, Outcome

Place = tuple[int, int]  # an example and an objective


class GapTally:
    """`sizes` has the number of shares of each layer in `kinds`, and `shape` is the gap's."""

    def __init__(
        self, kinds: Mapping[str, str], sizes: Mapping[str, int], shape: tuple[int, ...]
    ) -> None:
        self._kinds = kinds
        self._gap = np.full(shape, np.nan)
        self._parts = {name: np.full(shape, np.nan) for name in kinds}
        self._neurons = {name: np.zeros(sizes[name]) for name in kinds if kinds[name] != "input"}

    def add(self, place: Place, gap: float, shares: Mapping[str, Array]) -> None:
        self._gap[place] = gap
        for name, part in self._parts.items():
            part[place] = np.sum(shares.get(name, 0.0))
        for name, total in self._neurons.items():
            total += shares.get(name, 0.0)

    @property
    def count(self) -> float:
        """What totals are divided by: NaN if nothing was added."""
        return float((~np.isnan(self._gap)).sum()) or np.nan

    def gap(self) -> Gap:
        means = {name: total / self.count for name, total in self._neurons.items()}
        return Gap(self._gap, self._parts, means, self._kinds)


class PolicyTally(GapTally):
    def __init__(
        self, kinds: Mapping[str, str], sizes: Mapping[str, int], shape: tuple[int, ...]
    ) -> None:
        super().__init__(kinds, sizes, shape)
        self.lower = np.full(shape, np.nan)
        self.unsound = np.zeros(shape, dtype=bool)
        self.seconds = 0.0
        self._curve: Curve | None = None

    def add_curve(self, curve: Curve) -> None:
        """Runs stop at different steps, and one that has stopped stays where it was."""
        curves = [curve] if self._curve is None else [self._curve, curve]
        steps = np.unique(np.concatenate([one.steps for one in curves]))
        below, above = np.zeros((2, len(steps)))
        for one in curves:
            latest = np.maximum(np.searchsorted(one.steps, steps, side="right") - 1, 0)
            below += one.below[latest]
            above += one.above[latest]
        self._curve = Curve(steps, below, above)

    def outcome(self) -> Outcome:
        curve = self._curve
        return Outcome(
            **vars(self.gap()),
            lower=self.lower,
            unsound=self.unsound,
            seconds=self.seconds,
            convergence=curve
            and Curve(curve.steps, curve.below / self.count, curve.above / self.count),
        )
