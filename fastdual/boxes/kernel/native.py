"""The call into `rows.cpp`, which reads raw memory and trusts every size that it is given.

The structures of `job.h` are written here as runs of 64-bit integers.
"""

from __future__ import annotations

import ctypes
import os
import warnings
import zlib
from array import array
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fastdual.boxes.kernel.plan import Plan

OUT_OF_MEMORY = -1  # the kernel's other failure is a thread that is over its budget
TURN_MICROSECONDS = 200_000  # the kernel starts no new piece of work after this long


def _load() -> ctypes.CDLL | None:
    """The library that installation built from today's source, if there was a C++ compiler."""
    built = find_spec("fastdual.boxes.kernel._rows")
    if not built:
        return None
    try:
        found = ctypes.CDLL(built.origin)
        # An editable install keeps its old build, which could misread the structures below.
        folder = Path(__file__).parent
        files = [folder / "rows.cpp", *sorted(folder.glob("*.h"))]
        checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
        if ctypes.c_uint32.in_dll(found, "source_checksum").value != checksum:
            raise ValueError("its source has changed since it was built")
    except (OSError, ValueError) as error:
        message = f"fastdual runs without its kernel until you install it again: {error}"
        warnings.warn(message, stacklevel=1)
        return None
    found.widest_vector.restype = found.deviation_in_turn.restype = ctypes.c_int64
    for function in found.deviation_in_turn, found.sweep_of_boxes:
        function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    return found


library = _load()
vector_bytes: int = library.widest_vector() if library else 0
_first_process = os.getpid()


def most_threads() -> int:
    """OpenMP's threads do not survive a fork, and a child would wait for them for ever."""
    return torch.get_num_threads() if os.getpid() == _first_process else 1


class Outcome(NamedTuple):
    """Of a sweep, as in `sweep.h`."""

    groups_done: int = 0
    groups: int = 1
    products: int = 0
    has_boxes: int = 1
    has_bounds: int = 1


def sweep(call: array, show: Callable[[int, int], None]) -> Outcome:
    """Run a `Call`. The kernel comes back a few times a second, so that Python sees a Ctrl-C."""
    assert library
    state = array("q", Outcome())
    while True:
        library.sweep_of_boxes(call.buffer_info()[0], state.buffer_info()[0], TURN_MICROSECONDS)
        outcome = Outcome(*state)
        if outcome.groups_done >= outcome.groups or not outcome.has_boxes:
            return outcome
        show(outcome.groups_done, outcome.groups)


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory says all about it, apart from what autograd may be recording."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and torch.func.debug_unwrap(tensor) is tensor
        and unpack_dual(tensor).tangent is None
    )


class Operand(NamedTuple):
    """The `Lines` of a stage or the `Weights` of an edge, with the tensors at their addresses."""

    fields: tuple[int, ...]
    held: Sequence[Tensor | None] = ()


NO_LINES, NO_WEIGHTS = Operand((0,) * 4), Operand((0,) * 5)


def lines_operand(parts: Sequence[Tensor | None], entries: int, like: Tensor) -> Operand:
    """A slope, a skew and a gap. They have `entries` for each example, or all for one alone."""
    shared = all(part is None or part.numel() == entries for part in parts)
    count = entries if shared else len(like) * entries
    held = [None if part is None else checked(part, count, like).contiguous() for part in parts]
    return Operand((*(0 if part is None else part.data_ptr() for part in held), shared), held)


def weights_operand(weight: Tensor, like: Tensor) -> Operand:
    """`weight` is (channels of the start, of the end in one group, taps down, taps across)."""
    weight = checked(weight, weight.numel(), like)
    return Operand((weight.data_ptr(), *weight.stride()), [weight])


def checked(tensor: Tensor, entries: int, like: Tensor) -> Tensor:
    if tensor.numel() != entries or tensor.dtype != like.dtype:
        raise ValueError(
            f"a layer gave {tensor.numel()} entries of {tensor.dtype}, "
            f"where {entries} of {like.dtype} belong"
        )
    return tensor.resolve_neg()


class Layout:
    """A plan as the kernel reads it."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.stages, self.edges = plan, array("q"), array("q")
        for stage in plan.stages:
            self.stages.extend((*stage.shape, max(1, stage.depth), stage.scatters))
        for edge in plan.edges:
            places = 0 if edge.places is None else edge.places.data_ptr()
            down, across = edge.axes
            self.edges.extend(
                (edge.start, edge.end, edge.kind, edge.groups, *down, *across, places)
            )


class Program:
    """A plan with the tensors of one call. `like` gives the examples and the dtype."""

    def __init__(
        self, layout: Layout, lines: Sequence[Operand], weights: Sequence[Operand], like: Tensor
    ) -> None:
        self.layout, self.like = layout, like
        self._held = lines, weights  # the kernel has only their addresses
        self._lines = array("q", [field for operand in lines for field in operand.fields])
        self._weights = array("q", [field for operand in weights for field in operand.fields])

    def run(
        self,
        neurons: Tensor,
        signs: Tensor | None,
        sides: int,
        threads: int,
        memory: int,
        show: Callable[[int, int], None] | None = None,
    ) -> tuple[Tensor | None, int]:
        """H as (sides, neurons), and the multiply-adds that it took. None if `memory` is too small.

        `neurons` are sorted flat indices, and `signs` are flat. A second side has their opposites.
        The kernel comes back a few times a second, for `show` and so that Python sees a Ctrl-C.
        """
        assert library
        plan, like = self.layout.plan, self.like
        if signs is not None:
            signs = checked(signs, len(like) * plan.stages[0].size, like).contiguous()
        neurons, deviation = neurons.contiguous(), like.new_empty(sides, len(neurons))
        tables = self.layout.stages, self._lines, self.layout.edges, self._weights
        job = array("q", [table.buffer_info()[0] for table in tables])
        job.extend(0 if part is None else part.data_ptr() for part in (neurons, signs, deviation))
        job.extend((len(plan.stages), len(plan.edges), len(neurons), sides, len(like)))
        job.extend((like.element_size(), vector_bytes, threads, memory // threads))
        progress, products = array("q", (0, 0)), 0
        addresses = job.buffer_info()[0], progress.buffer_info()[0]
        while (more := library.deviation_in_turn(*addresses, TURN_MICROSECONDS)) >= 0:
            products += more
            done, total = progress
            if done >= total:
                return deviation, products
            if show:
                show(done, total)
        if more == OUT_OF_MEMORY:
            raise MemoryError("the boxes' rows ran out of memory; give bound a smaller memory=")
        return None, products
