"""What a bound returns, and how the results of chunks are put together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdual.graph.interval import Interval

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Convergence:
    """The optimiser's progress on the lower bounds. It knows its gap: lower ≤ LP ≤ upper.

    steps: (records,), the step at which each record was taken.
    lower, upper: (records, batch, objectives), the best dual bound and the best value of a
        feasible point so far, for the LP over the result's boxes.
    ceiling: (batch, objectives), if the boxes were optimised too. The LP with one LP for each box
        is at most this, so no α can prove more.
    """

    steps: Tensor
    lower: Tensor
    upper: Tensor
    ceiling: Tensor | None


@dataclass(frozen=True, eq=False)
class Plane:
    """weight·z + bias for each objective. `bias` is (batch, objectives).

    `weight` is (batch, objectives, *the input's shape), or a tuple of those for several inputs.
    """

    weight: Tensor | tuple[Tensor, ...]
    bias: Tensor


@dataclass(frozen=True, eq=False)
class LinearBounds:
    """lower(z) ≤ C·model(z) ≤ upper(z) for z in the region. `bounds` has their extremes there."""

    lower: Plane
    upper: Plane | None
    bounds: Bounds


@dataclass(frozen=True, eq=False)
class Bounds:
    """lower ≤ C·output ≤ upper over the region, each (batch, objectives). Never NaN.

    `intermediate`, and the `alpha`, `beta` and `gamma` of the lower bound, are keyed by layer name
    and can be passed to `bound` again. `rounding` is what an outward bound's last pass took off
    `lower`. The boxes were widened in about the same proportion. If the optimiser ran over supplied
    boxes, `empty` (batch,) marks the examples in which they hold no point. Their lower bounds are
    +∞, and their upper bounds −∞. Where a `Rule` or the optimiser has set a layer's lines freely,
    `slopes` has the lower and the upper line's, as (batch, 1 or objectives, 2, *shape).
    `long_softmaxes` names the softmaxes that took the long form, since their differences did not
    fit in `memory`.
    """

    lower: Tensor
    upper: Tensor | None
    intermediate: Mapping[str, Interval]
    alpha: Mapping[str, Tensor]
    beta: Mapping[str, Tensor] = field(default_factory=dict)
    convergence: Convergence | None = None
    gamma: Mapping[str, Tensor] = field(default_factory=dict)
    rounding: Tensor | None = None
    empty: Tensor | None = None
    slopes: Mapping[str, Tensor] = field(default_factory=dict)
    long_softmaxes: tuple[str, ...] = ()
    # For `linear_bound`, by side: the weights of all inputs and then the bias, along one axis.
    _planes: Mapping[str, Tensor] = field(default_factory=dict, repr=False)


def join(parts: Sequence[T], axis: int = 0, order: Tensor | None = None) -> T:
    """Concatenate results field by field, along the examples (0) or the objectives (1)."""
    first: Any = parts[0]
    if first is None or type(first) is tuple or (len(parts) == 1 and order is None):
        return first
    others: Sequence[Any] = parts
    joined: Any
    if isinstance(first, Tensor):
        if axis == 0 and len({part.shape[1:] for part in others}) > 1:
            # Some parts share one row among all their objectives.
            shape = torch.broadcast_shapes(*(part.shape[1:] for part in others))
            others = [part.expand(-1, *shape) for part in others]
        joined = torch.cat(list(others), axis)
        joined = joined if order is None else joined.index_select(axis, order)
    elif isinstance(first, Convergence):
        joined = _join_histories(others, axis, order)
    elif isinstance(first, Interval):
        joined = Interval(*(join(ends, axis, order) for ends in zip(*others, strict=True)))
    elif isinstance(first, Mapping):
        joined = {key: join([part[key] for part in others], axis, order) for key in first}
    else:
        names = [entry.name for entry in fields(first)]
        joined = replace(
            first, **join([{k: getattr(p, k) for k in names} for p in others], axis, order)
        )
    return joined


def _join_histories(parts: Sequence[Convergence], axis: int, order: Tensor | None) -> Convergence:
    """A part that stopped early keeps its last values."""
    steps = max((part.steps for part in parts), key=len)
    records = torch.arange(len(steps), device=steps.device)

    def joined(histories: list[Tensor]) -> Tensor:
        return join([h[records.clamp(max=len(h) - 1)] for h in histories], axis + 1, order)

    return Convergence(
        steps,
        joined([part.lower for part in parts]),
        joined([part.upper for part in parts]),
        join([part.ceiling for part in parts], axis, order),
    )
