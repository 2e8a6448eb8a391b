"""Adam (Kingma and Ba, 2015), uphill."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    """Without a known gap, a row halves its rate after a round that gained less than `least_gain`
    of all that it has gained, and ends after so many `halvings`.
    """

    first_rate: float
    decay: float  # of the rate, at each step
    round: int = 1  # in steps
    least_gain: float = 0.0
    halvings: int = 1


# This one has most of the gain after ten steps, and its rate has decayed to nothing after forty.
QUICK, QUICK_STEPS = Schedule(0.5, 0.85, 10, 0.1, 1), 40
FOR_BOXES = Schedule(0.4, 0.85, 6, 0.15, 1)
# Along smooth curves the steps settle quickly. Among kinks and planes they swing until halved.
FOR_CURVES = Schedule(0.3, 0.9, 10, 0.02, 1)
THOROUGH = Schedule(0.3, 1.0, 10, 0.02, 6)
MOMENTUM, MEMORY = 0.5, 0.99


class Adam:
    def __init__(self, point: Tensor, schedule: Schedule) -> None:
        """`point` is moved in place."""
        self.point, self.schedule, self.steps = point, schedule, 0
        self.mean, self.square = torch.zeros_like(point), torch.zeros_like(point)

    def step(self, gradient: Tensor, pace: Tensor | None = None) -> None:
        """`pace` multiplies the rate. The gradient is overwritten."""
        rate = self.schedule.first_rate * self.schedule.decay**self.steps
        self.steps += 1
        rate *= (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(gradient.square_(), 1 - MEMORY)
        scale = torch.add(self.square, 1e-30, out=gradient).rsqrt_()
        self.point.addcmul_(self.mean, scale if pace is None else scale.mul_(pace), value=rate)

    def select(self, part: Callable[[Tensor], Tensor]) -> None:
        """Go on with this part of every tensor."""
        self.point, self.mean, self.square = map(part, (self.point, self.mean, self.square))
