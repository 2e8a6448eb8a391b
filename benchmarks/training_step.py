"""Time one training step with the full dual on mnist-cnn, beside convex_adversarial and auto_LiRPA.

A step is the robust loss of 50 images, its gradient and Adam's update. Each tool has a process of
its own, for its peak memory (Linux), and they take turns. A tool's time is its best of three steps.
"""

import argparse
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from networks import as_module, data_folder, mnist
from peers import CASES, auto_lirpa
from timing import machine, matmul_rate, now, operations, peak_memory
from torch import Tensor, nn

import fastdual

EPS, BATCH, ROUNDS = 0.1, 50, 3
TOOLS = ("dualcheck", "auto_LiRPA", "convex_adversarial", "auto_LiRPA, without oneDNN")

Loss = Callable[[Tensor, Tensor], Tensor]


class Step(NamedTuple):
    seconds: float
    peak_gigabytes: float
    loss: float
    gradient_norm: float


def loss_of(tool: str, model: nn.Module, policy: str) -> Loss:
    if tool == "dualcheck":
        return lambda x, y: fastdual.robust_loss(
            model, fastdual.Ball(x, EPS, clip=(0, 1)), y, policy
        )
    if tool == "convex_adversarial":
        from convex_adversarial import robust_loss

        return lambda x, y: robust_loss(model, EPS, x, y, bounded_input=True)[0]
    lower = auto_lirpa(model, mnist(1)[0], CASES["mnist-cnn"], policy, sparse=True)
    return lambda x, y: F.pad(-lower(x, fastdual.margins(y, 10)), (1, 0)).logsumexp(1).mean()


@cache
def prepared(tool: str, policy: str) -> tuple[nn.Module, Loss, torch.optim.Optimizer]:
    warnings.simplefilter("ignore")
    model = as_module(fastdual.load_onnx(data_folder() / "wong-kolter/mnist-cnn.onnx"))
    return model, loss_of(tool, model, policy), torch.optim.Adam(model.parameters(), 1e-5)


def step(tool: str, policy: str) -> Step:
    model, robust_loss, optimizer = prepared(tool, policy)
    x, labels = mnist(BATCH)
    torch.backends.mkldnn.enabled = not tool.endswith("without oneDNN")
    start = now()
    optimizer.zero_grad()
    loss = robust_loss(x, labels)
    loss.backward()
    optimizer.step()
    seconds = now() - start
    peak = peak_memory() * 2**20 / 1e9
    norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    return Step(seconds, peak, loss.item(), norm.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=("wong-kolter", "crown"), default="wong-kolter")
    parser.add_argument("--peers", nargs="*", choices=TOOLS[1:], default=TOOLS[1:])
    arguments = parser.parse_args()
    tools = [TOOLS[0], *arguments.peers]
    if arguments.policy == "crown":
        tools = [tool for tool in tools if tool != "convex_adversarial"]
    data_folder()
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {tool: stack.enter_context(ProcessPoolExecutor(1, spawn)) for tool in tools}
        rounds = [
            {tool: workers[tool].submit(step, tool, arguments.policy).result() for tool in tools}
            for _ in range(ROUNDS)
        ]
    print(f"{machine()}\n")
    print("| Tool | ms | Time ratio | Peak memory (GB) | First loss | Its gradient |")
    print("|---|--:|--:|--:|--:|--:|")
    best = {tool: min(steps[tool] for steps in rounds) for tool in tools}
    for tool in tools:
        first, last = rounds[0][tool], rounds[-1][tool]
        ratio = best[tool].seconds / best["dualcheck"].seconds
        print(
            f"| {tool} | {best[tool].seconds * 1000:.0f} | {ratio:.1f} "
            f"| {last.peak_gigabytes:.2f} "
            f"| {first.loss:.5f} | {first.gradient_norm:.4f} |"
        )
    rate = operations(lambda: step("dualcheck", arguments.policy)) / best["dualcheck"].seconds
    print(f"\ndualcheck reaches {rate / matmul_rate():.0%} of the rate of a large product.")


if __name__ == "__main__":
    main()
