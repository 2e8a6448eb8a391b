"""The entry point for ONNX files."""

import os

from fastdual.graph.dag import Graph


def load_onnx(path: str | os.PathLike[str]) -> Graph:
    """The graph of an .onnx or .onnx.gz file, of opset 7 or later and with one output.

    The graph takes (batch, *shape) for each input, whatever batch size the file has. `shape` is the
    file's without its batch axis, or all of it if there is no such axis. Raises ValueError for a
    file that cannot be read, and its subclass UnsupportedError for a model that cannot be bounded.
    Raises MemoryError for one that does not fit.
    """
    # Imported here, so that fastdual loads onnx only when a file is read.
    from fastdual.importers.onnx import load_with, to_graph

    return load_with(path, to_graph)
