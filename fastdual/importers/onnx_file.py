"""The entry point for ONNX files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fastdual.graph.dag import Graph
from fastdual.importers.lower.messages import ran_out_of_memory

if TYPE_CHECKING:
    from onnx import ModelProto

ToGraph = Callable[["ModelProto"], Graph]


def load_onnx(path: str | os.PathLike[str]) -> Graph:
    """The graph of an .onnx or .onnx.gz file, of opset 7 or later and with one output.

    The graph takes (batch, *shape) for each input, whatever batch size the file has. `shape` is the
    file's without its batch axis, or all of it if there is no such axis. Raises ValueError for a
    file that cannot be read, and its subclass UnsupportedError for a model that cannot be bounded.
    Raises MemoryError for one that does not fit.
    """
    # Imported here, so that fastdual loads onnx only when a file is read.
    from fastdual.importers.onnx.graph import to_graph

    return load_with(path, to_graph)


def load_with(path: str | os.PathLike[str], to_graph: ToGraph) -> Graph:
    try:
        return _load(path, to_graph)
    except Exception as error:
        if ran_out_of_memory(error):
            raise MemoryError(
                f"{path}: memory ran out while it loaded; free some, or use a larger machine"
            ) from error
        raise


def _load(path: str | os.PathLike[str], to_graph: ToGraph) -> Graph:
    from fastdual.importers.onnx.model import read_model

    model = read_model(Path(path))
    try:
        with torch.device("cpu"):
            return to_graph(model)
    except ValueError as error:
        error.args = (f"{path}: {error}".replace("\n", " "),)
        raise
