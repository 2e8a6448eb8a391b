"""Time, arithmetic and memory. A tool is a function from images and C to lower bounds."""

import ctypes
import multiprocessing
import os
import platform
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fastdual.boxes.kernel import native

DEVICE = torch.device(os.environ.get("DUALCHECK_DEVICE", "cpu"))
# dualcheck never uses TF32, so the peers may not either.
torch.backends.cudnn.allow_tf32 = False

Tool = Callable[[Tensor, Tensor], Tensor]
T = TypeVar("T")


def machine() -> str:
    name = f"{platform.machine()}, {torch.get_num_threads()} threads, "
    name += f"kernel of {8 * native.vector_bytes} bits" if native.library else "no kernel"
    if DEVICE.type == "cuda":
        name = torch.cuda.get_device_name(DEVICE)
    return f"{name}, torch {torch.__version__}"


def now() -> float:
    """Seconds, once the device has finished its work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)
    return time.perf_counter()


def timed(tool: Tool, x: Tensor, c: Tensor, batch: int) -> tuple[float, Tensor]:
    """Milliseconds per image, and the bounds."""
    start = now()
    lower = torch.cat([tool(*part) for part in zip(x.split(batch), c.split(batch), strict=True)])
    return (now() - start) * 1000 / len(x), lower


@cache
def matmul_rate() -> float:
    """Operations per second in the best of some large float32 products."""
    a = torch.rand(2 * [2048 if DEVICE.type == "cpu" else 8192], device=DEVICE)
    milliseconds = min(timed(torch.matmul, a, a, len(a))[0] for _ in range(10))
    return 2 * len(a) ** 2 * 1000 / milliseconds


def operations(work: Callable[[], object]) -> int:
    """The multiplications and additions that it runs in matrix products and convolutions."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **others: 2 * a[0] * a[1] * b[1]}
    run, in_kernel = native.Program.run, []

    def counted(*arguments: object, **options: object) -> tuple[Tensor, int]:
        deviation, products = run(*arguments, **options)
        in_kernel.append(products)
        return deviation, products

    sweep = native.sweep

    def swept(*arguments: Any) -> native.Outcome:
        outcome = sweep(*arguments)
        in_kernel.append(outcome.products)
        return outcome

    with (
        mock.patch.object(native, "sweep", swept),
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
        mock.patch.object(native.Program, "run", counted),
    ):
        work()
    return counter.get_total_flops() + 2 * sum(in_kernel)


def added_memory(work: Callable[[], object]) -> float:
    """The most MB that it holds at once, beyond what the process held before (Linux)."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats(DEVICE)
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that others freed would be used unseen
        Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    work()
    return peak_memory() - before


def in_own_process(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """The result, and the process's peak memory in MB (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result(), pool.submit(peak_memory).result()


def peak_memory() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated(DEVICE) / 2**20
    # Not getrusage, whose peak starts at that of the parent.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
