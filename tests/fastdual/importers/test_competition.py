"""Networks of VNN-COMP load, and compute what onnxruntime does."""

import gzip

import numpy as np
import onnxruntime
import torch

import fastdual
from tests.sweep import some


def runtime(path, graph, inputs):
    """The joined outputs for one example, which fills the batch of a file with a fixed one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(gzip.decompress(path.read_bytes()), options)
    feed = {
        spec.name: np.resize(
            x.numpy(), [n if isinstance(n, int) and n > 0 else 1 for n in spec.shape]
        )
        for spec, x in zip(session.get_inputs(), inputs, strict=True)
    }
    pairs = zip(session.run(None, feed), graph.outputs.values(), strict=True)
    return np.concatenate([y.ravel()[: np.prod(output.shape)] for y, output in pairs])


@torch.no_grad()
def test_the_networks_match_onnxruntime(data):
    paths = sorted((data / "vnncomp").rglob("*.onnx.gz"))
    assert paths
    for path in some(paths, 6, first=5):
        graph, generator = fastdual.load_onnx(path), torch.Generator().manual_seed(0)
        inputs = [torch.rand(1, *shape, generator=generator) for shape in graph.input_shapes]
        expected = runtime(path, graph, inputs)
        assert np.isfinite(expected).all(), path
        limits = {"atol": 1e-4 * (1 + abs(expected).max()), "err_msg": str(path)}
        for run in graph, graph.original:
            np.testing.assert_allclose(run(*inputs).flatten(), expected, **limits)
