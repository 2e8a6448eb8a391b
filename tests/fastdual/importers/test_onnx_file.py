"""Batch conventions, names, and the messages for files that cannot be read."""

import gzip
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.onnx_file import load_onnx
from tests.onnx_models import assert_matches_runtime, ints, make_model, op, save, scalar, weights

ROW, SERIES = ("n", 4), ("n", 2, 8)
HEADS = ("n", 1, 3, 2)
DIFFERENCE = np.array([[1], [-1]], np.float32)


def dense():
    return make_model(ROW, op("Gemm", "x", weights(4, 3), weights(3), out="h"), op("Relu", "h"))


def assert_refused(path, pattern, error=ValueError):
    with pytest.raises(error, match=pattern) as caught:
        load_onnx(path)
    message = str(caught.value)
    assert str(path) in message
    assert "\n" not in message
    assert "; " in message, "a remedy follows the cause"


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        (("n", 2), (-1, 2)),
        ((None, 2), (0, 2)),
        ((-1, 2), (-1, 2)),
        (("n", 2), (1, -1)),
        ((1, 2), (1, -1)),
        ((2,), (2,)),
        ((2, 2), (2, -1)),
        ((5, 2), (5, 2)),
        ((5, 2), (-1, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 2, 70])
def test_every_batch_convention_answers_row_by_row(shape, target, count, tmp_path):
    nodes = op("Reshape", "x", ints(*target), out="r"), op("MatMul", "r", DIFFERENCE)
    graph = load_onnx(save(tmp_path, make_model(shape, *nodes)))
    x = torch.rand(count, 2, generator=torch.Generator().manual_seed(0))
    assert graph.input_shapes == ((2,),)
    torch.testing.assert_close(graph(x), x[:, :1] - x[:, 1:])
    torch.testing.assert_close(graph.original(x), x[:, :1] - x[:, 1:])


def test_first_axis_that_the_output_lacks_is_no_batch(tmp_path):
    graph = load_onnx(save(tmp_path, make_model((3, 4), op("ReduceMean", "x", axes=[0]))))
    assert graph.input_shapes == ((3, 4),)


MEAN = op("ReduceMean", "x", out="m", axes=[0])
MIXING = {
    "mean": [op("ReduceMean", "x", axes=[0])],
    "centred": [MEAN, op("Sub", "x", "m")],
    "behind-a-dead-relu": [
        MEAN,
        op("Sub", "m", np.array(100, np.float32), out="low"),
        op("Relu", "low", out="off"),
        op("Add", "x", "off"),
    ],
    "softmax": [op("Softmax", "x", axis=0)],
    "under-a-root": [MEAN, op("Sub", "x", "m", out="d"), op("Sqrt", "d")],
    "reversed": [op("Slice", "x", ints(-1), ints(-99), ints(0), ints(-1))],
    "transposed": [op("Transpose", "x")],
}


@pytest.mark.parametrize("name", MIXING)
def test_dynamic_batch_that_mixes_examples_is_refused(name, tmp_path):
    path = save(tmp_path, make_model(ROW, *MIXING[name]))
    assert_refused(path, "mixes the examples", UnsupportedError)


@pytest.mark.parametrize(
    "nodes",
    [
        MIXING["centred"],
        MIXING["transposed"],
        [op("Add", "x", weights(4, 4))],
        [op("MatMul", weights(4, 4), "x")],
    ],
)
def test_fixed_batch_that_does_not_split_is_refused(nodes, tmp_path):
    path = save(tmp_path, make_model((4, 4), *nodes))
    assert_refused(path, "fixed batch size of 4", UnsupportedError)


@pytest.mark.parametrize("shape", [ROW, (2, 4)], ids=str)
def test_function_that_is_undefined_somewhere_is_no_sign_of_mixing(shape, tmp_path):
    graph = load_onnx(save(tmp_path, make_model(shape, op("Sqrt", "x"))))
    assert graph(torch.full((1, 4), 9.0)).tolist() == [[3.0] * 4]


def test_nodes_are_named_after_the_node_or_else_its_output(tmp_path):
    model = dense()
    model.graph.node[0].name = "fc"
    assert list(load_onnx(save(tmp_path, model)).nodes) == ["x", "fc", "y"]


def test_nodes_may_come_in_any_order(tmp_path):
    ordered, model = load_onnx(save(tmp_path, dense())), dense()
    model.graph.node.reverse()
    graph, x = load_onnx(save(tmp_path, model)), torch.from_numpy(weights(3, 4))
    assert repr(graph) == repr(ordered)
    torch.testing.assert_close(graph.original(x), ordered(x))


def test_a_constant_may_follow_the_node_that_reads_it(tmp_path):
    constant = op("Constant", out="c", value_floats=[1.0, 2, 3, 4])
    assert_matches_runtime(save(tmp_path, make_model(ROW, op("Add", "x", "c"), constant)))


def test_local_functions_are_inlined(tmp_path):
    model = make_model(ROW, op("Block", "x", domain="local"))
    body = [helper.make_node("Relu", ["a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Block", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    x = torch.tensor([[-1.0, 2, -3, 4]])
    torch.testing.assert_close(load_onnx(save(tmp_path, model))(x), x.relu())


SAME = {"auto_pad": "SAME_UPPER"}
UNSUPPORTED = {
    "Det node 'y': no dual layer covers this op;": make_model(("n", 2, 2), op("Det", "x")),
    "IsNaN node 'y'.*after a Softmax": make_model(ROW, op("IsNaN", "x")),
    "MaxPool.*Indices": make_model(SERIES, op("MaxPool", "x", out="y i", kernel_shape=[2])),
    "eps=0": make_model(ROW, op("LayerNormalization", "x", weights(4), epsilon=0.0)),
    "activation as the exponent": make_model(ROW, op("Pow", scalar(-2), "x")),
    "com.example.Relu node": make_model(ROW, op("Relu", "x", domain="com.example")),
    "Conv node 'y'.*depend on the input": make_model(SERIES, op("Conv", weights(1, 2, 8), "x")),
    "cast to INT64": make_model(ROW, op("Cast", "x", to=TensorProto.INT64)),
    "RandomNormal node": make_model(ROW, op("RandomNormal", shape=[4])),
    "Dropout.*training mode": make_model(ROW, op("Dropout", "x", "", np.array(True))),
    "BatchNormalization.*training mode": make_model(
        ROW, op("BatchNormalization", "x", *[weights(4) ** 2] * 4, out="y m v", training_mode=1)
    ),
    "stride beyond the kernel": make_model(
        SERIES, op("Conv", "x", weights(1, 2, 1), strides=[4], **SAME)
    ),
    "auto_pad with dilations": make_model(
        SERIES, op("AveragePool", "x", kernel_shape=[2], dilations=[2], **SAME), opset=19
    ),
    "Slice node 'y'.*empty tensor": make_model(ROW, op("Slice", "x", ints(2), ints(2), ints(1))),
    "axis 1 of input 'x' is dynamic": make_model(("n", "m"), op("Relu", "x")),
    "input 'x' is not a float": make_model(ROW, op("Neg", "x"), dtype=TensorProto.INT64),
}


@pytest.mark.parametrize("pattern", UNSUPPORTED)
def test_unsupported_model(pattern, tmp_path):
    assert_refused(save(tmp_path, UNSUPPORTED[pattern]), pattern, UnsupportedError)


BROKEN = {
    "Gemm node 'y' has NaN": make_model(ROW, op("Gemm", "x", weights(4, 3) * np.nan)),
    "Add node 'y' has NaN or infinite": make_model(ROW, op("Add", "x", weights(4) * np.inf)),
    "Div node 'y'.*divides by zero": make_model(ROW, op("Div", "x", weights(4) * 0)),
    "hides every key": make_model(
        ROW, op("Add", "x", scalar(-np.inf), out="s"), op("Softmax", "s")
    ),
    "Where node 'y' has NaN or infinite": make_model(
        ROW, op("Where", weights(4) > 0, scalar(-np.inf), "x")
    ),
    "Einsum node 'y' is malformed": make_model(ROW, op("Einsum", "x", equation="ijk->i")),
    "DFT node 'y' is malformed": make_model(SERIES, op("DFT", "x")),
    "no earlier node gives 'h'": make_model(ROW, op("Relu", "h")),
    "form a cycle": make_model(ROW, op("Relu", "y", out="h"), op("Relu", "h")),
    "no earlier node gives 'y'": make_model(ROW, op("Relu", "x", out="h")),
    "Gemm node 'y' is malformed": make_model(ROW, op("Gemm", "x")),
    "Gemm node 'y'.*shapes": make_model(ROW, op("Gemm", "x", weights(5, 3))),
    "Conv node 'y' is malformed": make_model(SERIES, op("Conv", "x", weights(3, 2, 2), weights(5))),
    "must be positive": make_model(SERIES, op("Conv", "x", weights(3, 2, 2), strides=[0])),
    "Reshape node 'y' is malformed": make_model(ROW, op("Reshape", "x", ints(1, 5))),
    "Transpose node 'y' is malformed": make_model(ROW, op("Transpose", "x", perm=[0, 0])),
    "Gather node 'y' is malformed": make_model(ROW, op("Gather", "x", ints(4), axis=1)),
    "axis 2 is out of range": make_model(ROW, op("ReduceMean", "x", axes=[2])),
    "Unrecognized attribute: axis": make_model(ROW, op("ReduceMean", "x", axis=1)),
    "input 'x' has no shape": make_model(None, op("Relu", "x")),
    "has no input": make_model({}, op("Relu", weights(4))),
    "uses opset 6": make_model(ROW, op("Relu", "x"), opset=6),
}


@pytest.mark.parametrize("pattern", BROKEN)
def test_broken_model(pattern, tmp_path):
    assert_refused(save(tmp_path, BROKEN[pattern]), pattern)


WRONG_FILES = {
    "No such file": lambda path: None,
    "Is a directory": lambda path: path.mkdir(),
    "is empty": lambda path: path.touch(),
    "zip archive, such as a PyTorch checkpoint": lambda path: torch.save({}, path),
    "is a pickle, such as a PyTorch checkpoint": lambda path: torch.save(
        {}, path, _use_new_zipfile_serialization=False
    ),
    "is a pickle": lambda path: path.write_bytes(pickle.dumps([1])),
    "safetensors": lambda path: path.write_bytes((8).to_bytes(8, "little") + b'{"w":{}}'),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is gzipped": lambda path: path.write_bytes(gzip.compress(dense().SerializeToString())),
    "is not ONNX": lambda path: path.write_text("<!DOCTYPE html><title>Not found</title>"),
}


@pytest.mark.parametrize("pattern", WRONG_FILES)
def test_wrong_file(pattern, tmp_path):
    WRONG_FILES[pattern](tmp_path / "model.onnx")
    assert_refused(tmp_path / "model.onnx", pattern)


@pytest.mark.parametrize(
    ("name", "pack"),
    [("net.onnx", bytes), ("net.onnx.gz", gzip.compress), ("net.json", bytes), ("net", bytes)],
)
def test_file_loads_whole_and_is_refused_when_cut_at_any_length(name, pack, tmp_path):
    path, content = tmp_path / name, pack(dense().SerializeToString())
    path.write_bytes(content)
    assert load_onnx(str(path)).output_size == 3
    for length in range(len(content)):
        path.write_bytes(content[:length])
        assert_refused(path, "cut short|empty")


def test_side_file(tmp_path):
    path, side = tmp_path / "model.onnx", tmp_path / "weights.data"
    onnx.save(dense(), path, save_as_external_data=True, location=side.name, size_threshold=0)
    graph, content = load_onnx(path), side.read_bytes()
    for length in (0, 5, len(content) - 4):
        side.write_bytes(content[:length])
        assert_refused(path, "side file.*weights.data")
    side.unlink()
    assert_refused(path, "side file.*weights.data")
    x = torch.ones(1, 4)
    torch.testing.assert_close(graph.original(x), graph(x))


def test_file_without_standard_ops_is_refused_by_name(tmp_path):
    model = make_model(ROW, op("Binarizer", "x", domain="ai.onnx.ml", scale=[2.0], offset=[0.0]))
    model.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    assert_refused(save(tmp_path, model), "ai.onnx.ml.Binarizer node", UnsupportedError)


BEYOND_MEMORY = {
    "in numpy": [op("ConstantOfShape", ints(2**58), out="c"), op("Mul", "x", "c")],
    "in torch": [op("Tile", "x", ints(1, 2**55))],
}


@pytest.mark.parametrize("name", BEYOND_MEMORY)
def test_lack_of_memory_is_no_fault_of_the_file(name, tmp_path):
    assert_refused(
        save(tmp_path, make_model(ROW, *BEYOND_MEMORY[name])), "memory ran out", MemoryError
    )


def test_default_device_does_not_matter(tmp_path):
    with torch.device("meta"):
        graph = load_onnx(save(tmp_path, dense()))
    assert graph(torch.ones(1, 4)).isfinite().all()


def test_importing_the_reader_does_not_import_onnx():
    code = "import sys, fastdual.importers.onnx_file; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
