"""Time the margins' lower bounds beside convex_adversarial and auto_LiRPA, in one run.

Every tool gets the same weights and images in float32, and is timed at its own best batch size and
settings. auto_LiRPA and convex_adversarial have to be importable.
"""

import argparse
import statistics
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from networks import as_module, as_modules, cifar, data_folder, mnist
from timing import DEVICE, Tool, added_memory, machine, matmul_rate, operations, timed
from torch import Tensor, nn

import fastdual
from fastdual.boxes.kernel import native


class Case(NamedTuple):
    folder: str
    eps: float
    images: int
    clip: tuple[int, int] | None = (0, 1)


CASES = {
    "adv-mlp-b-0.03": Case("lp-barrier", 0.03, 1000),
    "mlp-9x100-adv": Case("lp-barrier", 0.02, 250),
    "mnist-cnn": Case("wong-kolter", 0.1, 50),
    "cnn-small-adv": Case("lp-barrier", 0.08, 50),
    "cnn-deep-2-adv": Case("lp-barrier", 0.08, 10),
    "resnet_2b": Case("vnncomp2021/cifar10_resnet", 0.032, 4, None),  # 2/255, normalised
}
BATCH_SIZES = (1, 2, 4, 10, 25, 50, 125, 250, 500, 1000, 2500, 10_000)
MORE_ON_A_CARD = 10  # times as many images
FINALISTS = 2
ROUNDS = 3


def ours(graph: fastdual.Graph, case: Case, policy: str) -> Tool:
    model = as_module(graph)

    def run(x: Tensor, c: Tensor) -> Tensor:
        ball = fastdual.Ball(x, case.eps, clip=case.clip)
        return fastdual.bound(model, ball, c, policy, upper=False).lower

    return run


def convex_adversarial(graph: fastdual.Graph, case: Case) -> Tool:
    from convex_adversarial import Dense, DenseSequential, DualNetwork

    modules, steps, done = as_modules(graph), [], list(graph.inputs)
    for name, module in modules.items():
        if isinstance(module, nn.Conv2d):  # it needs windows that end with the map: add zero taps
            span = graph.nodes[name].input_shapes[0][-1] + 2 * module.padding[0]
            spare = (span - module.kernel_size[0]) % module.stride[0]
            module.weight.data = nn.functional.pad(module.weight, (0, spare, 0, spare))
    residual = any(node.op == "add" for node in graph.nodes.values())
    for name, node in graph.nodes.items():
        readers = [graph.nodes[reader].op for reader in graph.consumers[name]]
        if name in done or (node.op == "conv" and readers == ["add"]):
            continue
        if node.op == "add":  # one step, which reads several of the outputs before it
            branches = {j: nn.Sequential() for j in node.inputs if j in done}
            branches |= {graph.nodes[j].inputs[0]: modules[j] for j in node.inputs if j not in done}
            modules[name] = Dense(*map(branches.get, done[min(map(done.index, branches)) :]))
        elif (
            node.op == "conv" and residual and steps
        ):  # it asks this of every layer that a branch skips
            modules[name] = Dense(modules[name])
        steps.append(modules[name])
        done.append(name)
    model = DenseSequential(*steps)
    return lambda x, c: DualNetwork(model, x, case.eps, bounded_input=bool(case.clip))(c)


def auto_lirpa(model: nn.Module, like: Tensor, case: Case, policy: str, sparse: bool) -> Tool:
    from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm

    # By default (sparse) it skips neurons that intervals call stable, which moves its bounds a bit.
    options = {
        "activation_bound_option": "same-slope" if policy == "wong-kolter" else "adaptive",
        "sparse_intermediate_bounds": sparse,
    }
    bounded = BoundedModule(model, like[:1], bound_opts=options, device=DEVICE)

    def run(x: Tensor, c: Tensor) -> Tensor:
        lower, upper = fastdual.Ball(x, case.eps, clip=case.clip).hull()
        given = (BoundedTensor(x, PerturbationLpNorm(x_L=lower, x_U=upper)),)
        return bounded.compute_bounds(x=given, C=c, method="CROWN", bound_upper=False)[0]

    return run


def without_onednn(tool: Tool) -> Tool:
    """On some CPUs torch's own transposed convolution is the faster one on small maps."""

    def run(x: Tensor, c: Tensor) -> Tensor:
        with torch.backends.mkldnn.flags(enabled=False):
            return tool(x, c)

    return run


def without_kernel(tool: Tool) -> Tool:
    """As where the package was installed with no compiler."""
    return mock.patch.object(native, "library", None)(tool)


def finalists(settings: list[Tool], x: Tensor, c: Tensor) -> list[tuple[Tool, int]]:
    """The fastest settings and batch sizes in a trial, which ends once they are clearly slower."""
    times: dict[tuple[Tool, int], float] = {}
    for tool in settings:
        tool(x[:1], c[:1])
        best = float("inf")
        for batch in (size for size in BATCH_SIZES if len(x) // 100 <= size <= len(x)):
            count = batch * max(1, len(x) // 10 // batch)
            try:
                if DEVICE.type != "cpu":  # a card prepares its kernels anew for each size
                    tool(x[:batch], c[:batch])
                times[tool, batch] = timed(tool, x[:count], c[:count], batch)[0]
            except torch.OutOfMemoryError:
                break
            best = min(best, times[tool, batch])
            if times[tool, batch] > 1.5 * best:
                break
    return sorted(times, key=times.__getitem__)[:FINALISTS]


def compare(name: str, policy: str) -> None:
    case = CASES[name]
    graph = fastdual.load_onnx(data_folder() / case.folder / f"{name}.onnx")
    count = case.images * (1 if DEVICE.type == "cpu" else MORE_ON_A_CARD)
    x, labels = mnist(count) if case.clip else (x := cifar(count), graph(x).argmax(1))
    c = fastdual.margins(labels, 10)
    tools = {
        "dualcheck": [ours(graph, case, policy)],
        "auto_LiRPA": [auto_lirpa(as_module(graph), x, case, policy, s) for s in (True, False)],
    }
    if policy == "wong-kolter":
        tools["convex_adversarial"] = [convex_adversarial(graph, case)]
    if DEVICE.type == "cpu" and any(node.op == "conv" for node in graph.nodes.values()):
        for peer in list(tools)[1:]:
            tools[peer].append(without_onednn(tools[peer][0]))
    if DEVICE.type == "cpu" and native.library:
        tools["dualcheck, torch alone"] = [without_kernel(tools["dualcheck"][0])]
    entries = {label: finalists(settings, x, c) for label, settings in tools.items()}
    # Taking turns spreads the machine's changes of pace over all the tools.
    rounds = [
        {entry: timed(entry[0], x, c, entry[1]) for own in entries.values() for entry in own}
        for _ in range(ROUNDS)
    ]
    times = {entry: statistics.median(run[entry][0] for run in rounds) for entry in rounds[0]}
    best = {label: min(own, key=times.__getitem__) for label, own in entries.items()}
    reference = best["dualcheck"]
    for label, entry in best.items():
        tool, batch = entry
        lead = rounds[0][reference][1] - rounds[0][entry][1]
        work, share = partial(tool, x[:batch], c[:batch]), ""
        megabytes = added_memory(work)
        if entry == reference:
            share = f"{operations(work) / batch / times[entry] * 1000 / matmul_rate():.0%}"
        print(
            f"| {name} | {policy} | {label} | {batch} | {times[entry]:.3g} "
            f"| {times[entry] / times[reference]:.1f} | {lead.min():.0e} to {lead.max():.0e} "
            f"| {megabytes:.0f} | {share} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--policies", nargs="+", default=["wong-kolter", "crown"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{machine()}, {matmul_rate() / 1e9:.0f} GFLOP/s in a large product\n")
    print(
        "| Network | Policy | Tool | Batch | ms per image | Times ours | Our bound less its "
        "| MB added | Share of that rate |\n|---|---|---|--:|--:|--:|--:|--:|--:|"
    )
    with torch.no_grad():
        for name in arguments.networks:
            for policy in arguments.policies:
                compare(name, policy)


if __name__ == "__main__":
    main()
