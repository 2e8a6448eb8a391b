"""Where the dual, the attacks and the optimiser run. The solvers always work on the CPU.

Every function of this package computes on the device of the region that it is given.
"""

from dataclasses import replace
from functools import cache

import torch

import fastdual
from fastdual.graph import Constant

# Batches that fill a CPU's cache are too small to keep a GPU busy.
CARD_BATCH_FACTOR = 8


def usable_device(name: str, dtype: torch.dtype = torch.float64) -> torch.device:
    """The device that --device names, if it can compute in `dtype`."""
    try:
        one = torch.ones(1, dtype=dtype, device=name)
        (one + one).item()
    # Which of these is raised depends on the kind of device, and on how torch was built.
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(f"--device {name} cannot be used ({cause}); try cpu") from None
    return one.device


def batch_factor(device: torch.device | str) -> int:
    """How many times larger than on a CPU a batch should be. The device need not be here."""
    return 1 if str(device).partition(":")[0] == "cpu" else CARD_BATCH_FACTOR


def graph_on(graph: fastdual.Graph, device: torch.device) -> fastdual.Graph:
    """The graph with its weights on the device. Otherwise every call would copy them there."""

    @cache
    def moved(constant: Constant) -> Constant:
        if constant.function is None:
            return replace(constant, example=constant.example.to(device))
        return replace(constant, arguments=tuple(map(moved, constant.arguments)))

    nodes = {
        name: replace(node, weights={key: moved(one) for key, one in node.weights.items()})
        for name, node in graph.nodes.items()
    }
    return replace(graph, nodes=nodes)
