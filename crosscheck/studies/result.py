"""The result of an α study, and its JSON."""

from __future__ import annotations

import heapq
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosscheck.common.report import Array, Finding, RuleUse, plain

Mask = NDArray[np.bool_]

FORMAT_VERSION = 1
NEURONS_IN_JSON = 20
ROUNDING = 1e-12  # a neuron with less of the gap than this is not to blame
# Most optimal α are 0 or 1, so each end has a bin to itself, as wide as a solver's error.
ALPHA_EDGES = (0.0, 1e-4, *(tenths / 10 for tenths in range(1, 10)), 1 - 1e-4, 1.0)


class Neuron(NamedTuple):
    layer: str
    position: int  # in the flattened layer
    gap: float


@dataclass(frozen=True, eq=False)
class Curve:
    """An optimiser's mean distance from the LP after each of `steps`."""

    steps: Array
    below: Array  # LP − the best dual bound so far
    above: Array  # the best feasible value so far − LP


@dataclass(frozen=True, eq=False)
class Gap:
    """The difference between two values, divided among the inputs and the relaxed layers.

    gap: (examples, objectives), NaN where an LP failed. Means leave those out.
    parts: by layer, (examples, objectives). They add up to `gap`.
    by_neuron: by layer, each neuron's part of the mean gap, flattened. Inputs are left out.
    kinds: by layer, its kind of relaxation: its op, "input", or "box" for a box that no op reads.
    """

    gap: Array
    parts: Mapping[str, Array]
    by_neuron: Mapping[str, Array]
    kinds: Mapping[str, str]

    @property
    def by_layer(self) -> dict[str, float]:
        """Each layer's part of the mean gap."""
        known = ~np.isnan(self.gap)
        return {
            layer: float(part[known].mean()) if known.any() else math.nan
            for layer, part in self.parts.items()
        }

    @property
    def by_kind(self) -> dict[str, float]:
        """The same, added up over the layers of each kind."""
        totals = dict.fromkeys(self.kinds.values(), 0.0)
        for layer, part in self.by_layer.items():
            totals[self.kinds[layer]] += part
        return totals

    @property
    def statistics(self) -> dict[str, float]:
        """The mean, median and max of the gap."""
        known = self.gap[~np.isnan(self.gap)]
        measures: dict[str, Any] = {"mean": np.mean, "median": np.median, "max": np.max}
        return {key: float(of(known)) if known.size else math.nan for key, of in measures.items()}

    def worst_neurons(self, count: int) -> list[Neuron]:
        """The neurons with the largest parts of the mean gap, largest first."""
        candidates = (
            Neuron(layer, int(position), float(parts[position]))
            for layer, parts in self.by_neuron.items()
            for position in np.argsort(-parts)[:count]
            if parts[position] > ROUNDING
        )
        return heapq.nlargest(count, candidates, key=lambda neuron: neuron.gap)


@dataclass(frozen=True, eq=False)
class Outcome(Gap):
    """One policy at one ε. Its gap is LP − J.

    lower: (examples, objectives), the dual's bound J, rounded outward.
    unsound: where J is above the LP by more than the tolerance, or rests on a false claim.
    seconds: for all examples, without finding the boxes.
    convergence: None unless the policy is an optimiser that knows its gap.
    """

    lower: Array
    unsound: Mask
    seconds: float
    convergence: Curve | None

    @property
    def certified(self) -> Mask:
        """For each example, whether every objective's bound is positive and not unsound."""
        return np.asarray(((self.lower > 0) & ~self.unsound).all(1))


@dataclass(frozen=True, eq=False)
class Trial:
    """The LP and every policy at one ε, over the same boxes.

    eps: None if the region has no single radius.
    lp: (examples, objectives), NaN where the solver failed.
    optimal_alpha: by ReLU, how often the LP's α fell in each bin of `ALPHA_EDGES`. Only unstable
        neurons with v̂ < 0 count, since α does nothing on the others.
    lp_proved: `lp` less a bound on its rounding, which is what certifies.
    attack: the least value found at a real input. The true minimum lies between `lp` and this.
    boxes: what the LP gains over the study's `tighter` boxes. None if it was given none.
    relaxation: the rest of `attack` − `lp`.
    faults: the planes and boxes that turned out to be false.
    """

    eps: float | None
    lp: Array
    lp_seconds: float
    box_seconds: float
    policies: Mapping[str, Outcome]
    optimal_alpha: Mapping[str, Array]
    lp_proved: Array
    attack: Array
    boxes: Gap | None
    relaxation: Gap
    faults: tuple[Finding, ...]

    @property
    def above_lp(self) -> dict[str, Gap]:
        """The gaps that no α can close, which add up to `attack` − `lp`."""
        gaps = {"boxes": self.boxes, "relaxation": self.relaxation}
        return {source: gap for source, gap in gaps.items() if gap is not None}

    @property
    def lp_certified(self) -> Mask:
        return np.asarray((self.lp_proved > 0).all(1))

    @property
    def lp_failures(self) -> int:
        return int(np.isnan(self.lp).sum())


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults:
    """One `Trial` for each ε, in the order given. `intermediate` names the boxes.

    assumed: the layers whose boxes were supplied. The study does not audit them.
    rules: for each policy that is a function, where it was called.
    tighter: names the boxes behind each trial's `boxes`.
    """

    examples: Sequence[int]
    intermediate: str
    trials: tuple[Trial, ...]
    assumed: tuple[str, ...] = ()
    rules: Mapping[str, RuleUse] = field(default_factory=dict)
    tighter: str | None = None

    @property
    def policies(self) -> list[str]:
        return list(self.trials[0].policies)

    @property
    def unsound(self) -> list[str]:
        """The policies that rose above the LP anywhere, or rest on a false plane or box."""
        return [
            name
            for name in self.policies
            if any(trial.policies[name].unsound.any() for trial in self.trials)
        ]

    def to_json(self) -> str:
        """Strict JSON, with null for NaN and infinity."""
        document = {
            "format": "dualcheck-study",
            "version": FORMAT_VERSION,
            "examples": self.examples,
            "intermediate": self.intermediate,
            "tighter": self.tighter,
            "assumed": self.assumed,
            "rules": {name: vars(use) for name, use in self.rules.items()},
            "unsound": self.unsound,
            "alpha_edges": ALPHA_EDGES,
            "trials": [_trial_document(trial) for trial in self.trials],
        }
        return json.dumps(plain(document), allow_nan=False)

    def __repr__(self) -> str:
        eps = [trial.eps for trial in self.trials]
        return f"Study(eps={eps}, policies={self.policies}, unsound={self.unsound})"


def _trial_document(trial: Trial) -> dict[str, Any]:
    return {
        "eps": trial.eps,
        "box_seconds": trial.box_seconds,
        "lp": {
            "lower": trial.lp,
            "certified": trial.lp_certified.mean(),
            "failures": trial.lp_failures,
            "seconds": trial.lp_seconds,
        },
        "policies": {name: _outcome_document(one) for name, one in trial.policies.items()},
        "optimal_alpha": trial.optimal_alpha,
        "kinds": trial.relaxation.kinds,
        "attack": trial.attack,
        "boxes": trial.boxes and _gap_document(trial.boxes),
        "relaxation": _gap_document(trial.relaxation),
        "faults": [vars(finding) for finding in trial.faults],
    }


def _outcome_document(outcome: Outcome) -> dict[str, Any]:
    return {
        "lower": outcome.lower,
        "certified": outcome.certified.mean(),
        "unsound": outcome.unsound.sum(),
        "seconds": outcome.seconds,
        **_gap_document(outcome),
        "convergence": outcome.convergence and vars(outcome.convergence),
    }


def _gap_document(gap: Gap) -> dict[str, Any]:
    return {
        "gap": gap.statistics,
        "by_layer": gap.by_layer,
        "by_kind": gap.by_kind,
        "worst_neurons": [neuron._asdict() for neuron in gap.worst_neurons(NEURONS_IN_JSON)],
    }
