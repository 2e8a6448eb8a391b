"""A user's α rule in `check` and `study`: in which dtype it runs, and on which layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

import fastdual
from crosscheck.common.report import RuleUse
from fastdual.dual import Site, takes_a_rule
from fastdual.layers import Layer, Nonlinear
from fastdual.optimize import Optimizer


def is_users_code(policy: object) -> bool:
    """Whether it is a `Rule` or a function of (lower, upper)."""
    return isinstance(policy, fastdual.Rule) or callable(policy)


def for_float64(option: Any) -> Any:
    """An option of `bound`, with any rule in it made to take float64 boxes."""
    if isinstance(option, Optimizer):
        return replace(option, start=for_float64(option.start))
    if isinstance(option, fastdual.Rule):
        return fastdual.Rule(_in_its_own_dtype(option.function))
    if isinstance(option, Mapping) and any(map(is_users_code, option.values())):
        return {layer: for_float64(own) for layer, own in option.items()}
    return _in_its_own_dtype(option) if callable(option) else option


def _in_its_own_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """Float32 weights may sit in a module or behind any function, so only a call can tell.

    What a rule returns is sound, however the numbers that it was chosen from were rounded.
    """

    def called(*arguments: Tensor | Site) -> Any:
        # These are made first, since a rule may work in place.
        in_float32 = [_in_float32(argument) for argument in arguments]
        try:
            return function(*arguments)
        except (RuntimeError, ValueError):
            return function(*in_float32)

    return called


def _in_float32(argument: Tensor | Site) -> Tensor | Site:
    if isinstance(argument, Tensor):
        return argument.float()
    tensors: dict[str, Any] = {
        name: value.float() for name, value in vars(argument).items() if isinstance(value, Tensor)
    }
    return replace(argument, **tensors)


def rule_uses(policies: Mapping[str, object], layers: Mapping[str, Layer]) -> dict[str, RuleUse]:
    """For each policy that has a rule in it, where that is called and where it cannot be."""
    relaxed = [name for name, layer in layers.items() if isinstance(layer, Nonlinear)]
    uses = {}
    for label, policy in policies.items():
        by_layer = policy if isinstance(policy, Mapping) else dict.fromkeys(relaxed, policy)
        meant = [name for name in relaxed if is_users_code(by_layer.get(name))]
        if meant or is_users_code(policy):
            called = tuple(name for name in meant if takes_a_rule(layers[name], by_layer[name]))
            uses[label] = RuleUse(called, tuple(name for name in meant if name not in called))
    return uses
