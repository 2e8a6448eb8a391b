"""Finds the masks on the scores of a softmax, log-sum-exp or maximum, and deletes those entries.

Adding a mask and filling by one both lower to `scale_shift`, so the scores are scale∘z + shift.
A mask is a recipe like any weight: which entries it hides is decided anew on every call.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.node import Node
from fastdual.importers.lower import lowering
from fastdual.importers.lower.builder import Value, reachable
from fastdual.importers.lower.lowering import Operand

# `finfo.min` stands for −∞: no float32 score can outweigh it, and sums with it overflow.
HIDDEN = -1e38
# A constant of this size may be a finite fill, which would round away the scores that it meets.
LARGE = 1e3


def unmasked(x: Value, axes: list[int]) -> tuple[Value, Constant | None]:
    """A softmax's scores with 0 for the hidden ones, and booleans for those that count."""
    # Any tensor of the module may be a mask that hides nothing yet.
    z, shift = _split(x, lambda part: part.parameter is not None or _is_mask(part), axes)
    return z, shift and derive(lambda s: _visible(s, axes), shift)


def without_hidden(x: Value, axes: list[int]) -> Value:
    """For a maximum along `axes`: each hidden entry becomes a copy of a visible one."""
    z, shift = _split(x, _is_mask)
    if shift is None:
        return x

    def move(places: Tensor, hidden: Tensor) -> Tensor:
        if hidden.all(axes).any():
            raise ValueError("a mask hides every entry from a maximum; leave it at least one")
        return places.where(~hidden, places.where(~hidden, 0).amax(axes, keepdim=True))

    return lowering.select(move, [z], [derive(lambda s: s <= HIDDEN, shift)])


def with_fills(x: Value, axes: list[int]) -> tuple[Value, Constant | None]:
    """For a log-sum-exp: x with 0 for its hidden entries, and its shift if that may be a mask."""
    z, shift = _split(x, _may_fill)

    def checked(shift: Tensor) -> Tensor:
        if (shift <= HIDDEN).all(axes).any():
            raise ValueError("a mask hides every entry from a log-sum-exp; leave it at least one")
        return shift

    return z, shift and derive(checked, shift)


def fill_of(x: Operand) -> Constant | None:
    """The constant part of each entry, if that may be a mask."""
    if isinstance(x, Constant):
        return x if _may_fill(x) else None
    return _split(x, _may_fill)[1]


def hidden_again(z: Value, shift: Constant) -> Value:
    """z, with the fill back in the entries that `shift` hides."""
    return lowering.scale_shift(z, shift=derive(lambda s: s.where(s <= HIDDEN, 0.0), shift))


def past_infinity(y: Value) -> Value | None:
    """A step that reads a −∞, which no layer may give, and picks, fills or exponentiates it."""
    x = y.sources[0]
    z, shift = _split(x, lambda part: bool(part.example.double().isneginf().any()))
    if shift is None:
        return None
    if y.node.op == "exp":
        shown = derive(lambda s: (s > HIDDEN).to(s.dtype), shift)
        return lowering.scale_shift(lowering.elementwise("exp", z), shown)
    if y.node.op == "gather":
        index = y.node.weights["index"]
        z = y.builder.add("gather", [z], y.shape, {"index": index})
        # The index 0 inserts a zero.
        picked = derive(lambda s, i: F.pad(s.flatten(), (1, 0))[i], shift, index)
        return hidden_again(z, lowering.reshape(picked, y.shape))
    if y.node.weights.keys() != {"scale", "shift"}:
        return None  # It is no fill.
    z, shift = _split(y, _is_mask)
    return None if shift is None else hidden_again(z, shift)


def both(keep: Constant | None, other: Constant | None) -> Constant | None:
    """The entries that two boolean masks keep. None keeps all."""
    return derive(torch.logical_and, keep, other) if keep and other else keep or other


def _split(
    x: Value, may_hide: Callable[[Constant], bool], softmax_axes: list[int] | None = None
) -> tuple[Value, Constant | None]:
    """x with 0 for its hidden entries, and its whole shift, if some part of that `may_hide`."""
    steps: list[Node] = []
    z = x
    while z.node.op in ("reshape", "scale_shift"):
        steps += [z.node] if z.node.op == "scale_shift" else []
        z = z.sources[0]
    shifts = [step.weights["shift"] for step in steps if "shift" in step.weights]
    if not any(map(may_hide, reachable(shifts, lambda part: part.arguments))):
        return x, None
    scale, shift, terms = literal(1.0), literal(0.0), literal(0.0)
    for step in reversed(steps):
        if "scale" in step.weights:
            factor = _spread(step, "scale", x)
            scale, shift = derive(torch.mul, scale, factor), derive(_scaled, shift, factor)
            terms = derive(lambda t, w: t * w.detach().abs(), terms, factor)
        if "shift" in step.weights:
            shift = derive(torch.add, shift, _spread(step, "shift", x))
            own = _spread(step, "shift_terms" if "shift_terms" in step.weights else "shift", x)
            terms = derive(lambda t, w: t + w.detach().abs().where(w > HIDDEN, 0.0), terms, own)
    moved = shift
    if softmax_axes is not None:
        moved = derive(partial(_without_common_fill, axes=softmax_axes), scale, shift)
    weights = scale, moved, terms
    finite = [derive(lambda w, s: w.where(~(s <= HIDDEN), 0.0), w, shift) for w in weights]
    return lowering.scale_shift(lowering.reshape(z, x.shape), *finite), shift


def _without_common_fill(scale: Tensor, shift: Tensor, axes: list[int]) -> Tensor:
    """Shift a row that is all fill so that its largest entry is 0, which a softmax ignores.

    The row's dual sums to 0, but a fill such as −10⁹ would magnify the rounding of that sum.
    """
    top = shift.detach().amax(axes, keepdim=True)
    filled = ((scale == 0) | (shift <= HIDDEN)).all(axes, keepdim=True)
    return shift - top.where(filled & (top > HIDDEN), 0.0)


def _is_mask(constant: Constant) -> bool:
    values = constant.example
    return values.dtype == torch.bool or (
        values.is_floating_point() and bool((values <= HIDDEN).any())
    )


def _may_fill(constant: Constant) -> bool:
    return _is_mask(constant) or bool((constant.example.abs() >= LARGE).any())


def _spread(step: Node, key: str, x: Value) -> Constant:
    """A weight of `step`, with one entry for each entry of x."""
    own, shape = step.shape, x.shape
    return derive(lambda w: w.expand(own).reshape(shape), step.weights[key])


def _scaled(shift: Tensor, factor: Tensor) -> Tensor:
    """shift × factor. A factor of 0 comes from a fill, which replaces even an infinity."""
    hidden = shift <= HIDDEN
    finite = shift.where(~hidden, 0.0) * factor
    return torch.where(hidden & (factor != 0), shift.detach() * factor.detach(), finite)


def _visible(shift: Tensor, axes: list[int]) -> Tensor:
    """The keys that count. If all of a row are `finfo.min` they tie, as they do in the model."""
    return (~(shift <= HIDDEN) | (shift == shift.amax(axes, keepdim=True))) & (shift != -math.inf)
