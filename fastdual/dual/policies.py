"""Policies: the ways of choosing α. All of them feed one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork
from fastdual.dual.parameters import Parameters, rows_of
from fastdual.dual.problem import Problem
from fastdual.dual.rules import Choice, Rule, RuleAtLayer, Slopes, recalled
from fastdual.graph.interval import Interval
from fastdual.layers import Elementwise, Entrywise, Layer
from fastdual.layers.nonlinear import Family, Nonlinear
from fastdual.regions.arguments import broadcasts, require

POLICIES = ("wong-kolter", "crown", "zero", "one")
DEFAULT_POLICY = "crown"

ForAllLayers = str | float | Callable[[Tensor, Tensor], Tensor] | Rule
Alpha = ForAllLayers | Mapping[str, Any]


@dataclass(frozen=True)
class Policy:
    """A checked `alpha` argument. Explicit tensors are (batch, 1 or rows, *shape)."""

    rule: Alpha

    @staticmethod
    def of(alpha: Any, layers: Mapping[str, Layer], like: Tensor) -> Policy:
        if not isinstance(alpha, Mapping):
            return Policy(_checked(alpha))
        given = recalled(alpha)
        relaxed = {k: v for k, v in layers.items() if isinstance(v, Nonlinear)}
        # Beside policies, a layer that is left out follows CROWN. Beside tensors it is a slip.
        if any(map(_is_policy, given.values())):
            given = {**dict.fromkeys(relaxed, DEFAULT_POLICY), **given}
        if set(given) != set(relaxed):
            raise ValueError(f"alpha has the layers {list(alpha)}; it needs {list(relaxed)}")
        for name, layer in relaxed.items():
            own, label = given[name], f"alpha['{name}']"
            if isinstance(own, Slopes):
                given[name] = Slopes(with_row_axis(own.tensor, (2, *layer.node.shape), like, label))
            elif not _is_policy(own):
                given[name] = with_row_axis(own, layer.alpha_shape(like), like, label)
            elif isinstance(_checked(own), Rule) and not isinstance(layer, Entrywise):
                raise ValueError(f"{label} is a Rule, but that layer is not entrywise")
        return Policy(given)

    @property
    def _parts(self) -> Iterable[Any]:
        return self.rule.values() if isinstance(self.rule, Mapping) else [self.rule]

    @property
    def per_objective(self) -> bool:
        return any(isinstance(own, Tensor | Slopes) and rows_of(own) > 1 for own in self._parts)

    @property
    def runs_users_code(self) -> bool:
        return any(callable(own) or isinstance(own, Rule) for own in self._parts)

    def __getitem__(self, examples: slice | Tensor) -> Policy:
        if not isinstance(self.rule, Mapping):
            return self
        explicit = {name: own for name, own in self.rule.items() if not _is_policy(own)}
        return Policy({**self.rule, **Parameters(explicit).pick(examples).alpha})

    def completed(
        self, multipliers: Parameters, problem: Problem, network: DualNetwork
    ) -> Parameters:
        """These β and γ, and this policy's α over the network's boxes."""
        for name in multipliers.beta.keys() - network.boxes.keys():
            raise ValueError(
                f"beta names '{name}', which has no box; use {', '.join(network.boxes)}"
            )
        alpha = {
            name: self.choose(problem, layer, network.family(name), network.boxes_before(name)[0])
            for name, layer in network.nonlinear.items()
        }
        return replace(multipliers, alpha=alpha)

    def choose(self, problem: Problem, layer: Nonlinear, family: Family, box: Interval) -> Choice:
        """`family` has a row axis; `box`, of the input, has none."""
        name, (lower, upper) = layer.node.name, box
        rule = self.rule[name] if isinstance(self.rule, Mapping) else self.rule
        if isinstance(rule, str):
            return family.choose({"zero": 0.0, "one": 1.0}.get(rule, rule))
        if isinstance(rule, Slopes):
            return rule
        if isinstance(rule, Rule) and isinstance(layer, Entrywise):
            centre = problem.at_centre[layer.node.inputs[0]]
            return RuleAtLayer.of(rule, layer, family, box, centre)
        if isinstance(rule, Tensor):
            alpha = rule
        elif isinstance(rule, Rule) or (callable(rule) and not takes_a_rule(layer)):
            return family.choose(DEFAULT_POLICY)
        elif not (callable(rule) or takes_a_rule(layer)):
            if not 0 <= rule <= 1:
                raise ValueError(f"α is {rule}; give a number in [0, 1]")
            return family.choose(float(rule))
        else:
            # Copies, since a user's rule may well work in place.
            given = rule(lower.clone(), upper.clone()) if callable(rule) else rule
            if given is None:
                raise ValueError("the α rule returned None; return a tensor shaped like lower")
            alpha = with_row_axis(given, layer.node.shape, lower, f"α for layer '{name}'")
            if alpha.shape[1] > 1:
                raise ValueError(f"the α rule must return the shape {tuple(lower.shape)}")
        valid = (alpha >= 0) & (alpha <= 1)
        if valid.all():
            return alpha
        # A rule such as u/(u − l) strays where α is unused, or where the box has overflowed.
        excused = torch.zeros_like(valid)
        if isinstance(layer, Elementwise):
            excused = ~(layer.is_relaxed(lower, upper) & (upper - lower).isfinite()).unsqueeze(1)
        require(
            (valid | excused).squeeze(1),  # so that the index is one of the caller's tensor
            f"α of layer '{name}' is NaN or outside [0, 1]",
            "the bound would not be sound, so clamp it",
        )
        return torch.where(valid, alpha, 0.0)


def takes_a_rule(layer: Layer, rule: object = None) -> bool:
    """Whether the rule is called there. A function of (lower, upper) gives only a ReLU's α."""
    return isinstance(layer, Entrywise if isinstance(rule, Rule) else Elementwise)


def _is_policy(given: object) -> bool:
    return isinstance(given, str | Rule) or callable(given)


def _checked(alpha: Any) -> ForAllLayers:
    if not (alpha in POLICIES if isinstance(alpha, str) else is_rule(alpha)):
        raise ValueError(
            f"{describe(alpha)} is no α policy; give one of {', '.join(POLICIES)}, optimized, "
            "a number, a function of (lower, upper), a Rule, or an earlier result's alpha"
        )
    return alpha


def with_row_axis(given: Tensor | float, shape: tuple[int, ...], like: Tensor, name: str) -> Tensor:
    """(batch, *shape) or (batch, rows, *shape), or what broadcasts to one, as the latter."""
    tensor = torch.as_tensor(given, dtype=like.dtype, device=like.device)
    if tensor.dim() <= len(shape) + 1 and broadcasts(tensor, (len(like), *shape)):
        return tensor.expand(len(like), *shape).unsqueeze(1)
    if tensor.dim() == len(shape) + 2 and broadcasts(tensor, (len(like), tensor.shape[1], *shape)):
        return tensor.expand(len(like), -1, *shape)
    raise ValueError(
        f"{name} has shape {tuple(tensor.shape)}; give {(len(like), *shape)}, "
        "or that with an axis of objectives after the batch"
    )


def describe(argument: object) -> str:
    return repr(argument) if isinstance(argument, str) else f"a {type(argument).__name__}"


def is_rule(alpha: object) -> bool:
    return isinstance(alpha, int | float | Rule) or callable(alpha)
