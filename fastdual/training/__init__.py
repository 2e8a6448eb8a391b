"""Training on a bound: the loss, and what helps it to converge."""
