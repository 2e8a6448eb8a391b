"""What `exact` raises, and the checks on input that its modules share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]

MAX_VARIABLES = 100_000
MAX_NONZEROS = 5_000_000


class SolverError(RuntimeError):
    """The solver gave no optimum: it failed, ran out of time, or found the LP empty."""


class PlaneError(SolverError):
    """A layer has no finite planes over its box, so there is no LP."""

    def __init__(self, layer: str) -> None:
        super().__init__(layer)
        self.layer = layer

    def __str__(self) -> str:
        return (
            f"layer {self.layer!r} has a NaN or infinite plane: its box is too wide, or reaches "
            "where the function is undefined"
        )


class TooLarge(ValueError):
    """The LP is past the limits of `check_size`."""


def check_size(variables: int, nonzeros: int) -> None:
    """Refuse an LP with more than 100,000 variables or 5,000,000 nonzeros."""
    if variables > MAX_VARIABLES or nonzeros > MAX_NONZEROS:
        raise TooLarge(
            f"the LP needs {variables:,} variables and {nonzeros:,} nonzeros, and the limits are "
            f"{MAX_VARIABLES:,} and {MAX_NONZEROS:,}: check a smaller network, or bound this one "
            "with the dual alone"
        )


def empty_lp() -> SolverError:
    return SolverError(
        "the LP is empty, so some box is invalid: no input of the region stays inside all of "
        "them (audit_boxes finds which)"
    )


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
