"""Work on a data set, cut into chunks that can travel to another process."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

import fastdual
from crosscheck.commands.request import Request, Task
from crosscheck.common.devices import batch_factor, graph_on, usable_device
from crosscheck.common.layer_files import Files, registered

# Large chunks are faster per example. Small ones keep all workers busy, and lose less to a kill.
SMALLEST_CHUNK, LARGEST_CHUNK, CHUNKS_WANTED = 16, 200, 16

Work = Callable[[fastdual.Graph, fastdual.Ball, Tensor], list[Any]]  # one result for each example
Chunk = tuple[list[int], NDArray, NDArray]  # the examples' numbers, x and labels


def chunks_of(task: Task, size: int | None, finished: Container[int], device: str) -> list[Chunk]:
    """The cuts depend neither on the workers nor on `finished`, since batches affect rounding."""
    total, factor = len(task.indices), batch_factor(device)
    size = size or factor * min(max(total // CHUNKS_WANTED, SMALLEST_CHUNK), LARGEST_CHUNK)
    x, labels = task.ball.x.numpy(), task.labels.numpy()
    groups = (
        [row for row in range(total)[start : start + size] if task.indices[row] not in finished]
        for start in range(0, total, size)
    )
    return [([task.indices[row] for row in rows], x[rows], labels[rows]) for rows in groups if rows]


def run_chunk(work: Work, request: Request, graph: fastdual.Graph, chunk: Chunk) -> dict[int, Any]:
    examples, x, labels = chunk
    try:
        centres, y = (torch.tensor(array, device=request.device) for array in (x, labels))
        results = work(graph, request.ball(centres, graph), y)
    except torch.OutOfMemoryError:
        raise MemoryError(
            f"{request.device} is out of memory; try fewer workers or a smaller --chunk-size"
        ) from None
    return dict(zip(examples, results, strict=True))


@dataclass(frozen=True, repr=False)
class PortableWork:
    """`run_chunk` for a process that has none of the request's files."""

    work: Work
    request: Request
    network: bytes
    layers: Files = ()

    def __call__(self, chunk: Chunk) -> dict[int, Any]:
        with registered(self.layers):
            outputs = tuple(self.request.outputs or ())
            graph = _graph_of(self.network, outputs, self.request.device, self.layers)
            return run_chunk(self.work, self.request, graph, chunk)


@lru_cache(maxsize=1)
def _graph_of(
    network: bytes, outputs: tuple[str, ...], device: str, layers: Files
) -> fastdual.Graph:
    """`layers` is part of the cache's key, since the graph depends on what is registered."""
    import onnx

    from fastdual.importers.onnx import to_graph

    graph = to_graph(onnx.load_model_from_string(network), outputs or None)
    return graph_on(graph, usable_device(device))
