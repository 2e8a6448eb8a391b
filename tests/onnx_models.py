"""Small ONNX models for the tests of the reader, and the comparison with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from crosscheck.bridge.import_check import compare
from fastdual.importers.onnx_file import load_onnx


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, dtype=np.int64)


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def op(kind, *operands, out="y", **attributes):
    """A node whose operands are names of tensors, or arrays that become initializers."""
    return kind, operands, out.split(), attributes


def make_model(shape, *ops, opset=17, outputs=("y",), dtype=onnx.TensorProto.FLOAT):
    """`shape` is that of the input x, or a dictionary of inputs."""
    nodes, initializers = [], []
    for kind, operands, results, attributes in ops:
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                initializers.append(numpy_helper.from_array(operand, f"w{len(initializers)}"))
            names.append(operand if isinstance(operand, str) else initializers[-1].name)
        nodes.append(helper.make_node(kind, names, results, **attributes))
    shapes = shape if isinstance(shape, dict) else {"x": shape}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, dtype, axes) for name, axes in shapes.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def save(folder, model):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def assert_matches_runtime(path, tolerance=2e-5):
    """Both the graph and its `original`, on three examples. The file's batch is 1 or dynamic."""
    graph = load_onnx(path)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(3, *shape, generator=generator) for shape in graph.input_shapes]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    answers = []
    for example in zip(*inputs, strict=True):
        feed = {
            spec.name: x.numpy().reshape([1] * (len(spec.shape) - x.dim()) + [*x.shape])
            for spec, x in zip(session.get_inputs(), example, strict=True)
        }
        (answer,) = session.run(None, feed)
        answers.append(answer[0] if answer.ndim > 1 and len(answer) == 1 else answer)
    expected = torch.from_numpy(np.stack(answers))
    limits = {"rtol": 0, "atol": tolerance * (1 + expected.abs().max().item())}
    doubles = [x.double() for x in inputs]
    if expected.dim() == 1:  # a graph gives each example at least one axis
        expected = expected[:, None]
    torch.testing.assert_close(graph(*inputs), expected, **limits)
    torch.testing.assert_close(graph(*doubles), expected.double(), **limits)
    torch.testing.assert_close(graph.original(*doubles), expected, **limits)
    assert compare(graph, inputs).agrees.all()
    return graph
