"""The types of `exact`'s arrays, and the one way that a caller's numbers become a vector."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


def as_vector(values: ArrayLike, what: str, size: int | None = None, finite: bool = True) -> Array:
    """A read-only float64 copy of shape (size,), or a ValueError that names `what`."""
    vector = np.array(values, dtype=np.float64, ndmin=1)
    if vector.ndim != 1 or (size is not None and vector.size != size):
        expected = "a flat vector" if size is None else f"({size},)"
        raise ValueError(f"{what} has shape {vector.shape}, expected {expected}")
    if finite and not np.isfinite(vector).all():
        raise ValueError(f"{what} is NaN or infinite at index {np.isfinite(vector).argmin()}")
    vector.flags.writeable = False
    return vector


def positive(unit: Array) -> Array:
    """A unit that can be divided by: 1 where it was 0."""
    return np.where(unit > 0, unit, 1.0)
