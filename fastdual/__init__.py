"""Bounds on a network's outputs by one backward pass through the dual of its relaxed LP."""
