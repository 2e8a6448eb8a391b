"""What a certificate claims. A reader has to understand this part of the file, and no other."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from exact.proof.layers import Array, Indices, Model
from exact.proof.stored import indices, numbers

UNIT = 2.0**-52  # twice the largest relative error of one rounding


@dataclass(frozen=True, eq=False)
class Claim:
    """Each case has, at every input in its region's box, a term row·output + offset above 0.

    The boxes are rounded outward. They hold the stated regions whether the file's numbers are read
    as decimals or as their nearest floats.
    """

    lower: Array  # (regions, inputs)
    upper: Array
    rows: Array  # (rows, outputs)
    owner: Indices  # (cases,), the region of each
    terms: Indices  # (cases, terms), as positions among the rows
    offsets: Array  # (cases, terms)
    text: str

    @staticmethod
    def of(claim: dict[str, Any], model: Model) -> "Claim":
        if set(claim) == {"regions", "rows", "cases"}:
            return _of_cases(model, **claim)
        if set(claim) - {"region", "label"} and set(claim) != {"region", "rows", "offsets"}:
            raise ValueError("its claim needs a region, and a label or rows and offsets")
        lower, upper, where = _region(claim["region"], model.inputs)
        if "label" in claim:
            label = int(indices(claim["label"], range(model.outputs)))
            identity = np.eye(model.outputs)
            rows = identity[label] - np.delete(identity, label, axis=0)
            offsets, what = np.zeros(len(rows)), f"output {label} is the largest"
        else:
            rows = numbers(claim["rows"], None, model.outputs)
            offsets = numbers(claim["offsets"], len(rows))
            what = f"the {len(rows)} stated objective(s) are positive"
        if not len(rows):
            raise ValueError("it claims nothing")
        boxes, cases = _outward(lower[None], upper[None]), np.arange(len(rows))
        return Claim(*boxes, rows, 0 * cases, cases[:, None], offsets[:, None], f"{what} {where}")


def _of_cases(model: Model, regions: dict[str, Any], rows: Any, cases: dict[str, Any]) -> Claim:
    if set(regions) != {"lower", "upper"} or set(cases) != {"region", "rows", "offsets"}:
        raise ValueError("its regions need lower and upper, and its cases region, rows and offsets")
    lower = numbers(regions["lower"], None, model.inputs)
    upper = numbers(regions["upper"], *lower.shape)
    rows = numbers(rows, None, model.outputs)
    owner = indices(cases["region"], range(len(lower)), None)
    terms = indices(cases["rows"], range(len(rows)), len(owner), None)
    offsets = numbers(cases["offsets"], *terms.shape)
    text = f"none of the {len(owner):,} stated case(s) occurs, in {len(lower):,} box(es)"
    return Claim(*_outward(lower, upper), rows, owner, terms, offsets, text)


def _region(region: dict[str, Any], size: int) -> tuple[Array, Array, str]:
    if set(region) == {"lower", "upper"}:
        return numbers(region["lower"], size), numbers(region["upper"], size), "in the stated box"
    if set(region) != {"centre", "eps", "clip"}:
        raise ValueError("its region needs lower and upper, or centre, eps and clip")
    x, eps = numbers(region["centre"], size), numbers(region["eps"])
    radius = eps + 4 * UNIT * (abs(x) + eps)
    lower, upper = x - radius, x + radius
    text = f"within {float(eps)} of the stated centre"
    if region["clip"] is not None:
        low, high = region["clip"]
        lower = lower if low is None else np.maximum(lower, numbers(low))
        upper = upper if high is None else np.minimum(upper, numbers(high))
        text += f", clipped to [{low}, {high}]"
    return lower, upper, text


def _outward(lower: Array, upper: Array) -> tuple[Array, Array]:
    if not (lower <= upper).all():
        raise ValueError("its region is empty")
    return np.nextafter(lower, -np.inf), np.nextafter(upper, np.inf)
