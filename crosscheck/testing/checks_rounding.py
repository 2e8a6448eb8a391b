"""The checks of an outward bound: a layer rounds no worse than its kind promises.

They have no tolerance. The true values are computed in float64. That is as good as exact for a
float32 layer, and for a float64 one their rounding fits in the half that each error bound spares.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from crosscheck.testing.checks_nonlinear import FREE_SLOPES
from crosscheck.testing.checks_shared import EVERYTHING
from crosscheck.testing.trial import Check, Trial, Violation, at_most, dot
from fastdual.dual import Outward
from fastdual.graph import INPUT, Graph, Node
from fastdual.layers import Affine
from fastdual.regions import box_support

NO_SLACK = torch.tensor(torch.finfo(torch.float64).tiny, dtype=torch.float64, device="cpu")


def _outward(trial: Trial) -> Outward:
    """What the engine knows of rounding once it has reached the layer."""
    node = trial.layer.node
    boxes = dict(zip(node.inputs, trial.boxes, strict=True))
    shapes = zip(node.inputs, node.input_shapes, strict=True)
    nodes = {name: Node(name, INPUT, shape) for name, shape in shapes} | {node.name: node}
    graph = Graph(nodes, node.inputs, node.name, dict[str, Tensor]().__getitem__, trial.f)
    supports = {name: box_support(*box) for name, box in boxes.items()}
    outward = Outward.start(graph, {node.name: trial.layer}, supports)
    outward.add(trial.layer, boxes)
    return outward


def _within(
    name: str, lower: Tensor, upper: Tensor, y: Tensor, where: Tensor
) -> Iterator[Violation]:
    claimed = where & (upper - lower).isfinite()
    yield from at_most((f"the lower end of {name}", lower), ("f(z)", y), NO_SLACK, claimed)
    yield from at_most(("f(z)", y), (f"the upper end of {name}", upper), NO_SLACK, claimed)


def _gain(trial: Trial, handed: list[Tensor]) -> Tensor:
    gain = dot(trial.v, trial.f(*trial.points))
    for w, z in zip(handed, trial.points, strict=True):
        gain = gain - dot(w, z)
    return gain


def _affine(trial: Trial) -> Iterator[Violation]:
    layer, outward, v = trial.layer, _outward(trial), trial.v
    name, y = layer.node.name, trial.f(*trial.points)
    centre = layer.forward(*(box.centre for box in trial.boxes))
    screen = outward.around(name, centre, layer.magnitude(*(box.radius for box in trial.boxes)))
    yield from _within("the outward centre ± radius", *screen.per_row(), y, y.isfinite())
    if (ends := outward.ends(layer, trial.boxes)) is not None:
        yield from _within("the outward image", *ends.per_row(), y, y.isfinite())
    handed = [w.unflatten(0, v.shape[:2]) for w in layer.transpose(v.flatten(0, 1))]
    error = (_gain(trial, handed) - dot(v, layer.bias(v)[:, None])).abs()
    allowed = dot(v.abs(), outward.error(name)[:, None])
    claim = ("the rounding of the backward step", error), ("its bound", allowed)
    yield from at_most(*claim, NO_SLACK, allowed.isfinite() & error.isfinite())


def _nonlinear(trial: Trial) -> Iterator[Violation]:
    layer, outward, y = trial.layer, _outward(trial), trial.f(*trial.points)
    image = outward.image(layer, trial.boxes).per_row()
    yield from _within("the outward image", *image, y, trial.admits(y))
    family, alpha = trial.family()
    relaxation, padding = outward.relax(layer, family, alpha, in_objective=True)
    assert padding is not None
    handed, h = relaxation.backward(trial.v)
    gain, h = _gain(trial, list(handed)), h.double() + dot(trial.v.abs(), padding)
    admitted = (trial.admits(y) | (trial.v == 0)).flatten(2).all(2)
    claimed = admitted & h.isfinite() & gain.isfinite() & outward.underflow[:, None].isfinite()
    yield from at_most(("v̂·f(z) − v·z", gain), ("the outward h", h), NO_SLACK, claimed)


def rounding(trial: Trial) -> Iterator[Violation]:
    return _affine(trial) if isinstance(trial.layer, Affine) else _nonlinear(trial)


ROUNDING = Check("outward rounding", rounding, EVERYTHING)
FREE_ROUNDING = Check("outward rounding of free slopes", rounding, FREE_SLOPES.reads)
