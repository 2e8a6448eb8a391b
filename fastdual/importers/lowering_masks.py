"""Finds the masks on the scores of a softmax or a maximum, and turns them into deleted entries.

Adding a mask and filling by one both lower to `scale_shift`, so the scores are scale∘z + shift.
A mask is a recipe like any weight: which entries it hides is decided anew on every call.
"""

import math

import torch
from torch import Tensor

from fastdual.constants import Constant, derive, literal
from fastdual.graph import Node
from fastdual.importers import lowering
from fastdual.importers.builder import Value

# `finfo.min` stands for −∞: no float32 score can outweigh it, and sums with it overflow.
HIDDEN = -1e38


def unmasked(x: Value, axes: list[int]) -> tuple[Value, Constant | None]:
    """x with 0 for its hidden entries, and booleans for those that count along `axes`."""
    steps: list[Node] = []
    z = x
    node, sources = x.builder.producer(z)
    while node.op in ("reshape", "scale_shift"):
        steps += [node] if node.op == "scale_shift" else []
        z = sources[0]
        node, sources = x.builder.producer(z)
    if not any(_may_hide(step.weights.get("shift")) for step in steps):
        return x, None
    scale, shift = literal(1.0), literal(0.0)
    for step in reversed(steps):
        if "scale" in step.weights:
            factor = _spread(step, "scale", x)
            scale, shift = derive(torch.mul, scale, factor), derive(_scaled, shift, factor)
        if "shift" in step.weights:
            shift = derive(torch.add, shift, _spread(step, "shift", x))
    finite = [derive(lambda w, s: w.where(~(s <= HIDDEN), 0.0), w, shift) for w in (scale, shift)]
    keep = derive(lambda s: _counts(s, axes), shift)
    return lowering.scale_shift(lowering.reshape(z, x.shape), *finite), keep


def _may_hide(shift: Constant | None) -> bool:
    return shift is not None and (_follows_module(shift) or bool((shift.example <= HIDDEN).any()))


def _follows_module(constant: Constant) -> bool:
    return constant.parameter is not None or any(map(_follows_module, constant.arguments))


def _spread(step: Node, key: str, x: Value) -> Constant:
    own, shape = step.shape, x.shape
    return derive(lambda w: w.expand(own).reshape(shape), step.weights[key])


def _scaled(shift: Tensor, factor: Tensor) -> Tensor:
    """A factor of 0 comes from a fill, which replaces even an infinity."""
    hidden = shift <= HIDDEN
    finite = shift.where(~hidden, 0.0) * factor
    return torch.where(hidden & (factor != 0), shift.detach() * factor.detach(), finite)


def _counts(shift: Tensor, axes: list[int]) -> Tensor:
    """Where all entries are `finfo.min` they tie, as they do in the model."""
    return (~(shift <= HIDDEN) | (shift == shift.amax(axes, keepdim=True))) & (shift != -math.inf)
