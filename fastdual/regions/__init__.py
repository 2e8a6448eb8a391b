"""Sets of inputs, and their support functions."""
