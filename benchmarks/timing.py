"""What the benchmarks time: a function from images and C to lower bounds."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

Tool = Callable[[Tensor, Tensor], Tensor]


def timed(tool: Tool, x: Tensor, c: Tensor, batch: int) -> tuple[float, Tensor]:
    """Milliseconds per image, and the bounds."""
    start = time.perf_counter()
    lower = torch.cat([tool(*part) for part in zip(x.split(batch), c.split(batch), strict=True)])
    return (time.perf_counter() - start) * 1000 / len(x), lower
