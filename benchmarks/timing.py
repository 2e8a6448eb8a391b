"""What the benchmarks time: a function from images and C to lower bounds."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

Tool = Callable[[Tensor, Tensor], Tensor]
T = TypeVar("T")


def timed(tool: Tool, x: Tensor, c: Tensor, batch: int) -> tuple[float, Tensor]:
    """Milliseconds per image, and the bounds."""
    start = time.perf_counter()
    lower = torch.cat([tool(*part) for part in zip(x.split(batch), c.split(batch), strict=True)])
    return (time.perf_counter() - start) * 1000 / len(x), lower


def in_own_process(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """The result, and the process's peak memory in MB (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result(), pool.submit(peak_memory).result()


def peak_memory() -> float:
    # Not getrusage, whose peak starts at that of the parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
