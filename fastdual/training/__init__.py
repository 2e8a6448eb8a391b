"""Training on a bound: the loss, and what helps it to converge."""

from fastdual.training.modes import evaluating

__all__ = ["evaluating"]
