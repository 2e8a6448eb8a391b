"""The checks of an affine layer. Each method is compared with the matrix that `forward` has."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from crosscheck.testing.trial import Check, Trial, Violation, dot, equal


class Matrix:
    """W and b, probed from `forward` in float64. `transposed` is (all inputs, outputs)."""

    def __init__(self, trial: Trial) -> None:
        shapes = trial.subject.case.shapes
        sizes = [math.prod(shape) for shape in shapes]
        probes = torch.eye(sum(sizes) + 1, sum(sizes), dtype=torch.float64).split(sizes, 1)
        y = trial.f(*(z.unflatten(1, shape) for z, shape in zip(probes, shapes, strict=True)))
        self.bias = y[-1].flatten()
        self.transposed = y[:-1].flatten(1) - self.bias

    def size(self, z: Tensor) -> Tensor:
        """What rounding is relative to. A transform such as the FFT spreads it over all outputs."""
        gain = self.transposed.abs().max() + self.bias.abs().max()
        return (1 + z.abs().sum(-1, keepdim=True)) * gain


def _flat(tensors: Sequence[Tensor], leading: int) -> Tensor:
    return torch.cat([tensor.double().flatten(leading) for tensor in tensors], -1)


def linearity(trial: Trial) -> Iterator[Violation]:
    matrix, z = Matrix(trial), _flat(trial.points, 2)
    yield from equal(
        ("forward(z)", trial.f(*trial.points).flatten(2)),
        ("the Wz + b read off unit vectors", z @ matrix.transposed + matrix.bias),
        trial.slack(matrix.size(z)),
    )


def adjoint(trial: Trial) -> Iterator[Violation]:
    """v̂·f(z) = Wᵀv̂·z + v̂·b: the dual inequality, which an affine layer meets with equality."""
    matrix, v = Matrix(trial), trial.v
    bias = trial.layer.bias(v).flatten(1)
    yield from equal(("bias", bias), ("forward(0)", matrix.bias[None]), trial.slack(matrix.bias))
    handed = [w.unflatten(0, v.shape[:2]) for w in trial.layer.transpose(v.flatten(0, 1))]
    z, flat = _flat(trial.points, 2), v.flatten(2)
    yield from equal(
        ("transpose(v̂)·z", dot(_flat(handed, 2), z)),
        ("v̂·Wz", dot(flat, z @ matrix.transposed)),
        trial.slack(flat.abs().sum(2) * matrix.size(z)[..., 0]),
    )


def magnitude(trial: Trial) -> Iterator[Violation]:
    matrix, radii = Matrix(trial), [box.radius for box in trial.boxes]
    r = _flat(radii, 1)
    yield from equal(
        ("magnitude(r)", trial.layer.magnitude(*radii).flatten(1)),
        ("|W|r for the box's radius r", r @ matrix.transposed.abs()),
        trial.slack(matrix.size(r)),
    )


def rows(trial: Trial) -> Iterator[Violation]:
    """The rows are asked for in reverse and with a repeat, as the engine may ask for any."""
    matrix = Matrix(trial)
    outputs = torch.tensor([*reversed(range(len(matrix.bias))), 0])
    expected = matrix.transposed.T[outputs]
    found = _flat(trial.layer.rows(outputs, trial.v), 1)
    slack = trial.slack(expected.abs().max() + matrix.bias.abs().max())
    for violation in equal(("an entry of rows", found), ("that of W", expected), slack):
        place = violation.index
        at = f" (output {outputs[place[0]]}, input {place[1]})" if place else ""
        yield Violation(violation.message + at, violation.excess)


def ends(trial: Trial) -> Iterator[Violation]:
    matrix = Matrix(trial)
    used = matrix.transposed.abs() > 1e-12 * (1 + matrix.bias.abs())
    if trial.layer.one_to_one and max(used.sum(0).max(), used.sum(1).max()) > 1:
        yield Violation("one_to_one is set, but W has two entries in one row or column")
    image = trial.layer.ends(*trial.boxes)
    if image is None:
        return
    lower, upper = (_flat(side, 1) for side in zip(*trial.boxes, strict=True))
    rising, falling = matrix.transposed.relu(), -(-matrix.transposed).relu()
    slack = trial.slack(matrix.size(lower.abs() + upper.abs()))
    sides = ("lower", image[0], lower, upper), ("upper", image[1], upper, lower)
    for name, end, near, far in sides:
        exact = near @ rising + far @ falling + matrix.bias
        yield from equal((f"the {name} end", end.flatten(1)), ("the image's", exact), slack)


AFFINE_CHECKS = (
    Check("linearity", linearity, ("point",)),
    Check("adjoint", adjoint, ("point", "v")),
    Check("magnitude", magnitude, ("box",)),
    Check("rows", rows, ()),
    Check("ends", ends, ("box",)),
)
