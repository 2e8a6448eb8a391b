"""`lp-all` beside one cvxpy problem for each bound, on images that Wong–Kolter leaves open.

The baseline is spared what needs no LP: the first layer, and neurons that the dual shows stable.
"""

import argparse
import time

import numpy as np
import torch
from networks import data_folder, mnist

import exact
import fastdual
from crosscheck.bridge.network import to_boxes, to_network, to_region
from crosscheck.decide.classifier import decide
from exact.problem.regions import Region
from exact.problem.relaxation import relax_up_to


def least_margin(
    network: exact.Network, region: Region, boxes: dict[str, exact.Box], c: np.ndarray
) -> float:
    regions = {network.inputs[0]: region}
    for name in network.relu_sources[1:]:
        earlier = relax_up_to(network, regions, boxes, name)
        lower, upper = boxes[name].lower.copy(), boxes[name].upper.copy()
        for neuron in np.flatnonzero((lower < 0) & (upper > 0)):
            unit = np.eye(len(lower))[neuron]
            lower[neuron] = exact.solve_lp(earlier, unit).value
            upper[neuron] = -exact.solve_lp(earlier, -unit).value
        boxes[name] = exact.Box(lower, upper)
    return min(exact.solve_lp(exact.Relaxation(network, region, boxes), row).value for row in c)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="adv-mlp-b-0.03")
    parser.add_argument("--eps", type=float, default=0.03)
    parser.add_argument("--images", type=int, default=8)
    arguments = parser.parse_args()
    graph = fastdual.load_onnx(data_folder() / f"lp-barrier/{arguments.network}.onnx")
    x, labels = mnist(1000)
    ball = fastdual.Ball(x.double(), arguments.eps, clip=(0, 1))
    verdicts = [decision.verdict for decision in decide(graph, ball, labels, "wong-kolter")]
    sample = torch.tensor([i for i, v in enumerate(verdicts) if v == "not certified"])
    ball, labels = ball[sample[: arguments.images]], labels[sample[: arguments.images]]
    network, c = to_network(graph), fastdual.margins(labels, 10).double().numpy()
    boxes = fastdual.bound(graph, ball, alpha="wong-kolter").intermediate

    start = time.perf_counter()
    ours = [decision.verdict == "certified" for decision in decide(graph, ball, labels, "lp-all")]
    middle = time.perf_counter()
    plain = [
        least_margin(network, to_region(ball, i), to_boxes(boxes, i), c[i]) > 0
        for i in range(len(c))
    ]
    fast, slow = (middle - start) / len(c), (time.perf_counter() - middle) / len(c)
    print(f"{len(c)} images, {sum(ours)} certified, the same verdicts: {ours == plain}")
    print(f"cvxpy {slow:.1f} s an image, lp-all {fast:.3f} s: {slow / fast:.0f} times faster")


if __name__ == "__main__":
    main()
