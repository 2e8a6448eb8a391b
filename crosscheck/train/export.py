"""The trained network as an ONNX file, which is read back before it counts."""

import io
import logging
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

import fastdual

OPSET = 20
TOLERANCE = 1e-3


def onnx_bytes(model: nn.Module, x: Tensor) -> bytes:
    """`model` is in evaluation mode, and `x` is a few examples. The file's batch axis is free."""
    traced = fastdual.trace(model, x)
    has_fft = any(node.op == "fourier" for node in traced.nodes.values())
    content = _exported(model, x, has_fft)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        path.write_bytes(content)
        graph = fastdual.load_onnx(path)
    with torch.no_grad():
        wanted = traced(x).reshape(len(x), -1)
        error = (graph(x).reshape(len(x), -1) - wanted).abs().max()
    if not error <= TOLERANCE * (1 + wanted.abs().max()):
        raise ArithmeticError(f"the ONNX export differs from the model, by {error:.3g}")
    return content


def _exported(model: nn.Module, x: Tensor, has_fft: bool) -> bytes:
    file = io.BytesIO()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of torchvision's absence
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(
                model,
                (x,),
                file,  # type: ignore[arg-type]
                input_names=["input"],
                output_names=["logits"],
                dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
                opset_version=OPSET,
                # The older exporter is quick and keeps the modules' names, but it has no FFT.
                dynamo=has_fft,
                verbose=False,
            )
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"torch cannot export the architecture to ONNX ({cause})") from error
    exported = onnx.load_from_string(file.getvalue())
    modules = [node.name.strip("/").rpartition("/")[0] for node in exported.graph.node]
    for node, module in zip(exported.graph.node, modules, strict=True):
        del node.metadata_props[:]  # stack traces, with the paths of the user's machine
        if module and modules.count(module) == 1:
            node.name = module.replace("/", ".")  # "/fc1/Gemm" becomes "fc1"
    return exported.SerializeToString()
