"""Turns an ONNX model into a graph of one example, after checking that it treats examples apart."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from torch import Tensor

from fastdual.graph.dag import Graph
from fastdual.graph.errors import UnsupportedError, ran_out_of_memory
from fastdual.importers.lower import Builder, Operand
from fastdual.importers.lower.outputs import Choice, joined, joined_answers
from fastdual.importers.onnx.batch import BatchSplitter
from fastdual.importers.onnx.example import fit_to_example
from fastdual.importers.onnx.labels import class_labels
from fastdual.importers.onnx.model import Input, declared_inputs, opset, read_model
from fastdual.importers.onnx.outputs import keep_outputs
from fastdual.importers.onnx.reference import Original
from fastdual.importers.onnx.walk import Walk, blaming
from fastdual.importers.passes import finished
from fastdual.layers import LAYERS, Curve, Elementwise

_TRIAL_BATCH = 3


def load_with(path: str | os.PathLike[str], convert: Callable[[onnx.ModelProto], Graph]) -> Graph:
    """Read a file and convert its model. Every error names the file."""
    model = None
    try:
        model = read_model(Path(path))
        with torch.device("cpu"):
            return convert(model)
    except Exception as error:
        if ran_out_of_memory(error):
            raise MemoryError(
                f"{path}: memory ran out while it loaded; free some, or use a larger machine"
            ) from error
        if isinstance(error, ValueError) and model is not None:
            error.args = (f"{path}: {error}".replace("\n", " "),)
        raise


def to_graph(
    model: onnx.ModelProto, outputs: Choice = None, example: Mapping[str, Tensor] | None = None
) -> Graph:
    """`model` loses the outputs that are not chosen."""
    if example is not None:
        fit_to_example(model.graph, example)
    classes = class_labels(model.graph)
    inputs, notes = declared_inputs(model.graph), keep_outputs(model, outputs)
    graph = _of_one_example(model, inputs)
    # A lone score stands between two classes.
    fits = len(graph.outputs) == 1 and len(classes) == max(graph.output_size, 2)
    return replace(graph, notes=notes, classes=classes if fits else ())


def to_whole_graph(model: onnx.ModelProto, outputs: Choice = None) -> Graph:
    """One example of the graph is all that the file takes, even if that is a batch."""
    inputs, notes = declared_inputs(model.graph), keep_outputs(model, outputs)
    return replace(_lower(model, inputs, {}), notes=notes)


def _of_one_example(model: onnx.ModelProto, inputs: Sequence[Input]) -> Graph:
    if any(spec.dynamic for spec in inputs):
        return _with_dynamic_batch(model, inputs)
    tensors: dict[str, Operand] = {}
    whole = _lower(model, inputs, tensors)
    # A fixed batch size shows as a first axis that all the inputs and outputs share.
    shapes = *whole.input_shapes, *(output.shape for output in whole.outputs.values())
    leading = {shape[:1] for shape in shapes}
    if len(leading) > 1 or any(spec.batched or len(spec.shape) < 2 for spec in inputs):
        return whole
    return _with_fixed_batch(model, inputs, whole, BatchSplitter(tensors, inputs[0].shape[0]))


def _with_dynamic_batch(model: onnx.ModelProto, inputs: Sequence[Input]) -> Graph:
    graph = _lower(model, inputs, {})
    several = [
        replace(spec, shape=spec.file_shape(_TRIAL_BATCH), batched=False) if spec.dynamic else spec
        for spec in inputs
    ]
    try:
        whole = _lower(model, several, {})
    except ValueError as error:
        if ran_out_of_memory(error):
            raise
        return graph  # Whatever it declares, it runs only one example at a time: view(1, -1).
    if not _treats_apart(whole, graph, _TRIAL_BATCH):
        raise UnsupportedError(
            "the model mixes the examples of a batch, or moves them off the first axis; "
            "export it without ops across that axis, or with a fixed batch size of 1"
        )
    assert isinstance(graph.original, Original)
    if all(spec.dynamic for spec in inputs) and not graph.original.custom:
        return replace(graph, original=replace(graph.original, rows=None))
    return graph


def _with_fixed_batch(
    model: onnx.ModelProto, inputs: Sequence[Input], whole: Graph, splitter: BatchSplitter
) -> Graph:
    rows = splitter.rows
    refusal = UnsupportedError(
        f"the model has a fixed batch size of {rows} and does not split into single examples; "
        "export it with a dynamic batch axis, or a batch size of 1"
    )
    single = [replace(spec, shape=spec.shape[1:], batched=True) for spec in inputs]
    try:
        graph = _lower(model, single, {}, splitter)
    except ValueError as error:
        raise refusal from error
    if not _treats_apart(whole, graph, rows):
        raise refusal
    return graph


def _lower(
    model: onnx.ModelProto,
    inputs: Sequence[Input],
    tensors: dict[str, Operand],
    splitter: BatchSplitter | None = None,
) -> Graph:
    """Fills `tensors` with what each name of the file stands for."""
    builder = Builder()
    tensors |= {s.name: builder.input(s.name, s.shape or (1,), s.file_shape(1)) for s in inputs}
    types = {spec.name: spec.dtype for spec in inputs}
    walk = Walk(builder, tensors, types, opset(model), splitter)
    names = [value.name for value in model.graph.output]
    results = dict(zip(names, walk.outputs(model.graph), strict=True))
    if len(results) > 1:
        builder.begin("output", "the outputs")
    result, outputs = joined(builder, results)
    # Exporters round the constants of a formula to float32, whatever the type of the file.
    graph = finished(result, torch.float32)
    rows = splitter.rows if splitter else 1
    original = Original(model, inputs, outputs, rows, walk.custom)
    graph = replace(graph, original=original)
    _check_weights(graph)
    dtypes = [getattr(torch, dtype.name) for dtype in types.values()]
    # The standard and the exporters write these with float32 constants, even in a float64 file.
    if any(call.op == "Attention" for call in walk.made_by.values()) or any(
        node.op in ("gelu", "hardswish") for node in graph.nodes.values()
    ):
        dtypes.append(torch.float32)
    walk.made_by.clear()  # Its calls refer back to it, which would keep all dense weights alive.
    return replace(graph, dtype=dtypes[0], precisions=frozenset(dtypes), outputs=outputs)


def _check_weights(graph: Graph) -> None:
    """Every weight must be finite, and of a shape that its layer can run with."""
    like = torch.zeros((), dtype=torch.float64)
    for layer in graph.bind(like).values():
        node = layer.node
        if not all(weight.isfinite().all() for weight in layer.weights.values()):
            raise ValueError(
                f"{node.source} has NaN or infinite weights, or divides by zero; "
                "export a model whose weights are finite"
            )
        with blaming(node.source):
            layer.forward(*(like.expand(1, *shape) for shape in node.input_shapes))


def _treats_apart(whole: Graph, graph: Graph, rows: int) -> bool:
    """Whether `whole`, whose one example is a batch of `rows`, is `graph` on each row.

    NaN in the other rows exposes any path from them, even through a ReLU that is off.
    """
    for name, output in graph.outputs.items():
        # One of several outputs may be a constant, which has no batch axis.
        sizes = (rows, 1) if len(graph.outputs) > 1 else (rows,)
        if math.prod(whole.outputs[name].shape) / math.prod(output.shape) not in sizes:
            return False
    generator = torch.Generator().manual_seed(0)
    samples = [
        torch.randn(1, *shape, dtype=torch.float64, generator=generator)
        for shape in whole.input_shapes
    ]
    pairs = list(zip(samples, graph.input_shapes, strict=True))
    examples = [x[0].expand(rows, *shape) for x, shape in pairs]
    expected = graph(*examples).reshape(rows, -1)
    if not expected.isfinite().all():
        whole, graph = _defined_everywhere(whole), _defined_everywhere(graph)
        expected = graph(*examples).reshape(rows, -1)
    for kept in (slice(None), slice(1), slice(-1, None)):
        spoil = torch.full((rows,), torch.nan, dtype=torch.float64)
        spoil[kept] = 0
        spoiled = [
            x if x.shape[1:] == shape else x + spoil.reshape(rows, *[1] * len(shape))
            for x, shape in pairs
        ]
        flat = whole(*spoiled).flatten()
        answers = [flat[output.place].reshape(output.shape) for output in whole.outputs.values()]
        error = (joined_answers(answers, graph.outputs, rows).reshape(rows, -1) - expected)[kept]
        if not error.abs().max() <= 1e-8 * (1 + expected.abs().max()):
            return False
    return True


def _defined_everywhere(graph: Graph) -> Graph:
    """With tanh for each entrywise function, since a root of a random probe is NaN by itself."""
    entrywise = {op for op, layer in LAYERS.items() if issubclass(layer, Curve | Elementwise)}
    nodes = {
        name: replace(node, op="tanh") if node.op in entrywise else node
        for name, node in graph.nodes.items()
    }
    return replace(graph, nodes=nodes)
