"""The parameters of the dual network: α, β and γ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastdual.dual.rules import Choice, RuleAtLayer, Slopes, pick_rows


@dataclass(frozen=True)
class Parameters:
    """α by nonlinear layer, β by boxed layer, γ by softmax: (examples, 1 or objectives, ...)."""

    alpha: Mapping[str, Choice]
    beta: Mapping[str, Tensor] = field(default_factory=dict)
    gamma: Mapping[str, Tensor] = field(default_factory=dict)

    def pick(self, examples: slice | Tensor, rows: slice = slice(None)) -> Parameters:
        alpha = {
            name: pick_rows(a, examples, rows) if isinstance(a, Tensor) else a.pick(examples, rows)
            for name, a in self.alpha.items()
        }
        beta, gamma = (
            {name: pick_rows(tensor, examples, rows) for name, tensor in tensors.items()}
            for tensors in (self.beta, self.gamma)
        )
        return Parameters(alpha, beta, gamma)

    def where(self, rows: Tensor, other: Parameters) -> Parameters:
        """These for the marked (examples, objectives), and elsewhere the other's, of one form."""

        def mixed(own: Any, others: Any) -> Any:
            if isinstance(own, Mapping):
                return {name: mixed(own[name], others[name]) for name in own}
            if isinstance(own, Slopes):
                return Slopes(mixed(own.tensor, others.tensor))
            return own.where(rows.reshape(*rows.shape, *[1] * (own.dim() - 2)), others)

        return Parameters(**mixed(vars(self), vars(other)))

    def require_rows(self, objectives: int) -> None:
        for name, given in (*self.alpha.items(), *self.beta.items(), *self.gamma.items()):
            if (rows := rows_of(given)) not in (1, objectives):
                raise ValueError(f"α or β of '{name}' has {rows} objectives; C has {objectives}")


def rows_of(choice: Choice) -> int:
    if isinstance(choice, RuleAtLayer):
        return 1
    return (choice.tensor if isinstance(choice, Slopes) else choice).shape[1]
