"""Users' rules for the slopes of entrywise layers, and slopes that are given outright."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers import Entrywise
from fastdual.layers.free_lines import FreeLines
from fastdual.layers.nonlinear import Family, Nonlinear
from fastdual.layers.sampled import secant
from fastdual.regions.arguments import broadcasts, require

FREE = "_free_lines"  # the attribute under which a result's α keeps its slopes


@dataclass(frozen=True, eq=False)
class Site:
    """What a rule knows of one entrywise layer y = f(z). Tensors are (batch, 1, *shape).

    lower, upper: the box of z.
    centre: z at the centre of the region.
    chord: the slope of the line through f's values at both ends of the box.
    dual: the dual that arrives at y, as (batch, objectives, *shape), or None while boxes are found.
        The upper line counts where it is positive, and the lower line where it is negative.
    """

    name: str
    op: str
    lower: Tensor
    upper: Tensor
    centre: Tensor
    chord: Tensor
    dual: Tensor | None


Slope = Tensor | float


@dataclass(frozen=True)
class Rule:
    """An α policy for every entrywise layer. Any slope is sound, since the layer finds the offset.

    `function`, which may be a module, gets a `Site`. It returns one slope for both lines, a pair
    for the lower and the upper line, or None for CROWN's. None may also stand in the pair.
    """

    function: Callable[[Site], Slope | tuple[Slope | None, Slope | None] | None]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"a Rule takes a function of a site, not a {type(self.function)}")


@dataclass(frozen=True)
class Slopes:
    """Those of a layer's lower and upper lines, as (batch, 1 or rows, 2, *shape)."""

    tensor: Tensor

    def pick(self, examples: slice | Tensor, rows: slice = slice(None)) -> Slopes:
        return Slopes(pick_rows(self.tensor, examples, rows))

    def slopes(self, dual: Tensor | None) -> Tensor:
        return self.tensor


@dataclass(frozen=True)
class RuleAtLayer:
    """A rule that waits for the dual. Its tensors have a row axis."""

    rule: Rule
    layer: Entrywise
    box: Interval
    centre: Tensor
    crown: Tensor  # CROWN's slopes

    @staticmethod
    def of(
        rule: Rule, layer: Entrywise, family: Family, box: Interval, centre: Tensor
    ) -> RuleAtLayer:
        crown = FreeLines(layer, box.per_row()).slopes_of(family, family.choose("crown"))
        return RuleAtLayer(rule, layer, box.per_row(), centre.unsqueeze(1), crown)

    def pick(self, examples: slice | Tensor, rows: slice = slice(None)) -> RuleAtLayer:
        box, centre, crown = self.box.pick(examples), self.centre[examples], self.crown[examples]
        return replace(self, box=box, centre=centre, crown=crown)

    def slopes(self, dual: Tensor | None) -> Tensor:
        node, (lower, upper) = self.layer.node, self.box
        # Copies, since a user's rule or forward function may well work in place.
        rise = self.layer.forward(upper.clone()) - self.layer.forward(lower.clone())
        chord = secant(rise, upper - lower, self.crown[:, :, 1])
        tensors = lower.clone(), upper.clone(), self.centre.clone(), chord
        site = Site(node.name, node.op, *tensors, None if dual is None else dual.clone())
        given = self.rule.function(site)
        pair = given if isinstance(given, tuple | list) else (given, given)
        if len(pair) != 2:
            raise ValueError(f"the rule returned {len(pair)} slopes; return one, or (lower, upper)")
        shape = lower.shape if dual is None else dual.shape
        sides = [self._checked(slope, side, shape) for side, slope in enumerate(pair)]
        slopes = torch.stack(torch.broadcast_tensors(*sides), 2)
        # Where f is affine its own slope is exact, and where it has overflowed none is of any use.
        counts = self.layer.is_relaxed(lower, upper) & (rise + upper - lower).isfinite()
        slopes = slopes.where(counts.unsqueeze(2), self.crown)
        require(
            (slopes.isfinite().all(2) | ~counts).all(1),
            f"the rule's slope for layer '{node.name}' is NaN or infinite",
            "return finite slopes",
        )
        return slopes

    def _checked(self, slope: Slope | None, side: int, shape: torch.Size) -> Tensor:
        own = self.crown[:, :, side]
        if slope is None:
            return own
        try:
            tensor = torch.as_tensor(slope, dtype=own.dtype, device=own.device)
        except TypeError:
            raise ValueError(
                f"the rule's slope for layer '{self.layer.node.name}' is a "
                f"{type(slope).__name__}; return a tensor, a number, or None for CROWN's"
            ) from None
        # Without the axis of objectives, the examples would be taken for objectives.
        lacks_an_axis = tensor.dim() == len(shape) - 1 and len(tensor) > 1
        if lacks_an_axis or not broadcasts(tensor, tuple(shape)):
            raise ValueError(
                f"the rule's slope for layer '{self.layer.node.name}' has shape "
                f"{tuple(tensor.shape)}; return one shaped like site.lower or site.dual"
            )
        return torch.broadcast_tensors(tensor, own)[0]


# What picks one layer's relaxation: α in the layer's own family, or slopes.
Choice = Tensor | Slopes | RuleAtLayer


def resolved(
    choice: Choice,
    layer: Nonlinear,
    family: Callable[[], Family],
    box: Interval,
    dual: Tensor | None,
) -> tuple[Family, Tensor]:
    """The family that the choice picks from, and its α there. `box` is that of the input."""
    if isinstance(choice, Tensor):
        return family(), choice
    assert isinstance(layer, Entrywise)
    return FreeLines(layer, box.per_row()), choice.slopes(dual)


def pick_rows(tensor: Tensor, examples: slice | Tensor, rows: slice) -> Tensor:
    """Part of (batch, 1 or rows, ...)."""
    return tensor[examples, rows] if tensor.shape[1] > 1 else tensor[examples]


def remembering(alpha: Mapping[str, Tensor], slopes: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A result's α, which gives the free lines of these slopes if it is passed back as it is.

    They are an attribute of an OrderedDict, as a state dict's metadata is, since `torch.load` takes
    no other class of dict.
    """
    if not slopes:
        return alpha
    by_layer = OrderedDict(alpha)
    vars(by_layer)[FREE] = {k: (alpha[k], alpha[k].clone(), own) for k, own in slopes.items()}
    return by_layer


def recalled(alpha: Mapping[str, Any]) -> dict[str, Any]:
    """An α that the user has replaced, changed, or wants a gradient for, stands for itself."""
    slopes = {
        name: Slopes(own)
        for name, (tensor, at_first, own) in getattr(alpha, FREE, {}).items()
        if not tensor.requires_grad and tensor.equal(at_first) and alpha.get(name) is tensor
    }
    return {**alpha, **slopes}
