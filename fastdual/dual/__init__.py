"""The dual network: a checked problem, the choice of α, and the walk that gives J."""
