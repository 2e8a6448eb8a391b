"""The mean Wong–Kolter radius of ten MNIST images, without clipping, against the published one.

The figures are from Salman et al. 2019, "A Convex Relaxation Barrier to Tight Robustness
Verification of Neural Networks".
"""

import math
import sys
from statistics import fmean

from networks import data_folder

from crosscheck.commands.request import Request
from crosscheck.decide.radius import find_radii

PUBLISHED = {
    "cnn-small-nor": 0.01498,
    "cnn-small-adv": 0.07342,
    "cnn-small-lpd": 0.15317,
    "mlp-9x100-nor": 0.01135,
}
ALLOWED_DIFFERENCE = 5e-5


def mean_radius(name: str) -> float:
    folder = data_folder() / "lp-barrier"
    network, data = folder / f"{name}.onnx", folder / "ten-images.npz"
    task = Request(network, data, 0.0, math.inf, None, None, "test", None).load()
    radii = find_radii(task.graph, task.ball, task.labels, "wong-kolter", tolerance=1e-5, max_eps=1)
    return fmean(radius.eps for radius in radii)


def main() -> None:
    print("| Network | Published | Measured | Difference |\n|---|---|---|---|")
    worst = 0.0
    for name, published in PUBLISHED.items():
        measured = mean_radius(name)
        worst = max(worst, abs(measured - published))
        print(f"| `{name}` | {published:.5f} | {measured:.6f} | {measured - published:+.1e} |")
    if worst > ALLOWED_DIFFERENCE:
        sys.exit(f"A radius differs by more than {ALLOWED_DIFFERENCE:g}.")


if __name__ == "__main__":
    main()
