"""Proves or refutes the boxes and the planes that it is given."""
