"""The optimiser: it reaches the LP by a primal-dual method on the unstable neurons alone."""
