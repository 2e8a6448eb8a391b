"""What `exact` raises, and its limits."""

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


def checked_seconds(time_limit: float) -> float:
    if not time_limit >= 0:
        raise ValueError(f"the time limit is {time_limit}, expected 0 or more seconds")
    return float(time_limit)
