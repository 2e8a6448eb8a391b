"""The call into `rows.cpp`, which reads raw memory and trusts every size that it is given."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_int64, c_void_p
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fastdual.kernel.plan import Plan

# It is built at installation, if there is a C++ compiler.
_built = find_spec("fastdual.kernel._rows")
library = ctypes.CDLL(_built.origin) if _built else None
vector_bytes = 0
if library:
    library.widest_vector.restype = library.reach_of_rows.restype = c_int64
    vector_bytes = library.widest_vector()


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
        *_fields(c_void_p, "rows signs reach"),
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
    """About: a dual, three numbers and a channel for each neuron."""
    return sum(stage.size for stage in plan.stages) * (vector_bytes + 32)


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
        rows, reach = rows.contiguous(), self.like.new_empty(len(rows))
        job = _Job(
            self._stages,
            self._edges,
            rows.data_ptr(),
            self._address(signs, len(rows)),
            reach.data_ptr(),
            len(self._stages),
            len(self._edges),
            len(rows),
            reach.element_size(),
            vector_bytes,
            self.threads,
        )
        products = library.reach_of_rows(ctypes.byref(job))
        if products < 0:
            raise MemoryError("the boxes' rows ran out of memory; give bound a smaller memory=")
        return reach, products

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
