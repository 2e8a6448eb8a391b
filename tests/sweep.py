"""`make test` takes a few of a test's repetitions, and `make sweep` all of them."""

import os

SWEEP = "DUALCHECK_SEEDS" in os.environ


def some(repetitions, step, first=0):
    return list(repetitions)[slice(None) if SWEEP else slice(first, None, step)]
