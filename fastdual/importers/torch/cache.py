"""Remembers the traces of each module for as long as it lives and keeps its structure."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn

from fastdual.importers.torch import state
from fastdual.importers.torch.run import Trace
from fastdual.layers.registry import LAYERS, REGISTERED

PLAIN_TYPES = frozenset({bool, int, str, bytes, type(None)})
TABLE_TYPES = frozenset({dict, OrderedDict, set})
TENSOR_TABLES = ("_parameters", "_buffers")
DEEPEST_ATTRIBUTE = 4  # also ends the walk through a container that holds itself

# For each module its fingerprint, and its traces by the signatures of their inputs.
_entries: WeakKeyDictionary[nn.Module, tuple[object, dict[Hashable, Trace]]] = WeakKeyDictionary()


def traces_of(module: nn.Module) -> dict[Hashable, Trace]:
    """The table to read and add to. It is a new one whenever the structure has changed."""
    fingerprint = _fingerprint(module)
    entry = _entries.get(module)
    if entry is None or entry[0] != fingerprint:
        entry = _entries[module] = fingerprint, {}
    return entry[1]


def _fingerprint(module: nn.Module) -> object:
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

    def member(value: Any) -> object:
        return summary(value, 0, isinstance(value, Tensor))

    def table(tensors: Mapping[str, Tensor | None]) -> object:
        return [(key, summary(tensor, 1, named=True)) for key, tensor in tensors.items()]

    def attributes(submodule: nn.Module) -> object:
        found = []
        for name, value in vars(submodule).items():
            # Most are plain values or empty tables of hooks, and each call of a model passes here.
            if type(value) in PLAIN_TYPES:
                found.append((name, value))
            elif type(value) not in TABLE_TYPES or value:
                found.append((name, table(value) if name in TENSOR_TABLES else member(value)))
        return found

    def class_attributes(kind: type) -> object:
        own = (vars(base) for base in kind.__mro__[:-1] if not base.__module__.startswith("torch."))
        return [(k, summary(v, 0)) for table in own for k, v in table.items() if k[:2] != "__"]

    kinds = dict.fromkeys(map(type, submodules))
    of_users = [
        class_attributes(kind)
        for kind in kinds
        if not kind.__module__.startswith("torch.nn.modules.")
    ]
    registered = [(op, entry, LAYERS[op]) for op, entry in REGISTERED.items()]
    instances = [(id(type(m)), attributes(m)) for m in submodules]
    return state.global_hooks(), registered, of_users, instances
