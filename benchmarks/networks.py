"""The benchmarks' networks and images, from the folder that DUALCHECK_DATA names."""

import os
import sys
from pathlib import Path

import torch
from timing import DEVICE
from torch import Tensor, nn

import fastdual
from crosscheck.data.datasets import load_dataset
from crosscheck.vnnlib import read_query


def data_folder() -> Path:
    if "DUALCHECK_DATA" not in os.environ:
        sys.exit("Set DUALCHECK_DATA to the folder of real networks (see docs/benchmarks.md).")
    return Path(os.environ["DUALCHECK_DATA"])


def mnist(count: int) -> tuple[Tensor, Tensor]:
    images = load_dataset(data_folder() / "mnist", (1, 28, 28), 10, select=f"0:{count}")
    return torch.from_numpy(images.x).float().to(DEVICE), torch.from_numpy(images.y).to(DEVICE)


def cifar(count: int) -> Tensor:
    """The four normalised images of resnet_2b's queries, and then shifted copies of them."""
    folder = data_folder() / "vnncomp2021/cifar10_resnet/resnet2b_pgd_filtered"
    boxes = [read_query(path).regions[0].outer for path in sorted(folder.glob("*.vnnlib"))]
    images = torch.stack([torch.tensor(box).mean(0).float().view(3, 32, 32) for box in boxes])
    shifts = [divmod(k, 4) for k in range(-(-count // len(images)))]
    return torch.cat([images.roll(shift, (2, 3)) for shift in shifts])[:count].to(DEVICE)


def as_modules(graph: fastdual.Graph) -> dict[str, nn.Module]:
    """Torch's own module for each convolution, linear layer, ReLU and flattening."""
    modules: dict[str, nn.Module] = {}
    for name, layer in graph.bind(torch.zeros(())).items():
        node = layer.node
        if node.op == "linear":
            modules[name] = nn.Linear(node.input_shapes[0][0], node.shape[0])
        elif node.op == "conv":
            outputs, inputs, *kernel = layer.weights["weight"].shape
            padding = tuple(before for before, _ in node.options["padding"])
            modules[name] = nn.Conv2d(inputs, outputs, kernel, node.options["stride"], padding)
        elif node.op != "add":
            modules[name] = {"relu": nn.ReLU, "reshape": nn.Flatten}[node.op]()
        if name in modules:
            modules[name].to(DEVICE).load_state_dict(layer.weights)
    return modules


class Residual(nn.Module):
    def __init__(self, graph: fastdual.Graph) -> None:
        super().__init__()
        modules = as_modules(graph)
        self.parts, self.places = nn.ModuleList(modules.values()), list(modules)
        self.sources = {name: node.inputs for name, node in graph.nodes.items()}

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Tensor] = {}
        for name, sources in self.sources.items():
            if name in self.places:
                x = self.parts[self.places.index(name)](values[sources[0]])
            elif sources:
                x = values[sources[0]] + values[sources[1]]
            values[name] = x
        return x


def as_module(graph: fastdual.Graph) -> nn.Module:
    """The graph as a module that the peers accept."""
    if any(node.op == "add" for node in graph.nodes.values()):
        return Residual(graph).eval()
    return nn.Sequential(*as_modules(graph).values()).eval()
