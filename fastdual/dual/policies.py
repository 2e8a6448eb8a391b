"""Policies: the ways of choosing α. All of them feed one backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers import Elementwise, Layer
from fastdual.layers.nonlinear import Family, Nonlinear
from fastdual.regions.shapes import broadcasts, require

POLICIES = ("wong-kolter", "crown", "zero", "one")
DEFAULT_POLICY = "crown"

Alpha = str | float | Callable[[Tensor, Tensor], Tensor] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Policy:
    """A checked `alpha` argument. Explicit tensors are (batch, 1 or rows, *shape)."""

    rule: Alpha

    @staticmethod
    def of(alpha: Any, layers: Mapping[str, Layer], like: Tensor) -> Policy:
        if isinstance(alpha, Mapping):
            relaxed = {k: v for k, v in layers.items() if isinstance(v, Nonlinear)}
            if set(alpha) != set(relaxed):
                raise ValueError(f"alpha has the layers {list(alpha)}; it needs {list(relaxed)}")
            return Policy(
                {
                    name: with_row_axis(
                        alpha[name], layer.alpha_shape(like), like, f"alpha['{name}']"
                    )
                    for name, layer in relaxed.items()
                }
            )
        if not (alpha in POLICIES if isinstance(alpha, str) else is_rule(alpha)):
            raise ValueError(
                f"{describe(alpha)} is no α policy; give one of {', '.join(POLICIES)}, "
                "optimized, a number, a function of (lower, upper), or an earlier result's alpha"
            )
        return Policy(alpha)

    @property
    def per_objective(self) -> bool:
        return isinstance(self.rule, Mapping) and any(a.shape[1] > 1 for a in self.rule.values())

    def __getitem__(self, examples: slice | Tensor) -> Policy:
        if isinstance(self.rule, Mapping):
            return Policy({name: alpha[examples] for name, alpha in self.rule.items()})
        return self

    def choose(self, layer: Nonlinear, family: Family, box: Interval) -> Tensor:
        """α, as (batch, 1 or rows, ...). `family` has a row axis; `box`, of the input, has none."""
        name, (lower, upper) = layer.node.name, box
        if isinstance(self.rule, str):
            return family.choose({"zero": 0.0, "one": 1.0}.get(self.rule, self.rule))
        if isinstance(self.rule, Mapping):
            alpha = self.rule[name]
        elif not takes_a_rule(layer):
            if callable(self.rule):
                return family.choose(DEFAULT_POLICY)
            if not 0 <= self.rule <= 1:
                raise ValueError(f"α is {self.rule}; give a number in [0, 1]")
            return family.choose(float(self.rule))
        else:
            # Copies, since a user's rule may well work in place.
            given = self.rule(lower.clone(), upper.clone()) if callable(self.rule) else self.rule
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


def takes_a_rule(layer: Layer) -> bool:
    """A rule gives one number for each neuron, which is what a ReLU takes."""
    return isinstance(layer, Elementwise)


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
    return isinstance(alpha, int | float) or callable(alpha)
