"""The nine margins of an image on `mnist-cnn`: `exact.ReducedLP` beside nine cvxpy problems.

There are two baselines, both vectorised and solved by HiGHS. "Full" is the textbook LP, with a
variable for each neuron (`exact.solve_lp`). "Lean" has variables only for the inputs and the
unstable neurons, and leaves cvxpy to substitute the rest away.

All get the same sparse matrices and the same Wong–Kolter boxes. Every time includes building the
models, and ours includes re-deriving each value from the multipliers.
"""

import argparse
import time
from collections.abc import Callable

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from networks import data_folder, mnist

import exact
import fastdual
from crosscheck.bridge.network import to_boxes, to_network, to_region

EPS, IMAGES = 0.1, 3
AGREE_WITHIN = 1e-6

Solver = Callable[[np.ndarray], float]  # from an objective to its minimum


def full(relaxation: exact.Relaxation) -> Solver:
    return lambda c: exact.solve_lp(relaxation, c).value


def lean(relaxation: exact.Relaxation) -> Solver:
    def minimum(c: np.ndarray) -> float:
        z, rows = {}, []
        for name, layer in relaxation.network.layers.items():
            if isinstance(layer, exact.Input):
                region = relaxation.regions[name]
                z[name] = cp.Variable(layer.size, bounds=[region.lower, region.upper])
            elif isinstance(layer, exact.Affine):
                z[name] = sum(w @ z[source] for source, w in layer.terms.items()) + layer.bias
            else:
                z_hat, box = z[layer.source], relaxation.boxes[layer.source]
                z[name] = cp.multiply(box.lower >= 0, z_hat)
                if (unstable := (box.lower < 0) & (box.upper > 0)).any():
                    l, u, t = box.lower[unstable], box.upper[unstable], z_hat[unstable]
                    y = cp.Variable(l.size, nonneg=True)
                    rows += [y >= t, y <= cp.multiply(u / (u - l), t - l)]
                    z[name] += sp.eye_array(unstable.size, format="csc")[:, unstable] @ y
        objective = cp.Minimize(c @ z[relaxation.network.output])
        return cp.Problem(objective, rows).solve(solver=cp.HIGHS)

    return minimum


def ours(relaxation: exact.Relaxation) -> Solver:
    lp = exact.ReducedLP(relaxation)
    return lambda c: lp.minimise(c).value


def print_row(label: str, seconds: np.ndarray, difference: float) -> None:
    slow, quick, own = seconds
    print(
        f"| {label} | {slow:.1f} | {quick:.1f} | {own:.3f} | {slow / own:.0f} | {quick / own:.0f} "
        f"| {difference:.0e} |",
        flush=True,
    )


def main(images: int = IMAGES) -> None:
    graph = fastdual.load_onnx(data_folder() / "wong-kolter/mnist-cnn.onnx")
    x, labels = mnist(images)
    ball = fastdual.Ball(x.double(), EPS, clip=(0, 1))
    network, c = to_network(graph), fastdual.margins(labels, 10).double().numpy()
    boxes = fastdual.bound(graph, ball, alpha="wong-kolter").intermediate

    def run(
        tool: Callable[[exact.Relaxation], Solver], image: int, count: int = 9
    ) -> tuple[float, list[float]]:
        start = time.perf_counter()
        minimum = tool(exact.Relaxation(network, to_region(ball, image), to_boxes(boxes, image)))
        values = [minimum(row) for row in c[image, :count]]
        return time.perf_counter() - start, values

    tools = full, lean, ours
    for tool in tools:
        run(tool, 0, count=1)  # so that no time includes an import
    print(
        "| Image | Full cvxpy, s | Lean cvxpy, s | `ReducedLP`, s | Times faster than full "
        "| Than lean | Largest difference |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    seconds, differences = np.zeros((images, len(tools))), np.zeros(images)
    for image in range(images):
        seconds[image], values = zip(*(run(tool, image) for tool in tools), strict=True)
        differences[image] = np.ptp(values, axis=0).max()
        print_row(str(image), seconds[image], differences[image])
    print_row("All", seconds.mean(0), differences.max())
    if not differences.max() <= AGREE_WITHIN:
        raise SystemExit(f"The values differ by more than {AGREE_WITHIN}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=IMAGES)
    main(parser.parse_args().images)
