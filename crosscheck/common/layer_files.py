"""The files of `--layers`, whose layers are registered while a command or a worker's chunk runs.

A command that offers the option does its work within `with layers_from(paths)`. Its workers and
its records then ask `loaded_files`.
"""

from __future__ import annotations

import hashlib
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdual import Graph
    from fastdual.layers import Layer

# By op, the layer and the keywords of `register`.
Registrations = Mapping[str, tuple["type[Layer]", Mapping[str, Any]]]


@dataclass(frozen=True)
class LayerFile:
    """With its text, since a remote worker lacks the file."""

    path: Path
    text: bytes = field(repr=False)


Files = tuple[LayerFile, ...]


@dataclass
class _InUse:
    """The table of ops is the whole process's, and a Dask worker's threads may serve two runs."""

    files: Files = ()
    users: int = 0
    undo: ExitStack = field(default_factory=ExitStack)
    changed: threading.Condition = field(default_factory=threading.Condition)


_in_use = _InUse()


@contextmanager
def layers_from(paths: Sequence[Path] | None) -> Iterator[None]:
    with registered(tuple(map(_read, dict.fromkeys(paths or ())))):
        yield


@contextmanager
def registered(files: Files) -> Iterator[None]:
    """Waits while another thread works with other files, so that no run meets another's layers."""
    with _in_use.changed:
        _in_use.changed.wait_for(lambda: not _in_use.users or _in_use.files == files)
        if not _in_use.users:
            with ExitStack() as stack:
                for position in range(len(files)):
                    stack.enter_context(_installed(*_run_last(files[: position + 1])))
                _in_use.files, _in_use.undo = files, stack.pop_all()
        _in_use.users += 1
    try:
        yield
    finally:
        with _in_use.changed:
            _in_use.users -= 1
            if not _in_use.users:
                _in_use.files = ()
                _in_use.undo.close()
                _in_use.changed.notify_all()


def loaded_files() -> Files:
    return _in_use.files


def layers_digest() -> str | None:
    """Of the loaded files' texts in their order, so that the files may move. None without any."""
    digests = [hashlib.sha256(file.text).digest() for file in loaded_files()]
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None


def layer_notes(graph: Graph) -> tuple[str, ...]:
    """The long softmaxes and the user's layers that the results rest on, and the unused files."""
    from fastdual.importers import long_softmaxes

    files, used = loaded_files(), {node.op for node in graph.nodes.values()}
    notes = []
    if long := long_softmaxes(graph):
        notes.append(
            f"the softmax {', '.join(map(repr, long))} takes the long form, since its differences "
            "do not fit in memory; that is looser on wide regions"
        )
    for position, file in enumerate(files):
        _, registrations = _run_last(files[: position + 1])
        if ops := ", ".join(repr(op) for op in registrations if op in used):
            notes.append(
                f"the results rest on your layer for {ops} in {file.path}, and hold only if it is "
                "sound; test it with crosscheck.testing.assert_dual_layer"
            )
        else:
            notes.append(
                f"the network uses no layer of {file.path}; register(…, onnx=…) matches a type of "
                "ONNX node, and register(…, module=…) a module"
            )
    return tuple(notes)


def _read(path: Path) -> LayerFile:
    try:
        return LayerFile(path, path.read_bytes())
    except OSError as error:
        raise ValueError(
            f"cannot read {path} ({error.strerror}); give --layers a Python file"
        ) from None


@lru_cache(maxsize=64)
def _run_last(files: Files) -> tuple[ModuleType, Registrations]:
    """The last file's module, and what it registers when it runs after the others.

    It runs only once, since a package that it imports would not register a second time.
    """
    file, before = files[-1], _registrations()
    module = ModuleType(_module_name(file))
    module.__file__ = str(file.path)
    # What the file prints must not end up in the JSON.
    with _installed(module, {}), redirect_stdout(sys.stderr):
        try:
            exec(compile(file.text, str(file.path), "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(file.path)]
            where = f"{file.path}, line {lines[-1]}" if lines else file.path
            raise ValueError(
                f"{where}: {type(error).__name__}: {error}; give --layers a Python file that runs, "
                "and that imports only what is installed"
            ) from error
        added = {op: new for op, new in _registrations().items() if new != before.get(op)}
    if not added:
        raise ValueError(f"{file.path} registers no layer; put @fastdual.register(…) on its class")
    return module, added


def _module_name(file: LayerFile) -> str:
    """The file's own name if that is free, so that the user's other files can import it."""
    name = file.path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    return name


@contextmanager
def _installed(module: ModuleType, added: Registrations) -> Iterator[None]:
    """Afterwards the table of ops is as it was, whatever was registered in between."""
    before = _registrations()
    sys.modules.setdefault(module.__name__, module)
    try:
        _set_registrations({**before, **added})
        yield
    finally:
        _set_registrations(before)
        if sys.modules.get(module.__name__) is module:
            del sys.modules[module.__name__]


def _registrations() -> Registrations:
    from fastdual.layers import LAYERS, REGISTERED

    return {op: (LAYERS[op], vars(entry)) for op, entry in REGISTERED.items()}


def _set_registrations(registrations: Registrations) -> None:
    from fastdual.layers import register, unregister

    for op in _registrations():
        unregister(op)
    for op, (layer, keywords) in registrations.items():
        register(op, **keywords)(layer)
