"""Proves or refutes what another tool claims about a network: bounds, inner boxes and lines."""
