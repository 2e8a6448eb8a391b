"""A certificate's arrays: nested lists, or packed as deflated bytes in base64."""

import base64
import json
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact.proof.layers import LARGEST, Array, Indices

MOST_BYTES = 1 << 30  # in a file, and in all its arrays once they are unpacked
MOST_ENTRIES = 1 << 26  # in one array, unless it holds multipliers
TYPES = {
    name: np.dtype(name).newbyteorder("<") for name in ("int32", "float16", "float32", "float64")
}


class TooLarge(ValueError):
    pass


@dataclass(frozen=True)
class Packed:
    """All entries' first bytes come first, then their second, and so on, which deflates well."""

    type: str
    shape: list[int]
    deflated: str

    def __post_init__(self) -> None:
        if len(self.shape) > 2 or not all(type(n) is int and n >= 0 for n in self.shape):
            raise ValueError("a packed array has a bad shape")

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.type].itemsize

    def unpacked(self) -> np.ndarray:
        stream, dtype = zlib.decompressobj(), TYPES[self.type]
        content = stream.decompress(base64.b64decode(self.deflated, validate=True), self.bytes + 1)
        if len(content) != self.bytes or not stream.eof:
            raise ValueError("a packed array does not have its stated size")
        planes = np.frombuffer(content, np.uint8).reshape(dtype.itemsize, math.prod(self.shape))
        return np.stack(list(planes), 1).view(dtype).reshape(self.shape)


def load(text: str | bytes) -> Any:
    """The JSON, whose size is known before any array is unpacked."""
    total = 0

    def entry(pairs: list[tuple[str, Any]]) -> dict[str, Any] | Packed:
        nonlocal total
        entries = dict(pairs)
        # With two claims under one key, a reader could take the wrong one for proved.
        if len(entries) < len(pairs):
            raise ValueError("a key is repeated")
        if not isinstance(entries.get("deflated"), str):
            return entries
        packed = Packed(**entries)
        total += packed.bytes
        require_at_most(total, MOST_BYTES, "bytes in its arrays")
        return packed

    require_at_most(len(text), MOST_BYTES, "bytes")
    return json.loads(text, object_pairs_hook=entry)


def require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLarge(f"more than {most:,} {what}")


def stored(value: Any, *shape: int | None, most: int = MOST_ENTRIES) -> np.ndarray:
    """Finite numbers in their own type. None in the shape stands for any length."""
    # numpy would give every entry the room of the longest string.
    if isinstance(value, list) and str in map(type, np.array(value, object).ravel()):
        raise ValueError("expected numbers, not text")
    value = value if isinstance(value, Packed) else np.array(value)
    if len(value.shape) != len(shape) or any(
        wanted not in (None, length) for wanted, length in zip(shape, value.shape, strict=True)
    ):
        raise ValueError(f"expected numbers of shape {shape}")
    require_at_most(math.prod(max(n, 1) for n in value.shape), most, "entries in one array")
    array = value.unpacked() if isinstance(value, Packed) else value
    if array.dtype.kind not in "if" or not np.isfinite(array).all():
        raise ValueError("expected finite numbers")
    return array


def numbers(value: Any, *shape: int | None) -> Array:
    array = stored(value, *shape).astype(np.float64)
    if not (abs(array) <= LARGEST).all():
        raise ValueError(f"expected numbers of at most {LARGEST:g}")
    return array


def indices(value: Any, allowed: range, *shape: int | None, most: int = MOST_ENTRIES) -> Indices:
    array = stored(value, *shape, most=most)
    if array.size and not (
        array.dtype.kind == "i" and allowed.start <= array.min() and array.max() < allowed.stop
    ):
        raise ValueError("an index is out of range")
    return array.astype(np.intp)
