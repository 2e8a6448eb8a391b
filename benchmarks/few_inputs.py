"""A CROWN bound on networks with few inputs, beside auto_LiRPA, each in its own process (Linux).

The CPU seconds are the bound's own, and the peak is the whole process's. auto_LiRPA
gets the file's layers as a `Sequential`, and its rows in batches, or cgan takes over 9 GB.
"""

import argparse
import gzip
import signal
import sys
import time
import warnings
from contextlib import redirect_stdout, suppress

import onnx
import torch
from large import TLL, query_bound, vnncomp
from onnx import numpy_helper
from timing import in_own_process, machine
from torch import nn

from crosscheck.vnnlib import read_query

CGAN = (
    "cgan/cGAN_imgSz32_nCh_1.onnx.gz",
    "cgan/cGAN_imgSz32_nCh_1_prop_3_input_eps_0.020_output_eps_0.025.vnnlib.gz",
)
CASES = {"cgan": CGAN, "tll-64": TLL}


def as_sequential(network: str) -> nn.Sequential:
    """The few ops that these two files have, which are chains."""
    graph = onnx.load_from_string(gzip.decompress(vnncomp(network).read_bytes())).graph
    tensors = {own.name: torch.tensor(numpy_helper.to_array(own)) for own in graph.initializer}
    layers: list[nn.Module] = []
    for node in graph.node:
        given = {own.name: onnx.helper.get_attribute_value(own) for own in node.attribute}
        weights = [tensors[name] for name in node.input if name in tensors]
        match node.op_type:
            case "Constant":
                tensors[node.output[0]] = torch.tensor(numpy_helper.to_array(given["value"]))
            case "Relu":
                layers.append(nn.ReLU())
            case "Reshape":
                shape = weights[0][1:].tolist()
                layers.append(nn.Unflatten(1, shape) if len(shape) > 1 else nn.Flatten())
            case "Add":
                layers[-1].bias = nn.Parameter(weights[0])
            case _:
                layers.append(weighted(node.op_type, given, weights))
    return nn.Sequential(*layers).eval()


def weighted(op: str, given: dict, weights: list[torch.Tensor]) -> nn.Module:
    layer: nn.Module
    if op in ("Gemm", "MatMul"):
        weights[0] = weights[0] if given.get("transB") else weights[0].T
        layer = nn.Linear(*reversed(weights[0].shape), bias=len(weights) > 1)
    elif op == "BatchNormalization":
        layer = nn.BatchNorm2d(len(weights[0]), given["epsilon"])
    else:
        channels = weights[0].shape[:2]
        kind = {"Conv": nn.Conv2d, "ConvTranspose": nn.ConvTranspose2d}[op]
        geometry = given["kernel_shape"], given["strides"], given["pads"][:2]
        layer = kind(*(channels[::-1] if op == "Conv" else channels), *geometry)
    for own, weight in zip(layer.state_dict().values(), weights, strict=False):
        own.copy_(weight)
    return layer


@torch.no_grad()
def measure(name: str, method: str | None, limit: float) -> tuple[float, list[float] | None]:
    """`method` is auto_LiRPA's, or None for dualcheck."""
    warnings.simplefilter("ignore")
    if method is None:
        work = query_bound(*CASES[name])
    else:
        from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

        box = read_query(vnncomp(CASES[name][1])).regions[0]
        lower, upper = torch.tensor(box.outer).float().unsqueeze(1)
        options = {"crown_batch_size": 512, "batched_crown_max_vram_ratio": 0.9}
        model = BoundedModule(
            as_sequential(CASES[name][0]), lower, bound_opts=options, device="cpu"
        )
        x = (BoundedTensor(lower, PerturbationLpNorm(x_L=lower, x_U=upper)),)
        c = torch.tensor(box.rows).float()[None]

        def work() -> list[float]:
            found, _ = model.compute_bounds(x=x, C=c, method=method, bound_upper=False)
            return found.flatten().tolist()

    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, limit)
    start, lower_bounds = time.process_time(), None
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):
        lower_bounds = work()
    signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - start, lower_bounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--limit", type=float, default=60, help="CPU seconds for each bound")
    arguments = parser.parse_args()
    print(f"{machine()}\n")
    print("| Network | Tool | Seconds | Peak MB | First bound |\n|---|---|--:|--:|--:|")
    tools = {"dualcheck": None, "auto_LiRPA, CROWN": "CROWN"}
    for name in arguments.cases:
        for label, method in tools.items():
            (seconds, lower), peak = in_own_process(measure, name, method, arguments.limit)
            first = "unfinished" if lower is None else f"{lower[0]:.6g}"
            cells = f"{seconds:.3g} | {peak:.0f} | {first}"
            print(f"| {name} | {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
