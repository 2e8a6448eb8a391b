"""The entry point for ONNX files."""

import os
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from fastdual.graph.dag import Graph
from fastdual.importers.lower.outputs import Choice


def load_onnx(
    path: str | os.PathLike[str],
    outputs: Choice = None,
    example: Mapping[str, Tensor] | None = None,
) -> Graph:
    """The graph of an .onnx or .onnx.gz file, of opset 7 or later.

    outputs: a name or a position, or a list of them. By default all are flattened and joined.
    example: (batch, *shape) for some inputs, by name. It sets their dynamic axes. An integer or
        boolean input, such as a mask, is held at its value, and the graph takes only the others.

    The graph takes (batch, *shape) for each input, whatever batch size the file has. `shape` is the
    file's without its batch axis, or all of it if there is no such axis. Raises ValueError for a
    file that cannot be read, and its subclass UnsupportedError for a model that cannot be bounded.
    Raises MemoryError for one that does not fit.
    """
    # Imported here, so that fastdual loads onnx only when a file is read.
    from fastdual.importers.onnx import load_with, to_graph

    return load_with(path, partial(to_graph, outputs=outputs, example=example))
