"""Limits that the commands share, and refuse to pass before any work."""

import math

# The margins of one example are a matrix of classes × classes.
MAX_CLASSES = 4096
TIME_LIMIT = 60.0  # seconds for one example's MILPs


def require_milp_norm(p: float) -> None:
    if p == 2:
        raise ValueError("the MILP takes --norm inf and 1, but not 2; use the LP for an l-2 ball")


def require_seconds(option: str, seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"{option} is {seconds:g}; give a positive, finite number of seconds")
