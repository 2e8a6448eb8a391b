"""Remembers the traces of each module for as long as it lives and keeps its structure."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fastdual.graph.dag import Graph
from fastdual.graph.tensors import Shape
from fastdual.importers.lower import Value
from fastdual.importers.passes import simplified
from fastdual.importers.torch import state
from fastdual.importers.torch.run import Held, Runner
from fastdual.layers.registry import LAYERS, REGISTERED

PLAIN_TYPES = frozenset({bool, int, str, bytes, type(None)})
DEEPEST_ATTRIBUTE = 4  # also ends the walk through a container that holds itself


@dataclass(frozen=True, eq=False)
class Trace:
    """A graph without its module: the cache would keep the module alive otherwise."""

    detached: Graph
    runner: Runner
    precision: torch.dtype  # the coarsest that the module computes in
    exported: bool

    @classmethod
    def of(cls, output: Value, runner: Runner, precision: torch.dtype, exported: bool) -> Trace:
        output = simplified(output, precision)
        graph = output.builder.finish(output, _no_module, _no_module)
        return cls(graph, runner, precision, exported)

    @property
    def output_shape(self) -> Shape:
        return self.detached.nodes[self.detached.output].shape

    def holding(self, held: Held) -> Trace:
        """The same trace, with other values for its inputs that are not floating point."""
        return replace(self, runner=replace(self.runner, held=held)) if held else self

    def graph(self, module: nn.Module) -> Graph:
        """The graph that reads `module`: the same object for as long as anyone holds it."""
        graph = _graphs_in_use.get(self)
        if graph is None:
            graph = _graphs_in_use[self] = replace(
                self.detached,
                lookup=partial(self.runner.look_up, module),
                original=partial(self.runner.run, module, self.output_shape),
                precisions=frozenset([self.precision]),
            )
        return graph


@dataclass
class _Entry:
    fingerprint: object
    traces: dict[Hashable, Trace] = field(default_factory=dict)


_entries: WeakKeyDictionary[nn.Module, _Entry] = WeakKeyDictionary()
_graphs_in_use: WeakValueDictionary[Trace, Graph] = WeakValueDictionary()


def find(module: nn.Module, signature: Hashable, fingerprint: object) -> Trace | None:
    entry = _entries.get(module)
    return entry.traces.get(signature) if entry and entry.fingerprint == fingerprint else None


def store(module: nn.Module, signature: Hashable, fingerprint: object, trace: Trace) -> None:
    if module not in _entries or _entries[module].fingerprint != fingerprint:
        _entries[module] = _Entry(fingerprint)
    _entries[module].traces[signature] = trace


def fingerprint(module: nn.Module) -> object:
    """All about a module that may shape its graph, but not the values of its named tensors."""
    submodules = list(module.modules())
    places = {id(submodule): place for place, submodule in enumerate(submodules)}

    def summary(value: Any, depth: int, named: bool = False) -> object:
        if type(value) in PLAIN_TYPES:
            return value
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                return None
            # A tensor in a container has no name to look up, so the graph holds its memory.
            return value.shape, value.dtype, value.device, named or id(value)
        if isinstance(value, float):
            return repr(value)  # NaN is unequal to itself
        if id(value) in places:
            return "submodule", places[id(value)]
        if depth < DEEPEST_ATTRIBUTE:
            if isinstance(value, dict):
                return [
                    (summary(k, depth + 1), summary(v, depth + 1, named)) for k, v in value.items()
                ]
            if isinstance(value, tuple | list | set):
                return [summary(item, depth + 1) for item in value]
            if isinstance(value, np.ndarray | np.generic):
                return value.shape, hash(value.tobytes())
            if not isinstance(value, ModuleType | logging.Logger) and hasattr(value, "__dict__"):
                return id(value), summary(dict(vars(value)), depth + 1)  # a configuration, say
        return id(value)  # not the object, which may refer back to the module

    def attributes(submodule: nn.Module) -> object:
        return [
            (
                name,
                summary(value, 0, isinstance(value, Tensor) or name in ("_parameters", "_buffers")),
            )
            for name, value in vars(submodule).items()
            if not isinstance(value, dict | set) or value  # most are empty tables of hooks
        ]

    def class_attributes(kind: type) -> object:
        own = (vars(base) for base in kind.__mro__ if not base.__module__.startswith("torch."))
        return [(k, summary(v, 0)) for table in own for k, v in table.items() if k[:2] != "__"]

    kinds = [class_attributes(kind) for kind in dict.fromkeys(map(type, submodules))]
    registered = [(op, entry, LAYERS[op]) for op, entry in REGISTERED.items()]
    instances = [(id(type(m)), attributes(m)) for m in submodules]
    return state.global_hooks(), registered, kinds, instances


def _no_module(*_: object) -> NoReturn:
    raise AssertionError("a detached graph was called")
