"""What a user tells the optimiser."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fastdual.dual.policies import DEFAULT_POLICY, POLICIES, Alpha, describe, is_rule
from fastdual.dual.problem import Boxes
from fastdual.dual.results import Bounds

# About a second for each step on one core.
AFFORDABLE_WORK = 1 << 25


@dataclass(frozen=True)
class Optimizer:
    """Settings to pass as `alpha` or `intermediate`. "optimized" stands for the defaults.

    steps: the most steps for any one objective.
    seconds: a limit on the steps' time in the whole call. Setting up comes on top.
    tolerance: an objective stops once it is proved within tolerance·(1 + |J|) of the LP.
    start: a policy, or an earlier result whose α, β and γ to go on from.
    decide: stop an example once the sign of its least objective is known.
    boxes: (lower, upper) by layer name, from which the optimised boxes start. They are trusted.
    max_work: an ascent on an example's boxes is skipped if one step of it would pass over more
        entries. The default is no limit as `intermediate`, and 2²⁵ as `alpha`.
    """

    steps: int = 3000
    seconds: float | None = None
    tolerance: float = 8e-5
    start: Alpha | Bounds = DEFAULT_POLICY
    decide: bool = False
    boxes: Boxes | None = None
    max_work: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or self.steps < 0:
            raise ValueError(f"steps is {self.steps!r}; give a whole number, at least 0")
        start = self.start
        if not (isinstance(start, Bounds | Mapping) or is_rule(start) or start in POLICIES):
            raise ValueError(
                f"start is {describe(start)}; give one of {', '.join(POLICIES)}, "
                "an α rule, or an earlier result"
            )
        for name in "tolerance", "seconds", "max_work":
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ValueError(f"{name} is {value}; give a number, at least 0")


def as_optimizer(argument: object) -> Optimizer | None:
    """The settings that an `alpha` or `intermediate` stands for, or None for a fixed one."""
    if isinstance(argument, str):
        return Optimizer() if argument == "optimized" else None
    return argument if isinstance(argument, Optimizer) else None


def starting_point(settings: Optimizer) -> tuple[Alpha, Mapping[str, Tensor], Mapping[str, Tensor]]:
    """α, β and γ. An earlier result's boxes are not taken: they may be for another region."""
    if isinstance(start := settings.start, Bounds):
        return start.alpha, start.beta, start.gamma
    return start, {}, {}
