"""A compiled shortcut for the boxes' rows on a CPU. torch gives the same values without it."""
