"""The benchmarks' networks and images, from the folder that DUALCHECK_DATA names."""

import os
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import fastdual
from crosscheck.datasets import load_dataset


def data_folder() -> Path:
    if "DUALCHECK_DATA" not in os.environ:
        sys.exit("Set DUALCHECK_DATA to the folder of real networks (see docs/benchmarks.md).")
    return Path(os.environ["DUALCHECK_DATA"])


def mnist(count: int) -> tuple[Tensor, Tensor]:
    images = load_dataset(data_folder() / "mnist", (1, 28, 28), 10, select=f"0:{count}")
    return torch.from_numpy(images.x).float(), torch.from_numpy(images.y)


def as_sequential(graph: fastdual.Graph) -> nn.Sequential:
    """A chain of convolutions, linear layers and ReLUs as the module that every tool accepts."""
    modules: list[nn.Module] = []
    for layer in graph.bind(torch.zeros(())).values():
        node = layer.node
        if node.op == "linear":
            modules.append(nn.Linear(node.input_shapes[0][0], node.shape[0]))
        elif node.op == "conv":
            outputs, inputs, *kernel = layer.weights["weight"].shape
            padding = tuple(before for before, _ in node.options["padding"])
            modules.append(nn.Conv2d(inputs, outputs, kernel, node.options["stride"], padding))
        else:
            modules.append({"relu": nn.ReLU, "reshape": nn.Flatten}[node.op]())
        modules[-1].load_state_dict(layer.weights)
    return nn.Sequential(*modules).eval()
