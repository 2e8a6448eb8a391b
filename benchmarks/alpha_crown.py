"""The time to reach auto_LiRPA's default α-CROWN bound, in one run, in float32.

The optimiser's budget grows until its bounds match the peer's: first on average, and then on 99%
of the margins one by one. auto_LiRPA has to be importable.
"""

import statistics
import warnings
from functools import partial

from auto_LiRPA import BoundedModule, BoundedTensor, PerturbationLpNorm
from networks import as_module, data_folder, mnist
from peers import without_onednn
from timing import DEVICE, Tool, added_memory, matmul_rate, operations, timed
from torch import Tensor, nn

import fastdual

CASES = {
    "nor-mlp-b": (0.03, 50, (10, 25, 50)),
    "mlp-9x100-adv": (0.02, 20, (10, 20)),
    "cnn-small-adv": (0.08, 6, (2, 6)),
}  # ε, images, batch sizes tried
BOX_STEPS = (5, 10, 20, 40, 80, 160)  # the margins get twice as many
EQUAL_WITHIN = 1e-4


def alpha_crown(model: nn.Sequential, eps: float) -> Tool:
    bounded = BoundedModule(model, mnist(1)[0], device=DEVICE)

    def run(x: Tensor, c: Tensor) -> Tensor:
        box = PerturbationLpNorm(x_L=(x - eps).clamp(min=0), x_U=(x + eps).clamp(max=1))
        given = (BoundedTensor(x, box),)
        return bounded.compute_bounds(x=given, C=c, method="alpha-CROWN", bound_upper=False)[
            0
        ].detach()

    return run


def ours(model: nn.Sequential, eps: float, box_steps: int) -> Tool:
    margins, boxes = fastdual.Optimizer(2 * box_steps), fastdual.Optimizer(box_steps)

    def run(x: Tensor, c: Tensor) -> Tensor:
        ball = fastdual.Ball(x, eps, clip=(0, 1))
        return fastdual.bound(model, ball, c, margins, intermediate=boxes, upper=False).lower

    return run


def compare(name: str) -> None:
    eps, count, batches = CASES[name]
    graph = fastdual.load_onnx(data_folder() / f"lp-barrier/{name}.onnx")
    x, labels = mnist(count)
    c, model = fastdual.margins(labels, 10), as_module(graph).requires_grad_(False)
    peer = alpha_crown(as_module(graph).requires_grad_(False), eps)
    peer(x[:1], c[:1])
    runs, settings = [], [(peer, batch) for batch in batches]
    if name.startswith("cnn") and DEVICE.type == "cpu":
        settings.append((without_onednn(peer), batches[0]))
    for tool, batch in settings:
        megabytes = added_memory(lambda t=tool, b=batch: runs.append(timed(t, x, c, b)))
        runs[-1] += (megabytes,)
    peer_time, target, megabytes = min(runs, key=lambda run: run[0])
    print(f"| {name} | α-CROWN | {target.mean():.4f} | | {peer_time:.0f} | | {megabytes:.0f} | |")
    on_average = False
    for steps in BOX_STEPS:
        tool = ours(model, eps, steps)
        lower = tool(x, c)
        share = (lower >= target - EQUAL_WITHIN * (1 + target.abs())).float().mean()
        if lower.mean() < target.mean() or (on_average and share < 0.99):
            continue
        on_average = True
        time = statistics.median(timed(tool, x, c, count)[0] for _ in range(3))
        work = partial(tool, x, c)
        rate = operations(work) / count / time * 1000
        print(
            f"| | {steps} and {2 * steps} steps | {lower.mean():.4f} | {share:.1%} "
            f"| {time:.0f} | {peer_time / time:.1f} | {added_memory(work):.0f} "
            f"| {rate / matmul_rate():.0%} |",
            flush=True,
        )
        if share >= 0.99:
            return


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(
        "| Network | Tool | Mean bound | Margins reached | ms per image | Times faster | MB added "
        "| Share of a large product's rate |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    for case in CASES:
        compare(case)
