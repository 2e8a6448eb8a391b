"""The true optimum of a piecewise-linear network."""
