"""A user's architecture, and a user's layer with a bug."""

from dataclasses import replace

from torch import nn

from fastdual.layers import LAYERS


def small():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))


class LowChord(LAYERS["relu"]):
    def lines(self, lower, upper, alpha):
        right = super().lines(lower, upper, alpha)
        return replace(right, upper_offset=right.upper_offset / 2)
