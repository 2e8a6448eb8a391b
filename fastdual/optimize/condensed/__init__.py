"""The LP of a ReLU network over its unstable neurons alone, and the finisher that solves it."""
