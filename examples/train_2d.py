"""Standard and robust training on 40 points in the plane: python examples/train_2d.py PICTURE.png

It fails unless the dual certifies every point of the robust network and the LP agrees.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

import crosscheck
import fastdual
from crosscheck.decide.classifier import attacked
from crosscheck.train.architectures import mlp

POINTS, EPS, RATE, RAMP_STEPS, MOST_STEPS = 40, 0.04, 5e-3, 500, 4000
GOOD_LOSS = 0.3  # under log 2, a point's margin is positive
SPACING = 0.12  # in ℓ∞, so that the squares stay apart
DARK, LIGHT = ("#0072b2", "#b34700"), ("#cfe6f4", "#fbe0c8")


def points() -> tuple[Tensor, Tensor]:
    x = torch.empty(0, 2)
    while len(x) < POINTS:
        point = torch.rand(1, 2) - 0.5
        if ((x - point).abs().amax(1) > SPACING).all():
            x = torch.cat([x, point])
    return x, torch.randint(2, (POINTS,))


def trained(x: Tensor, y: Tensor, robust: bool) -> nn.Module:
    model = mlp((2,), 2)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for step in range(MOST_STEPS):
        if robust:
            ball = fastdual.Ball(x, EPS * fastdual.ramp(step, 0, RAMP_STEPS))
            losses = fastdual.robust_loss(model, ball, y, "wong-kolter", reduction="none")
        else:
            losses = F.cross_entropy(model(x), y, reduction="none")
        if step >= RAMP_STEPS and losses.max() < GOOD_LOSS:
            break
        optimizer.zero_grad()
        losses.norm().backward()  # more than the mean, this stresses the last hard points
        optimizer.step()
    return model.eval()


def draw(axes: Axes, model: nn.Module, x: Tensor, y: Tensor, certified: Tensor) -> None:
    line = torch.linspace(-0.56, 0.56, 400)
    outputs = model(torch.cartesian_prod(line, line).flip(1))
    margin = (outputs[:, 1] - outputs[:, 0]).reshape(len(line), -1)
    axes.contourf(line, line, margin, [-1e9, 0, 1e9], cmap=ListedColormap(LIGHT))
    axes.scatter(*x.T, s=14, c=[DARK[label] for label in y])
    for corner, safe in zip((x - EPS).tolist(), certified.tolist(), strict=True):
        style = {"color": "black", "lw": 0.7} if safe else {"color": "red", "lw": 1.6, "ls": "--"}
        axes.add_patch(Rectangle(corner, 2 * EPS, 2 * EPS, fill=False, **style))
    axes.set_aspect("equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="where to save the plot")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    x, y = points()
    ball, c = fastdual.Ball(x, EPS).to(torch.float64), fastdual.margins(y, 2)
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("Standard", "Robust"), strict=True):
        model = trained(x, y, robust=name == "Robust")
        with torch.no_grad():
            certified = fastdual.bound(model, ball, c, "wong-kolter").lower[:, 0] > 0
            correct = model(x).argmax(1) == y
            broken = attacked(fastdual.trace(model, x), ball, y)
            draw(axes, model, x, y, certified)
        report = crosscheck.check(model, ball, c)
        axes.set_title(f"{name} training: {certified.sum()} of {POINTS} squares certified")
        print(
            f"{name}: {correct.sum()} of {POINTS} correct, {broken.sum()} attacked, "
            f"{certified.sum()} certified by the dual and {report.certified.sum()} by the LP; "
            f"the cross-check {'passed' if report.ok else 'FAILED'}"
        )
    figure.savefig(arguments.picture, dpi=100)
    if not (certified.all() and report.certified.all()):
        sys.exit("the robust network is not certified at every point")


if __name__ == "__main__":
    main()
