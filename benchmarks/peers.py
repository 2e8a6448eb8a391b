"""Time the margins' lower bounds beside convex_adversarial and auto_LiRPA, in one run.

Every tool gets the same weights and images in float32, and is timed in its own best settings:
at batches of 1 and 10, and at its own best batch size. auto_LiRPA and convex_adversarial have to be
importable.
"""

import argparse
import statistics
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from networks import as_module, as_modules, cifar, data_folder, mnist
from timing import DEVICE, Tool, added_memory, machine, matmul_rate, now
from torch import Tensor, nn

import fastdual
from fastdual.boxes.kernel import native


class Case(NamedTuple):
    folder: str
    eps: float  # the one that the network is published with, which other benchmarks use
    images: int
    small_and_large: tuple[float, float]
    clip: tuple[int, int] | None = (0, 1)


CASES = {
    "adv-mlp-b-0.03": Case("lp-barrier", 0.03, 1000, (0.01, 0.1)),
    "mlp-9x100-adv": Case("lp-barrier", 0.02, 250, (0.005, 0.05)),
    "mnist-cnn": Case("wong-kolter", 0.1, 50, (0.02, 0.15)),
    "cnn-small-adv": Case("lp-barrier", 0.08, 50, (0.02, 0.15)),
    "cnn-deep-2-adv": Case("lp-barrier", 0.08, 10, (0.02, 0.15)),
    # ε is 2/255 there, normalised.
    "resnet_2b": Case("vnncomp2021/cifar10_resnet", 0.032, 4, (0.008, 0.064), None),
}
BATCH_SIZES = (1, 2, 4, 10, 25, 50, 100, 200)
MORE_ON_A_CARD = (500, 1000, 2500, 10_000)
REPORTED = (1, 10)  # beside each tool's best batch
CLEARLY_SLOWER = 1.3
ROUNDS = 3
LEAST_SECONDS = 0.1  # of one measurement, which goes through more batches until it is this long
ALONE = "dualcheck, torch alone"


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


def pace(tool: Tool, batch: int, x: Tensor, c: Tensor) -> float:
    """Milliseconds per image, over whole batches from the first image on."""
    if DEVICE.type != "cpu":  # a card prepares its kernels anew for each size
        tool(x[:batch], c[:batch])
    start, done = now(), 0
    while done < REPORTED[-1] // 2 or now() - start < LEAST_SECONDS:
        first = done % (len(x) - len(x) % batch)
        tool(x[first : first + batch], c[first : first + batch])
        done += batch
    return (now() - start) * 1000 / done


def trial(settings: list[Tool], x: Tensor, c: Tensor) -> dict[int | None, tuple[Tool, int]]:
    """The fastest setting at each reported batch size, and under None the fastest of all."""
    times: dict[tuple[Tool, int], float] = {}
    for tool in settings:
        tool(x[:1], c[:1])
    for batch in (size for size in (*BATCH_SIZES, *MORE_ON_A_CARD) if size <= len(x)):
        try:
            latest = {tool: pace(tool, batch, x, c) for tool in settings}
        except torch.OutOfMemoryError:
            break
        times |= {(tool, batch): time for tool, time in latest.items()}
        settings = [t for t in settings if latest[t] <= CLEARLY_SLOWER * min(latest.values())]
        gains = min(latest.values()) <= CLEARLY_SLOWER * min(times.values())
        if batch >= REPORTED[-1] and not (gains and min(latest.values()) * batch < 1000):
            break
    by_batch = {size: [own for own in times if own[1] == size] for size in REPORTED}
    return {key: min(own, key=times.__getitem__) for key, own in {**by_batch, None: times}.items()}


def tools_for(graph: fastdual.Graph, case: Case, policy: str, x: Tensor) -> dict[str, list[Tool]]:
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
        tools[ALONE] = [without_kernel(tools["dualcheck"][0])]
    return tools


def compare(name: str, eps: float, policy: str) -> None:
    case = CASES[name]._replace(eps=eps)
    graph = fastdual.load_onnx(data_folder() / case.folder / f"{name}.onnx")
    count = BATCH_SIZES[-1] if DEVICE.type == "cpu" else 10 * case.images
    x, labels = mnist(count) if case.clip else (x := cifar(count), graph(x).argmax(1))
    c = fastdual.margins(labels, 10)
    chosen = {label: trial(own, x, c) for label, own in tools_for(graph, case, policy, x).items()}
    entries = dict.fromkeys(entry for own in chosen.values() for entry in own.values())
    # Taking turns spreads the machine's changes of pace over all the tools.
    rounds = [{entry: pace(*entry, x, c) for entry in entries} for _ in range(ROUNDS)]
    times = {entry: statistics.median(run[entry] for run in rounds) for entry in entries}
    for own in chosen.values():
        own[None] = min(own.values(), key=times.__getitem__)
    peers = [label for label in chosen if not label.startswith("dualcheck")]

    def lead(label: str, key: int | None) -> str:
        if label not in chosen:
            return ""
        return f"{min(times[chosen[peer][key]] for peer in peers) / times[chosen[label][key]]:.1f}"

    keys, (tool, batch) = (*REPORTED, None), chosen["dualcheck"][None]
    rival = min(peers, key=lambda peer: times[chosen[peer][None]])
    rival_tool, rival_batch = chosen[rival][None]
    lower = tool(x[:2], c[:2])
    apart = (lower - rival_tool(x[:2], c[:2])) / lower.abs().clamp(min=1)
    cells = (
        *(name, f"{eps:g}", policy),
        " / ".join(f"{times[chosen['dualcheck'][key]]:.3g}" for key in keys) + f" ({batch})",
        f"{rival} {times[rival_tool, rival_batch]:.3g} ({rival_batch})",
        *(lead("dualcheck", key) for key in keys),
        " / ".join(lead(ALONE, key) for key in keys),
        f"{added_memory(partial(tool, x[:batch], c[:batch])):.0f} / "
        f"{added_memory(partial(rival_tool, x[:rival_batch], c[:rival_batch])):.0f}",
        f"{apart.min():.0e} to {apart.max():.0e}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--policies", nargs="+", default=["wong-kolter", "crown"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{machine()}, {matmul_rate() / 1e9:.0f} GFLOP/s in a large product\n")
    print(
        "| Network | ε | Policy | Our ms per image: batch 1 / 10 / best | The faster peer's best "
        "| Times faster: batch 1 | 10 | best | The same, torch alone | MB added: ours / its "
        "| Our bounds less its, relative |\n|---|--:|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    with torch.no_grad():
        for name in arguments.networks:
            for eps in CASES[name].small_and_large:
                for policy in arguments.policies:
                    compare(name, eps, policy)


if __name__ == "__main__":
    main()
