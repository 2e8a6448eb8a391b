"""The two Vision Transformers beside auto_LiRPA, in one run, in float32.

Each tool runs in its own process, on one input at a time. auto_LiRPA has to be importable.
"""

import argparse
import warnings

import numpy as np
import onnx
import torch
from networks import data_folder
from timing import DEVICE, Tool, in_own_process, matmul_rate, operations, timed
from torch import Tensor, nn

import fastdual

HEADS = 3
CASES = {
    "pgd": ("pgd_2_3_16", 8, "CROWN", ["crown"]),
    "ibp": ("ibp_3_3_8", 6, "CROWN", ["crown"]),
    "optimised": ("pgd_2_3_16", 2, "alpha-CROWN", [fastdual.Optimizer(steps=5), "optimized"]),
}  # network, inputs, the peer's method, our policies


class Block(nn.Module):
    def __init__(self, tokens: int, width: int, hidden: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.first, self.second = nn.BatchNorm1d(width), nn.BatchNorm1d(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens, width = self.tokens, self.out.in_features
        h = self.first(x.transpose(1, 2)).transpose(1, 2)
        q, k, v = (
            project(h).reshape(-1, tokens, HEADS, width // HEADS).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        p = (q @ k.transpose(2, 3) * (width // HEADS) ** -0.5).softmax(-1)
        x = x + self.out((p @ v).transpose(1, 2).reshape(-1, tokens, width))
        return x + self.mlp(self.second(x.transpose(1, 2)).transpose(1, 2))


class Vit(nn.Module):
    """The file's network as a module, which is what auto_LiRPA takes."""

    def __init__(self, file: onnx.ModelProto) -> None:
        super().__init__()
        held = {i.name: torch.tensor(onnx.numpy_helper.to_array(i)) for i in file.graph.initializer}

        def weights(op: str) -> list[list[Tensor]]:
            nodes = (node for node in file.graph.node if node.op_type == op)
            found = ([held[name] for name in node.input if name in held] for node in nodes)
            return [tensors for tensors in found if tensors]

        ((kernel, bias),), (last,) = weights("Conv"), weights("Gemm")
        (token,), (positions,), *biases = weights("Add")
        matrices, width, patch = weights("MatMul"), len(kernel), kernel.shape[-1]
        self.project = nn.Conv2d(3, width, patch, patch)
        self.token, self.positions = nn.Parameter(token), nn.Parameter(positions)
        self.blocks = nn.Sequential(
            *(Block(len(positions), width, 2 * width) for _ in matrices[::6])
        )
        self.norm, self.head = nn.BatchNorm1d(width), nn.Linear(width, 10)
        linear = [(w.T, b) for (w,), (b,) in zip(matrices, biases, strict=True)]
        for kind, tensors in (
            (nn.Conv2d, [(kernel, bias)]),
            (nn.Linear, [*linear, last]),
            (nn.BatchNorm1d, weights("BatchNormalization")),
        ):
            modules = (module for module in self.modules() if isinstance(module, kind))
            for module, own in zip(modules, tensors, strict=True):
                module.load_state_dict(dict(zip(module.state_dict(), own, strict=False)), False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x).flatten(2).transpose(1, 2)
        token = torch.zeros(x.shape[0], 1, x.shape[2], device=DEVICE) + self.token
        x = self.blocks(torch.cat([token, x], 1) + self.positions)
        return self.head(self.norm(x.mean(1)))


def peer(name: str, method: str) -> Tool:
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    path, probe = data_folder() / f"vit/{name}.onnx", torch.randn(1, 3, 32, 32).to(DEVICE)
    model = Vit(onnx.load(path)).to(DEVICE).eval().requires_grad_(False)
    torch.testing.assert_close(model(probe), fastdual.load_onnx(path)(probe), atol=1e-3, rtol=1e-3)
    options = {"softmax": "lse", "conv_mode": "matrix"}
    if method != "CROWN":
        # Its sparse α fails on these networks, so it is switched off.
        sparse = ("sparse_features_alpha", "sparse_spec_alpha", "sparse_intermediate_bounds")
        options |= dict.fromkeys(sparse, False)
        # Over the log-sum-exp softmax its steps gain nothing.
        options |= {"softmax": "complex", "fixed_reducemax_index": True}
    bounded = BoundedModule(model, probe, bound_opts=options, device=DEVICE)

    def run(ends: Tensor, c: Tensor) -> Tensor:
        given = BoundedTensor(ends.mean(1), PerturbationLpNorm(x_L=ends[:, 0], x_U=ends[:, 1]))
        with torch.set_grad_enabled(method != "CROWN"):
            return bounded.compute_bounds((given,), C=c, method=method, bound_upper=False)[
                0
            ].detach()

    return run


def ours(name: str, alpha: str | fastdual.Optimizer) -> Tool:
    graph = fastdual.load_onnx(data_folder() / f"vit/{name}.onnx")
    return lambda ends, c: (
        fastdual.bound(graph, fastdual.Box(*ends.unbind(1)), c, alpha, upper=False).lower
    )


def measure(make, name: str, method: object, count: int) -> tuple[float, float, float]:
    """Seconds per input, the mean bound, and our operations for the first input."""
    warnings.simplefilter("ignore")
    inputs = np.load(data_folder() / "vit/inputs.npz")
    ends = torch.tensor(np.stack([inputs["lower"], inputs["upper"]], 1)[:count]).to(DEVICE)
    c = fastdual.margins(torch.tensor(inputs["y"][:count]).to(DEVICE), 10)
    tool = make(name, method)
    milliseconds, lower = timed(tool, ends, c, 1)
    work = operations(lambda: tool(ends[:1], c[:1])) if method == "crown" else 0
    return milliseconds / 1000, lower.mean().item(), work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    print(
        "| Network | Inputs | Tool | Mean bound | s per input | Peak MB | Times faster "
        "| Share of a large product's rate |\n|---|--:|---|--:|--:|--:|--:|--:|"
    )
    for case in parser.parse_args().cases:
        name, count, peer_method, policies = CASES[case]
        peer_seconds = None
        for make, method in [(peer, peer_method), *((ours, alpha) for alpha in policies)]:
            (seconds, mean, work), peak = in_own_process(measure, make, name, method, count)
            peer_seconds = peer_seconds or seconds
            label = f"{method.steps} steps" if isinstance(method, fastdual.Optimizer) else method
            share = f"{work / seconds / matmul_rate():.0%}" if work else ""
            print(
                f"| {name} | {count} | {make.__name__}, {label} | {mean:.4f} | {seconds:.2f} "
                f"| {peak:.0f} | {peer_seconds / seconds:.1f} | {share} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
