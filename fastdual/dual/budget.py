"""The one place where a memory budget and the sizes of caches become chunk sizes."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastdual.dual.progress import Meter, Report
from fastdual.graph.dag import Graph
from fastdual.layers import Layer

DEFAULT_MEMORY = 256 << 20
CARD_SHARE = 8  # a card idles on small chunks, so there the default is this part of its memory
# On a CPU, one dual of this size stays in the cache; larger ones are slower per row.
CACHE_BYTES = 4 << 20
# The kernel reads a matrix once for each vector of rows. Past this size torch's product wins.
MATRIX_BYTES = 768 << 10
DIRECTION_ENTRIES = 1 << 18  # of one block of the second screen, on a CPU
# Tensors alive at once: for each node while the boxes are found, and for each backward row.
COPIES_PER_NODE = 8
COPIES_PER_ROW = 8
# On a CPU, the bytes of the matrices and iterates that one step of the optimiser passes over.
STEP_BYTES = 24 << 20
ITERATES_PER_ROW = 6
# Setting up a step, and evaluating it, hold this many times more, much of it in float64.
PEAK_FACTOR = 8


@dataclass(frozen=True)
class Budget:
    """Half of `memory` (bytes) goes to a chunk of examples, and half to a chunk of their rows."""

    memory: int
    like: Tensor
    meter: Meter = field(default_factory=Meter)  # whoever works through chunks reports to it

    @staticmethod
    def of(memory: int | None, like: Tensor, progress: Report | None = None) -> "Budget":
        if memory is None:
            card = torch.cuda.get_device_properties(like.device).total_memory if like.is_cuda else 0
            memory = max(DEFAULT_MEMORY, card // CARD_SHARE)
        if not memory > 0:
            raise ValueError(f"memory is {memory}; give a positive number of bytes")
        if not (progress is None or callable(progress)):
            raise ValueError(f"progress is {progress!r}; give a function of the share that is done")
        return Budget(memory, like, Meter(progress))

    def during(self, first: float, last: float, total: float = 1) -> "Budget":
        """For the part of the work that lies between these shares of it."""
        if self.meter.report is None:
            return self
        return replace(self, meter=self.meter.part(first, last, total))

    def examples(self, graph: Graph, layers: Mapping[str, Layer], screen: int = 0) -> int:
        """`screen` is the number of entries that the second screen holds for each example."""
        workspace = max([0, *(layer.workspace for layer in layers.values())])
        return max(1, self.kept_entries // (_state_entries(graph) + screen + workspace))

    def holds_an_example(self, graph: Graph) -> bool:
        return _state_entries(graph) <= self.kept_entries

    def rows(self, width: int) -> int:
        """How many backward rows of this many entries go together, from one example or several."""
        room = int(self.memory) // 2 // COPIES_PER_ROW
        if self.like.is_cpu:
            room = min(room, CACHE_BYTES)
        return max(1, room // (width * self.like.element_size()))

    def iterated_rows(self, width: int) -> float:
        """How many rows of this many entries the optimiser steps together."""
        room = int(self.memory) / PEAK_FACTOR
        return (min(room, STEP_BYTES) if self.like.is_cpu else room) / (
            4 * ITERATES_PER_ROW * width
        )

    @property
    def kept_entries(self) -> int:
        """Of what is kept from one node to the next: the examples' state, or forward columns."""
        return int(self.memory) // 2 // self.like.element_size()

    def directions(self, width: int) -> int:
        """How many of the second screen's directions, of this many entries, go together."""
        return max(1, (DIRECTION_ENTRIES if self.like.is_cpu else int(self.memory)) // width)

    @property
    def for_rows(self) -> int:
        """The bytes that the kernel's threads share, which it counts in 64 bits."""
        return min(int(self.memory), sys.maxsize) // 2

    def stays_in_cache(self, entries: int) -> bool:
        return entries * self.like.element_size() <= MATRIX_BYTES


def _state_entries(graph: Graph) -> int:
    return COPIES_PER_NODE * sum(node.size for node in graph.nodes.values())


def slices(total: int, most: int) -> list[slice]:
    """Equal ranges of at most `most` that cover `total`."""
    count = -(-total // most)
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]
