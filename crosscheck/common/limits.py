"""Limits that the commands share, and refuse to pass before any work."""

import math

# The margins of one example are a matrix of classes × classes.
MAX_CLASSES = 4096
MAX_TABLE_BYTES = 256 << 20  # MNIST's training set, as a table, takes less than half
TIME_LIMIT = 60.0  # seconds for one example's MILPs, or its branch and bound


def require_milp_norm(p: float) -> None:
    if p in (0, 2):
        raise ValueError(
            f"the MILP takes --norm inf and 1, but not {p:g}; use the LP for an l-{p:g} ball"
        )


def require_seconds(option: str, seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"{option} is {seconds:g}; give a positive, finite number of seconds")
