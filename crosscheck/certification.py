"""A fixed policy's bound on the least margin: in float32, and in float64 where that matters."""

import torch
from torch import Tensor

import fastdual


def least_margins(
    graph: fastdual.Graph,
    ball: fastdual.Ball,
    c: Tensor,
    policy: str,
    intermediate: str | None,
    slack: Tensor,
    clean: Tensor,
) -> Tensor:
    """`ball` is in float64, and `policy` may be "interval".

    By example, `slack` is float32's and `clean` is the least margin at the ball's centre.
    """

    def bound(chosen: Tensor, dtype: torch.dtype) -> Tensor:
        least = c.new_full((len(c),), -torch.inf)
        if chosen.any():
            arguments = graph, ball[chosen].to(dtype), c[chosen]
            if policy == "interval":
                bounds = fastdual.interval_bound(*arguments)
            else:
                bounds = fastdual.bound(*arguments, policy, intermediate=intermediate, upper=False)
            least[chosen] = bounds.lower.amin(1).double()
        return least

    # Where float32 could hardly settle the sign, trying it first would only add to the work.
    quick = slack < clean / 2
    least = bound(quick, torch.float32)
    settled = quick & least.isfinite() & (least.abs() > slack)
    return (least - slack).where(settled, bound(~settled, torch.float64))
