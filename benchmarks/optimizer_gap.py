"""How near the optimiser's defaults come to the LP over the same (Wong–Kolter) boxes."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from networks import data_folder, mnist
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.network import to_boxes, to_network, to_numpy, to_region
from fastdual.importers.model import graph_of

sys.path.append(str(Path(__file__).parent.parent))
from tests.networks import FAMILIES, random_network, random_region

EPS = {
    "nor-mlp-b": 0.03,
    "adv-mlp-b-0.03": 0.03,
    "adv-mlp-b-0.1": 0.1,
    "adv-mlp-a-0.1": 0.1,
    "lpd-mlp-b-0.1": 0.1,
    "lpd-mlp-b-0.3": 0.3,
    "lpd-mlp-b-0.4": 0.4,
    "mlp-9x100-nor": 0.01,
    "mlp-9x100-adv": 0.02,
    "mlp-9x100-lpd": 0.1,
    "cnn-small-nor": 0.015,
    "cnn-small-adv": 0.08,
    "cnn-small-lpd": 0.15,
}
TARGET = 1e-4


def measure(graph: fastdual.Graph, region: fastdual.Ball | fastdual.Box, c: Tensor) -> np.ndarray:
    """For each objective: its gap, the gap that the optimiser proved, and both sides' seconds."""
    start = time.perf_counter()
    bounds = fastdual.bound(graph, region, c, "optimized", intermediate="wong-kolter", upper=False)
    ours, network = time.perf_counter() - start, to_network(graph)
    start, optima = time.perf_counter(), []
    for example, rows in enumerate(to_numpy(c)):
        boxes = to_boxes(bounds.intermediate, example)
        lp = exact.ReducedLP(exact.Relaxation(network, to_region(region, example), boxes))
        optima += [lp.minimise(row).value for row in rows]
    solver, optimum = time.perf_counter() - start, np.array(optima)
    lower, upper = to_numpy(bounds.lower).ravel(), to_numpy(bounds.convergence.upper[-1]).ravel()
    gaps = np.stack([optimum - lower, upper - lower]) / (1 + np.abs(optimum))
    return np.vstack([gaps, np.full_like(gaps, [[ours], [solver]]) / len(optimum)])


def print_row(name: str, measured: np.ndarray) -> None:
    gap, proved, ours, solver = measured
    print(
        f"| {name} | {len(gap)} | {np.mean(abs(gap) <= TARGET):.1%} | {abs(gap).max():.0e} "
        f"| {np.mean(proved <= TARGET):.1%} | {1000 * ours.mean():.0f} "
        f"| {1000 * solver.mean():.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=180)
    arguments = parser.parse_args()
    print("| Network | Objectives | Within 1e-4 | Worst | Proved within | ms | HiGHS, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rows = []
    for seed in range(arguments.seeds):
        model, shape = random_network(FAMILIES[seed % 3], 1 + seed // 3 % 6, seed)
        region, c = random_region(shape, seed), torch.cat([torch.eye(3), -torch.eye(3)])[None]
        rows.append(measure(graph_of(model, region), region, c))
    print_row(f"{arguments.seeds} random", np.hstack(rows))
    x, labels = mnist(arguments.images)
    for name, eps in EPS.items():
        graph = fastdual.load_onnx(data_folder() / f"lp-barrier/{name}.onnx")
        region = fastdual.Ball(x.double(), eps, clip=(0, 1))
        print_row(f"{name}, ε {eps}", measure(graph, region, fastdual.margins(labels, 10)))


if __name__ == "__main__":
    with torch.no_grad():
        main()
