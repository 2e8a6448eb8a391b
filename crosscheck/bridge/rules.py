"""A user's α rule in `check` and `study`: in which dtype it runs, and on which layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from crosscheck.common.report import RuleUse
from fastdual.dual import takes_a_rule
from fastdual.layers import Layer, Nonlinear
from fastdual.optimize import Optimizer


def for_float64(option: Any) -> Any:
    """An option of `bound`, with any rule in it made to take float64 boxes."""
    if isinstance(option, Optimizer):
        return replace(option, start=for_float64(option.start))
    return _in_its_own_dtype(option) if callable(option) else option


def _in_its_own_dtype(rule: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Float32 weights may sit in a module or behind any function, so only a call can tell.

    Every α in [0, 1] is sound, however the boxes that it was chosen from were rounded.
    """

    def called(lower: Tensor, upper: Tensor) -> Tensor:
        in_float32 = lower.float(), upper.float()  # first, since a rule may work in place
        try:
            return rule(lower, upper)
        except (RuntimeError, ValueError):
            return rule(*in_float32)

    return called


def rule_uses(policies: Mapping[str, object], layers: Mapping[str, Layer]) -> dict[str, RuleUse]:
    """Where each policy that is a function gets called."""
    relaxed = {name: layer for name, layer in layers.items() if isinstance(layer, Nonlinear)}
    use = RuleUse(
        called_on=tuple(name for name, layer in relaxed.items() if takes_a_rule(layer)),
        not_called_on=tuple(name for name, layer in relaxed.items() if not takes_a_rule(layer)),
    )
    return {name: use for name, policy in policies.items() if callable(policy)}
