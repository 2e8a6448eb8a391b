"""Training on a bound: the loss, and what helps it to converge."""

from fastdual.training.clean import logits_of_run
from fastdual.training.modes import evaluating

__all__ = ["evaluating", "logits_of_run"]
