"""Limits that the commands share, and refuse to pass before any work."""

import math

# The margins of one example are a matrix of classes × classes.
MAX_CLASSES = 4096
MAX_TABLE_BYTES = 256 << 20  # MNIST's training set, as a table, takes less than half
TIME_LIMIT = 60.0  # seconds for one example's MILPs, or its branch and bound
# For text: the words of a sentence, the substitutes of a word, the width of an embedding, and the
# variants of a sentence that are tried one by one. Bounds on attention grow as the words cubed.
MAX_WORDS, MAX_SUBSTITUTES, MAX_WIDTH, MAX_ENUMERATED = 256, 128, 512, 100_000


def require_milp_norm(p: float) -> None:
    if p in (0, 2):
        raise ValueError(
            f"the MILP takes --norm inf and 1, but not {p:g}; use the LP for an l-{p:g} ball"
        )


def require_seconds(option: str, seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"{option} is {seconds:g}; give a positive, finite number of seconds")
