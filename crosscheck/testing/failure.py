"""A failure, as text and as a file."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crosscheck.testing.samples import Sample
from crosscheck.testing.subject import LayerCase

FORMAT, VERSION = "dualcheck-layer-failure", 1
DTYPES = {"float32": torch.float32, "float64": torch.float64}
STORED = {**DTYPES, "int64": torch.int64, "int32": torch.int32, "bool": torch.bool}
NUMBERS_SHOWN = 36
UNSAVED = ("reference", "guards_domain")  # the parts of a case that a replay does not need


@dataclass(frozen=True, eq=False, repr=False)
class Failure:
    """A check that a layer failed, with all the numbers that it takes to run it again."""

    layer: str
    check: str
    message: str
    seed: int
    case: LayerCase
    sample: Sample
    reads: tuple[str, ...]

    def __str__(self) -> str:
        sample, numbers = self.sample, dict[str, Any]()
        for position, z in enumerate(sample.point):
            mark = f"[{position}]" if len(sample.point) > 1 else ""
            if "box" in self.reads:
                numbers[f"lower{mark}"] = sample.lower[position]
                numbers[f"upper{mark}"] = sample.upper[position]
            if "point" in self.reads:
                numbers[f"z{mark}"] = z
        if "v" in self.reads:
            numbers["v̂"] = sample.v
        if "alpha" in self.reads:
            numbers["α"] = sample.alpha
        if "slopes" in self.reads:
            numbers["slopes below and above"] = sample.alpha
        numbers |= {**self.case.weights, **self.case.options}
        shapes = ", ".join(str(list(shape)) for shape in self.case.shapes)
        batch, rows = sample.v.shape[:2]
        several = f"{batch} example(s), {rows} row(s), " if batch * rows > 1 else ""
        lines = [
            f"{self.layer} fails the check '{self.check}': {self.message}",
            *(f"  {name} = {_shown(value)}" for name, value in numbers.items()),
            f"  {several}input shape {shapes}, {_name(sample.dtype)}, seed {self.seed}",
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Failure(layer={self.layer!r}, check={self.check!r}, message={self.message!r})"

    def save(self, path: str | PathLike[str]) -> None:
        """Write strict JSON, which holds numbers and names but no code."""
        case = {key: value for key, value in vars(self.case).items() if key not in UNSAVED}
        sample = vars(self.sample) | {"dtype": _name(self.sample.dtype)}
        fields = vars(self) | {"case": case, "sample": sample}
        document = {"format": FORMAT, "version": VERSION, **_encoded(fields)}
        Path(path).write_text(json.dumps(document, allow_nan=False) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: str | PathLike[str]) -> Failure:
        try:
            document = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is not a saved failure: its format is not '{FORMAT}'")
        if (version := document.pop("version", None)) != VERSION:
            raise ValueError(f"{path} has version {version!r}; this dualcheck reads {VERSION}")
        try:
            return _failure_of(_decoded(document))
        except KeyError as error:
            raise ValueError(f"{path} is damaged: {error} is missing or unknown") from None
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None


class DualLayerError(AssertionError):
    """A layer failed a check. `failure` can be saved and replayed."""

    def __init__(self, failure: Failure, saved: Path | None = None) -> None:
        super().__init__(failure, saved)
        self.failure, self.saved = failure, saved

    def __str__(self) -> str:
        return str(self.failure) + (f"\nSaved for replay in {self.saved}" if self.saved else "")


def _failure_of(fields: dict[str, Any]) -> Failure:
    case = LayerCase(**fields["case"])
    sample = Sample(**fields["sample"] | {"dtype": DTYPES[fields["sample"]["dtype"]]})
    for lower, upper, z in zip(sample.lower, sample.upper, sample.point, strict=True):
        if not ((lower[:, None] <= z) & (z <= upper[:, None])).all():
            raise ValueError("its point lies outside its box")
    if sample.point[0].shape[:2] != sample.v.shape[:2]:
        raise ValueError("its point and its dual differ in their numbers of examples or rows")
    names = (fields[key] for key in ("layer", "check", "message", "seed"))
    return Failure(*names, case=case, sample=sample, reads=fields["reads"])  # type: ignore[misc]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shown(value: object) -> str:
    """A tensor is shown without axes of length 1, and with every digit that a replay needs."""
    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() > NUMBERS_SHOWN:
        return f"{list(value.shape)} numbers, which save() writes out"
    return str((value + 0.0 if value.is_floating_point() else value).squeeze().tolist())


def _encoded(value: Any) -> Any:
    if isinstance(value, Tensor):
        values = _encoded(value.flatten().tolist())
        return {"$tensor": _name(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$number": str(value)}
    if hasattr(value, "items"):
        return {key: _encoded(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(entry) for entry in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"an option of type {type(value).__name__} cannot be saved as JSON")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if "$number" in value:
        return float(value["$number"])
    if "$tensor" in value:
        values = torch.tensor(_decoded(value["values"]), dtype=STORED[value["$tensor"]])
        return values.reshape(value["shape"])
    return {key: _decoded(entry) for key, entry in value.items()}
