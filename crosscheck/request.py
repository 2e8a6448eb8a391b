"""What the commands share: a network, some examples, and a ball around each."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    import fastdual

# One example's margins take the square of this many numbers.
MAX_CLASSES = 4096


@dataclass(frozen=True)
class Task:
    graph: fastdual.Graph
    ball: fastdual.Ball  # in float64
    labels: Tensor
    indices: list[int]  # the examples' positions in the data set
    notes: tuple[str, ...]  # how the data was scaled


@dataclass(frozen=True)
class Request:
    network: Path
    data: Path
    eps: float
    p: float
    clip: tuple[float, float] | None
    select: str | None
    split: str
    pixel_scale: float | None

    def load(self) -> Task:
        import torch

        import fastdual
        from crosscheck.datasets import load_dataset

        graph = fastdual.load_onnx(self.network)
        if len(graph.inputs) != 1 or not 2 <= graph.output_size <= MAX_CLASSES:
            raise ValueError(
                f"{self.network}: has {len(graph.inputs)} input(s) and {graph.output_size} "
                "output(s), but the command needs a classifier with one input and 2 to "
                f"{MAX_CLASSES} outputs; use crosscheck.check or fastdual.bound from Python"
            )
        examples = load_dataset(
            self.data,
            graph.input_shapes[0],
            graph.output_size,
            pixel_scale=self.pixel_scale,
            split=self.split,
            select=self.select,
        )
        # The ball is around the example as the network receives it, however it was saved.
        x = torch.from_numpy(examples.x).to(graph.dtype).double()
        ball = fastdual.Ball(x, self.eps, self.p, self.clip)
        labels = torch.from_numpy(examples.y)
        return Task(graph, ball, labels, examples.indices.tolist(), examples.notes)
