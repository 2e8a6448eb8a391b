"""The call into `rows.cpp`, which reads raw memory and trusts every size that it is given."""

from __future__ import annotations

import ctypes
import os
import warnings
import zlib
from ctypes import POINTER, Structure, c_int64, c_void_p
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fastdual.boxes.kernel.plan import Plan


def _load() -> ctypes.CDLL | None:
    """The library that installation built from today's source, if there was a C++ compiler."""
    built = find_spec("fastdual.boxes.kernel._rows")
    if not built:
        return None
    try:
        found = ctypes.CDLL(built.origin)
        # An editable install keeps its old build, which could misread the structures below.
        source = Path(__file__).with_name("rows.cpp").read_bytes()
        if ctypes.c_uint32.in_dll(found, "source_checksum").value != zlib.crc32(source):
            raise ValueError("rows.cpp has changed since it was built")
    except (OSError, ValueError) as error:
        message = f"fastdual runs without its kernel until you install it again: {error}"
        warnings.warn(message, stacklevel=1)
        return None
    found.widest_vector.restype = found.reach_of_rows.restype = c_int64
    return found


library = _load()
vector_bytes: int = library.widest_vector() if library else 0
_first_process = os.getpid()


def most_threads() -> int:
    """OpenMP's threads do not survive a fork, and a child would wait for them for ever."""
    return torch.get_num_threads() if os.getpid() == _first_process else 1


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Stage(Structure):
    _fields_ = _fields(c_int64, "channels height width") + _fields(c_void_p, "slope skew gap")


class _Edge(Structure):
    _fields_ = (*_fields(c_int64, "start end"), ("weight", c_void_p), ("axes", c_int64 * 4 * 2))


class _Job(Structure):
    _fields_ = (
        ("stages", POINTER(_Stage)),
        ("edges", POINTER(_Edge)),
        *_fields(c_void_p, "rows signs deviation"),
        *_fields(c_int64, "stage_count edge_count row_count scalar_bytes vector_bytes threads"),
    )


def can_read(tensor: Tensor) -> bool:
    """Whether its memory says all about it: no derivative or subclass would be lost."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.float64)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and torch.func.debug_unwrap(tensor) is tensor
        and unpack_dual(tensor).tangent is None
    )


def bytes_per_thread(plan: Plan) -> int:
    """Roughly: each neuron's two duals and its lines, and the lists of who reads each place."""
    neurons = sum(stage.size for stage in plan.stages)
    readers = sum(
        axis.taps * outputs
        for edge in plan.edges
        for axis, outputs in zip(edge.axes, plan.stages[edge.start].shape[1:], strict=True)
    )
    return neurons * (2 * vector_bytes + 32) + readers * 32


class Program:
    """A plan, laid out as the kernel reads it. `like` gives the examples and the dtype."""

    def __init__(self, plan: Plan, like: Tensor, threads: int) -> None:
        self.like, self.threads = like, threads
        self._held: list[Tensor] = []  # the kernel has only their addresses
        self._stages = (_Stage * len(plan.stages))()
        self._edges = (_Edge * len(plan.edges))()
        for i, stage in enumerate(plan.stages):
            parts = stage.slope, stage.skew, stage.gap
            addresses = (self._address(part, len(like) * stage.size) for part in parts)
            self._stages[i] = _Stage(*stage.shape, *addresses)
        for i, edge in enumerate(plan.edges):
            channels = plan.stages[edge.start].shape[0] * plan.stages[edge.end].shape[0]
            weight = None if edge.weight is None else edge.weight.permute(2, 3, 0, 1)
            address = self._address(weight, edge.axes[0].taps * edge.axes[1].taps * channels)
            self._edges[i] = _Edge(edge.start, edge.end, address, edge.axes)

    def run(self, rows: Tensor, signs: Tensor | None) -> tuple[Tensor, int]:
        """H for each row, and the multiply-adds that it took. `rows` are as in `rows.cpp`."""
        assert library
        rows, deviation = rows.contiguous(), self.like.new_empty(len(rows))
        job = _Job(
            self._stages,
            self._edges,
            rows.data_ptr(),
            self._address(signs, len(rows)),
            deviation.data_ptr(),
            len(self._stages),
            len(self._edges),
            len(rows),
            deviation.element_size(),
            vector_bytes,
            self.threads,
        )
        products = library.reach_of_rows(ctypes.byref(job))
        if products < 0:
            raise MemoryError("the boxes' rows ran out of memory; give bound a smaller memory=")
        return deviation, products

    def _address(self, tensor: Tensor | None, entries: int) -> int | None:
        if tensor is None:
            return None
        if tensor.numel() != entries or tensor.dtype != self.like.dtype:
            raise ValueError(
                f"a layer gave {tensor.numel()} entries of {tensor.dtype}, "
                f"where {entries} of {self.like.dtype} belong"
            )
        self._held.append(tensor.resolve_neg().contiguous())
        return self._held[-1].data_ptr()
