"""Ops that have no lowering of ours, and that torch or onnx define by others."""

from contextlib import suppress
from itertools import product

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

from fastdual import UnsupportedError
from fastdual.importers.onnx import LOWERINGS, to_whole_graph
from fastdual.importers.onnx.walk import has_definition
from tests.fastdual.importers.module_cases import assert_follows, side_by_side, weight
from tests.fastdual.importers.onnx_folding_cases import CASES
from tests.fastdual.importers.test_onnx_folding import VERSIONS, in_runtime, node_of
from tests.onnx_models import assert_matches_runtime, make_model, op, save


def test_torch_decomposes_and_the_result_has_the_name_of_the_op():
    functions = {
        "lerp": lambda m, x: torch.lerp(x, m.w, 0.3),
        "addcmul": lambda m, x: torch.addcmul(x, x, m.w, value=2),
        "diff": lambda m, x: x.diff(),
        "upsample_linear1d": lambda m, x: F.interpolate(x, scale_factor=2, mode="linear"),
        "aminmax": lambda m, x: torch.aminmax(x, dim=1).max,
    }
    torch.manual_seed(0)
    module = side_by_side(functions.values(), w=weight(5)).double()
    graph = assert_follows(module, torch.randn(2, 2, 5))
    assert {name.partition("/")[0] for name in graph.nodes} == {"input", "cat", *functions}


def with_free_input(node, arrays, opset):
    free = helper.make_tensor_value_info("x0", TensorProto.FLOAT, arrays["x0"].shape)
    constants = [numpy_helper.from_array(x, name) for name, x in arrays.items() if name != "x0"]
    output = helper.make_empty_tensor_value_info("y0")
    graph = helper.make_graph([node], "case", [free], [output], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def test_every_onnx_definition_that_loads_agrees_with_onnxruntime_in_every_opset():
    """A new lowering can let further definitions load, and they are then tested here."""
    loaded = set()
    for kind in VERSIONS.keys() - LOWERINGS.keys():
        if not has_definition(kind, onnx.defs.onnx_opset_version()):
            continue
        for case, opset in product((case for case in CASES if case[0] == kind), VERSIONS[kind]):
            node, arrays = node_of(*case, opset) or (None, {})
            x = arrays.get("x0", np.zeros(0))
            if x.dtype != np.float32 or not (x.size and x.ndim):
                continue
            if expected := in_runtime(node, arrays, opset):
                with suppress(UnsupportedError):
                    graph = to_whole_graph(with_free_input(node, arrays, opset))
                    y = graph(torch.tensor(x).reshape(1, *graph.input_shapes[0])).flatten()
                    np.testing.assert_allclose(
                        y, expected[0][0].ravel(), 1e-4, 1e-4, err_msg=f"opset {opset}: {case}"
                    )
                    loaded.add((kind, opset))
    assert {("ReduceL2", 7), ("ReduceL2", 18), ("DepthToSpace", 11), ("Swish", 24)} <= loaded


def test_the_nodes_of_a_definition_are_parts_of_the_files_node(tmp_path):
    model = make_model(("n", 4), op("ReduceL1", "x", axes=[1], name="norm"), opset=9)
    graph = assert_matches_runtime(save(tmp_path, model))
    assert list(graph.nodes) == ["x", "norm/abs", "norm"]
