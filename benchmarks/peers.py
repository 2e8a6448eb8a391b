"""Time the margins' lower bounds beside convex_adversarial and auto_LiRPA, in one run.

Every tool gets the same module and images in float32, must give the same bounds, and is timed at
its own best batch size. auto_LiRPA and convex_adversarial have to be importable.
"""

import argparse
import platform
import statistics
import warnings

import torch
from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from convex_adversarial import DualNetwork
from networks import as_module, data_folder, mnist
from timing import Tool, timed
from torch import Tensor, nn

import fastdual

CASES = {
    "adv-mlp-b-0.03": ("lp-barrier/adv-mlp-b-0.03.onnx", 0.03, 1000),
    "mlp-9x100-adv": ("lp-barrier/mlp-9x100-adv.onnx", 0.02, 200),
    "mnist-cnn": ("wong-kolter/mnist-cnn.onnx", 0.1, 100),
    "cnn-small-adv": ("lp-barrier/cnn-small-adv.onnx", 0.08, 50),
}  # file, ε, images timed
BATCH_SIZES = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000)
FINALISTS = 2
ROUNDS = 3


def ours(model: nn.Sequential, eps: float, policy: str) -> Tool:
    return lambda x, c: (
        fastdual.bound(model, fastdual.Ball(x, eps, clip=(0, 1)), c, policy, upper=False).lower
    )


def convex_adversarial(model: nn.Sequential, eps: float) -> Tool:
    return lambda x, c: DualNetwork(model, x, eps, bounded_input=True)(c)


def auto_lirpa(model: nn.Sequential, eps: float, policy: str, sparse: bool) -> Tool:
    # By default (sparse) it skips neurons that intervals call stable, which moves its bounds a bit.
    options = {
        "activation_bound_option": "same-slope" if policy == "wong-kolter" else "adaptive",
        "sparse_intermediate_bounds": sparse,
    }
    bounded = BoundedModule(model, torch.zeros(1, 1, 28, 28), bound_opts=options)

    def run(x: Tensor, c: Tensor) -> Tensor:
        box = PerturbationLpNorm(x_L=(x - eps).clamp(min=0), x_U=(x + eps).clamp(max=1))
        given = (BoundedTensor(x, box),)
        return bounded.compute_bounds(x=given, C=c, method="CROWN", bound_upper=False)[0]

    return run


def promising_batches(tool: Tool, x: Tensor, c: Tensor) -> list[int]:
    """The fastest few sizes in a short trial, which ends once they have become clearly slower."""
    times: dict[int, float] = {}
    for batch in (size for size in BATCH_SIZES if size <= len(x)):
        count = batch * max(1, len(x) // 10 // batch)
        times[batch] = min(timed(tool, x[:count], c[:count], batch)[0] for _ in range(2))
        if times[batch] > 2 * min(times.values()):
            break
    return sorted(times, key=times.__getitem__)[:FINALISTS]


def compare(name: str, policy: str) -> None:
    file, eps, count = CASES[name]
    graph = fastdual.load_onnx(data_folder() / file)
    x, labels = mnist(count)
    c = fastdual.margins(labels, 10)
    tools = {"dualcheck": ours(as_module(graph), eps, policy)}
    if policy == "wong-kolter":
        tools["convex_adversarial"] = convex_adversarial(as_module(graph), eps)
    for label, sparse in (("auto_LiRPA", True), ("auto_LiRPA, not sparse", False)):
        tools[label] = auto_lirpa(as_module(graph), eps, policy, sparse)
    entries = [(k, batch) for k, tool in tools.items() for batch in promising_batches(tool, x, c)]
    # Taking turns spreads the machine's changes of pace over all the tools.
    rounds = [
        {(k, batch): timed(tools[k], x, c, batch) for k, batch in entries} for _ in range(ROUNDS)
    ]
    times = {entry: statistics.median(run[entry][0] for run in rounds) for entry in entries}
    best = {k: min((e for e in entries if e[0] == k), key=times.__getitem__) for k in tools}
    for label, entry in best.items():
        difference = rounds[0][entry][1] - rounds[0][best["dualcheck"]][1]
        print(
            f"| {name} | {policy} | {label} | {entry[1]} | {times[entry]:.3g} "
            f"| {times[entry] / times[best['dualcheck']]:.1f} | {difference.abs().max():.0e} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--policies", nargs="+", default=["wong-kolter", "crown"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Network | Policy | Tool | Batch | ms per image | Time ratio | Largest difference |")
    print("|---|---|---|--:|--:|--:|--:|")
    with torch.no_grad():
        for name in arguments.networks:
            for policy in arguments.policies:
                compare(name, policy)


if __name__ == "__main__":
    main()
