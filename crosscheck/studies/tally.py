"""Running totals of one policy. Nothing of a neuron is kept beyond the objective it came from."""

from collections.abc import Mapping

import numpy as np

import exact
from crosscheck.common.report import Array
from crosscheck.studies.result import Curve, Outcome


class Tally:
    def __init__(self, network: exact.Network, examples: int, objectives: int) -> None:
        self.lower = np.full((examples, objectives), np.nan)
        self.unsound = np.zeros((examples, objectives), dtype=bool)
        self.seconds = 0.0
        self._inputs = network.inputs
        self._shares = {name: np.zeros(1) for name in network.inputs}
        self._shares.update({name: np.zeros(network.sizes[name]) for name in network.relus})
        self._curve: Curve | None = None

    def add_shares(self, shares: Mapping[str, Array]) -> None:
        for name, share in shares.items():
            self._shares[name] = self._shares.get(name, 0) + share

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

    def outcome(self, lp: Array) -> Outcome:
        solved = np.isfinite(lp).sum() or np.nan
        means = {name: total / solved for name, total in self._shares.items()}
        curve = self._curve
        return Outcome(
            self.lower,
            lp - self.lower,
            self.unsound,
            self.seconds,
            {name: float(parts.sum()) for name, parts in means.items()},
            {name: parts for name, parts in means.items() if name not in self._inputs},
            curve and Curve(curve.steps, curve.below / solved, curve.above / solved),
        )
