"""Try a new rule for α against the built-in ones and the LP, on the demo network."""

from importlib.resources import files

import numpy as np
import torch

import crosscheck
import fastdual

demo = files("crosscheck") / "demo_data"
network, digits = fastdual.load_onnx(demo / "mnist-small.onnx"), np.load(demo / "digits.npz")
x = torch.tensor(digits["x"][:3] / 255).reshape(3, 1, 28, 28)
region, C = fastdual.Ball(x, 0.05, clip=(0, 1)), fastdual.margins(digits["y"][:3], classes=10)

# A rule maps each neuron's box [l, u] to an α in [0, 1]. This one is a softened CROWN.
rules = {"soft-crown": lambda l, u: torch.sigmoid(4 * (u + l) / (u - l))}
print(crosscheck.study(network, region, C, policies=rules))
