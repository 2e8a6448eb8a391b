"""What a tool claims, as it was given: in the tool's own names and shapes, but in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crosscheck.bridge.tolerance import precision_of

BOX_FIELDS = ("lower", "upper", "at_centre", "at_probe")
FIRST_FACTOR = ("input_lower", "input_upper", "lower_slope", "upper_slope")
SECOND_FACTOR = tuple(f"{field}2" for field in FIRST_FACTOR)
LINE_FIELDS = (*FIRST_FACTOR, "lower_offset", "upper_offset", *SECOND_FACTOR, *BOX_FIELDS[2:], "op")
# The functions that a name is enough to define.
OPS = (
    *("abs", "exp", "product", "reciprocal", "relu", "rsqrt"),
    *("sigmoid", "softmax", "sqrt", "square", "tanh"),
)
SIDES = ("lower", "upper")


@dataclass(frozen=True, eq=False)
class Claim:
    """The arrays that were given under one name. `precision` is the coarsest of theirs."""

    name: str
    label: str  # for messages
    fields: Mapping[str, Tensor]
    precision: torch.finfo
    op: str | None = None

    def ends(self, shape: Sequence[int], *alternatives: Sequence[int]) -> Tensor:
        """(2, *shape): the lower and the upper ends. A missing one is infinite.

        An end may lack leading axes, or have one of the `alternatives` as its shape.
        """
        ends = []
        for side, missing in zip(SIDES, (-math.inf, math.inf), strict=True):
            end = self.fields.get(side, next(iter(self.fields.values())).new_tensor(missing))
            if any(end.shape == tuple(other) for other in alternatives):
                end = end.reshape(*shape)
            # An axis of length 1 never broadcasts: one example's box says nothing of another's.
            if end.shape != tuple(shape[len(shape) - end.dim() :]):
                raise ValueError(
                    f"{side} of {self.label} has shape {tuple(end.shape)}; give {tuple(shape)}"
                )
            ends.append(end.expand(*shape))
        return torch.stack(ends)


def box_claim(name: str, label: str, given: Any, device: torch.device) -> Claim | None:
    """From a mapping of `BOX_FIELDS`, or a tuple in their order. None if it has no end."""
    if isinstance(given, tuple | list) and 2 <= len(given) <= len(BOX_FIELDS):
        given = dict(zip(BOX_FIELDS, given, strict=False))
    if not isinstance(given, Mapping):
        raise ValueError(f"{label} is not a pair; give (lower, upper) or (lower, upper, at_centre)")
    fields = _fields(label, given, BOX_FIELDS, device)
    return Claim(name, label, fields, _precision(given)) if fields.keys() & SIDES else None


def line_claim(name: str, given: Any, device: torch.device) -> Claim:
    label = f"the lines of {name!r}"
    if not isinstance(given, Mapping):
        raise ValueError(f"{label} are not a dict; give one with {', '.join(LINE_FIELDS[:6])}")
    fields, op = _fields(label, given, LINE_FIELDS, device), given.get("op")
    if op is None and fields.keys() & SECOND_FACTOR:
        op = "product"
    if op is not None and not (isinstance(op, str) and op in OPS):
        raise ValueError(f"{label} have the op {op!r}; leave it out, or give {', '.join(OPS)}")
    if op != "product" and fields.keys() & SECOND_FACTOR:
        raise ValueError(f"{label} have a second factor, which {op} lacks; give the op 'product'")
    factors = ("", "2") if op == "product" else ("",)
    sides = [side for side in SIDES if any(field.startswith(side) for field in fields)]
    needed = [f"input_{side}{factor}" for factor in factors for side in SIDES]
    for side in sides or SIDES:
        needed += [*(f"{side}_slope{factor}" for factor in factors), f"{side}_offset"]
    if missing := [field for field in needed if field not in fields]:
        raise ValueError(f"{label} lack {', '.join(missing)}; give each line whole, with its box")
    return Claim(name, label, fields, _precision(given), op)


def as_float64(label: str, given: Any, device: torch.device) -> Tensor:
    if isinstance(given, Tensor) and not given.is_complex():
        return given.detach().as_subclass(Tensor).to(device, torch.float64)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "iuf":
        raise ValueError(f"{label} is not an array of real numbers; give a tensor or an array")
    return torch.from_numpy(array.astype(np.float64, order="C")).to(device)


def _fields(
    label: str, given: Mapping[str, Any], known: Sequence[str], device: torch.device
) -> dict[str, Tensor]:
    for field in given.keys() - set(known):
        raise ValueError(f"there is no field {field!r} in {label}; use {', '.join(known)}")
    fields = {
        field: as_float64(f"{field} of {label}", value, device)
        for field, value in given.items()
        if value is not None and field != "op"
    }
    centre, probe = fields.get("at_centre"), fields.get("at_probe")
    if probe is not None and (centre is None or centre.shape != probe.shape):
        raise ValueError(f"at_probe of {label} needs an at_centre of the same shape; give both")
    return fields


def _precision(given: Mapping[str, Any]) -> torch.finfo:
    claimed = (value for field, value in given.items() if not field.startswith("at_"))
    return max(map(precision_of, claimed), key=lambda precision: precision.eps)
