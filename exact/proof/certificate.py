"""The certificate's JSON. Only the claim has to be understood: all else is a hint."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact.proof.layers import LARGEST, Array, Indices, Model

FORMAT, VERSION = "dualcheck-certificate", 1
UNIT = 2.0**-52  # twice the largest relative error of one rounding

# By ReLU: some of its neurons, and a multiplier on each of them for each row to be proved.
Multipliers = dict[str, tuple[Indices, Array]]


@dataclass(frozen=True, eq=False)
class Claim:
    """rows @ output + offsets > 0 for every input with lower ≤ input ≤ upper.

    The box is rounded outward. It holds the stated region whether the file's numbers are read as
    decimals or as their nearest floats.
    """

    lower: Array
    upper: Array
    rows: Array
    offsets: Array
    text: str

    @staticmethod
    def of(claim: dict[str, Any], model: Model) -> "Claim":
        if set(claim) - {"region", "label"} and set(claim) != {"region", "rows", "offsets"}:
            raise ValueError("its claim needs a region, and a label or rows and offsets")
        lower, upper, where = _region(claim["region"], model.inputs)
        if "label" in claim:
            (label,) = _indices([claim["label"]], model.outputs)
            identity = np.eye(model.outputs)
            rows = identity[label] - np.delete(identity, label, axis=0)
            offsets, what = np.zeros(len(rows)), f"output {label} is the largest"
        else:
            rows = _numbers(claim["rows"], len(claim["rows"]), model.outputs)
            offsets = _numbers(claim["offsets"], len(rows))
            what = f"the {len(rows)} stated objective(s) are positive"
        if not len(rows):
            raise ValueError("it claims nothing")
        return Claim(lower, upper, rows, offsets, f"{what} {where}")


@dataclass(frozen=True, eq=False)
class BoxClaim:
    """Bounds on some inputs of one ReLU. Its rows are the lower bounds, and then the upper."""

    neurons: Indices
    lower: Array
    upper: Array
    multipliers: Multipliers


@dataclass(frozen=True, eq=False)
class Certificate:
    network_sha256: str
    claim: Claim
    boxes: dict[str, BoxClaim]
    multipliers: Multipliers


def parse_certificate(text: str | bytes, model: Model) -> Certificate:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
        name, version = document["format"], document["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("is cut short, or is not a certificate in JSON") from None
    if (name, version) != (FORMAT, VERSION):
        raise ValueError(f"is {name!r} version {version!r}, not {FORMAT!r} version {VERSION}")
    try:
        claim = Claim.of(document["claim"], model)
        boxes = {relu: _box_claim(box) for relu, box in document["boxes"].items()}
        multipliers = _multipliers(document["multipliers"], len(claim.rows))
        return Certificate(str(document["network_sha256"]), claim, boxes, multipliers)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ValueError(f"is damaged, or is for another network ({error!r})") from None


def _region(region: dict[str, Any], size: int) -> tuple[Array, Array, str]:
    if set(region) == {"lower", "upper"}:
        lower, upper = _numbers(region["lower"], size), _numbers(region["upper"], size)
        text = "in the stated box"
    elif set(region) == {"centre", "eps", "clip"}:
        x, eps = _numbers(region["centre"], size), _numbers(region["eps"])
        radius = eps + 4 * UNIT * (abs(x) + eps)
        lower, upper = x - radius, x + radius
        text = f"within {float(eps)} of the stated centre"
        if region["clip"] is not None:
            low, high = region["clip"]
            lower = lower if low is None else np.maximum(lower, _numbers(low))
            upper = upper if high is None else np.minimum(upper, _numbers(high))
            text += f", clipped to [{low}, {high}]"
    else:
        raise ValueError("its region needs lower and upper, or centre, eps and clip")
    if not (lower <= upper).all():
        raise ValueError("its region is empty")
    return np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf), text


def _box_claim(box: dict[str, Any]) -> BoxClaim:
    count = len(box["neurons"])
    ends = _numbers(box["lower"], count), _numbers(box["upper"], count)
    return BoxClaim(_indices(box["neurons"]), *ends, _multipliers(box["multipliers"], 2 * count))


def _multipliers(by_relu: dict[str, Any], rows: int) -> Multipliers:
    return {
        relu: (_indices(own["neurons"]), _numbers(own["values"], rows, len(own["neurons"])))
        for relu, own in by_relu.items()
    }


def _numbers(values: Any, *shape: int) -> Array:
    array = np.array(values)
    if array.dtype.kind not in "if" or array.shape != shape or not (abs(array) <= LARGEST).all():
        raise ValueError(f"expected numbers of shape {shape} and at most {LARGEST:g}")
    return array.astype(np.float64)


def _indices(values: list[int], size: int = 1 << 31) -> Indices:
    if not all(type(value) is int and 0 <= value < size for value in values):
        raise ValueError("an index is out of range")
    return np.array(values, dtype=np.intp)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """With two claims under one key, a reader could take the wrong one for proved."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError("a key is repeated")
    return entries
