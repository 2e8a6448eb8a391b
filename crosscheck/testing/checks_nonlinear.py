"""The checks of a relaxation.

The engine turns a claim that is not finite into an infinite bound, so only finite claims can be
false. The check on gradients makes sure that they are finite on moderate boxes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from crosscheck.testing.checks_shared import EVERYTHING
from crosscheck.testing.trial import Check, Trial, Violation, at_most, dot, equal, finite_size
from fastdual.graph import Interval
from fastdual.layers import Elementwise, Planes

GAIN = "v̂·f(z) − v·z"


def _dual_terms(trial: Trial) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """v̂·f(z) − v·z, h, the size of their terms, and where the outputs are admitted."""
    (handed, h), y = trial.step(), trial.f(*trial.points)
    gain = dot(trial.v, y)
    size = h.abs() + dot(trial.v.abs(), 1 + trial.output_sizes(y))
    for w, z, box in zip(handed, trial.points, trial.boxes, strict=True):
        gain = gain - dot(w, z)
        size = size + dot(w.abs(), box.lower.abs().maximum(box.upper.abs())[:, None])
    return gain, h, size, (trial.admits(y) | (trial.v == 0)).flatten(2).all(2)


def dual_inequality(trial: Trial) -> Iterator[Violation]:
    gain, h, size, admitted = _dual_terms(trial)
    claimed = admitted & size.isfinite() & ~gain.isnan()
    yield from at_most((GAIN, gain), ("h", h), trial.slack(size), claimed)


def image(trial: Trial) -> Iterator[Violation]:
    (lower, upper), y = trial.layer.image(*trial.boxes).per_row(), trial.f(*trial.points)
    slack = trial.slack(trial.output_sizes(y))
    # A finite end is a claim even where the other end is infinite.
    below, above = (trial.admits(y) & end.isfinite() for end in (lower, upper))
    yield from at_most(("the image's lower end", lower), ("f(z)", y), slack, below)
    yield from at_most(("f(z)", y), ("the image's upper end", upper), slack, above)


def equality(trial: Trial) -> Iterator[Violation]:
    """On a box that is one point, nothing is lost."""
    gain, h, size, admitted = _dual_terms(trial)
    yield from equal((GAIN, gain), ("h", h), trial.slack(size), admitted)
    y = trial.f(*(box.lower for box in trial.boxes))
    for name, end in zip(("lower", "upper"), trial.layer.image(*trial.boxes), strict=True):
        claim = (f"the image's {name} end", end), ("f(z)", y)
        yield from equal(*claim, trial.slack(y), trial.admits(y))


def planes(trial: Trial) -> Iterator[Violation]:
    """While it finds boxes the engine leaves out the axis of rows, and reads planes forwards."""
    batch, rows = trial.v.shape[:2]
    boxes = [Interval(*(end.repeat_interleave(rows, 0) for end in box)) for box in trial.boxes]
    family = trial.layer.over(*boxes)
    if isinstance(trial.alpha, Tensor):
        alpha = trial.alpha.repeat_interleave(rows, 0)
    else:
        alpha = family.choose(trial.alpha)
    if not ((alpha >= 0) & (alpha <= 1)).all():
        yield Violation(f"α runs from {alpha.min():.6g} to {alpha.max():.6g}, outside [0, 1]")
    relaxation = family.relax(alpha)
    if isinstance(relaxation, Planes):
        heights = relaxation.at(*(z.flatten(0, 1) for z in trial.points))
        below, above = (height.unflatten(0, (batch, rows)) for height in heights)
        gain, h, size, _ = _dual_terms(trial)
        height = torch.where(trial.v > 0, above, below)
        yield from equal(
            ("v̂ times the planes' heights", dot(trial.v, height)),
            ("v·z + h", dot(trial.v, trial.f(*trial.points)) - gain + h),
            trial.slack(size),
        )


def alpha_by_row(trial: Trial) -> Iterator[Violation]:
    """The optimiser gives each row its own α, so the first row must not depend on the others'."""
    if not isinstance(trial.alpha, Tensor):
        return
    alpha = torch.stack([trial.alpha, *[1 - trial.alpha] * (trial.v.shape[1] - 1)], 1)
    family = trial.layer.over(*(box.per_row() for box in trial.boxes))
    (own, own_h), (shared, shared_h) = family.relax(alpha).backward(trial.v), trial.step()
    for name, a, b in [("h", own_h, shared_h), *zip("v" * len(own), own, shared, strict=True)]:
        claim = (f"with an α for each row, {name}", a[:, :1]), ("with one for all", b[:, :1])
        yield from equal(*claim, 100 * trial.slack(b.abs().max()))


def entrywise_promises(trial: Trial) -> Iterator[Violation]:
    """f is affine where `is_relaxed` says so, and an Elementwise layer's α mixes two lines."""
    (lower, upper), (z,) = trial.boxes[0].per_row(), trial.points
    y, left, right = trial.f(z), trial.f(lower), trial.f(upper)
    chord = torch.lerp(left, right, ((z - lower) / (upper - lower)).nan_to_num())
    claim = ("though is_relaxed is false, f(z)", y), ("the chord", chord)
    slack = trial.slack(trial.output_sizes(y))
    yield from equal(*claim, slack, ~trial.layer.is_relaxed(lower, upper))
    if isinstance(trial.layer, Elementwise) and isinstance(trial.alpha, Tensor):
        alpha = trial.alpha[:, None]
        first, mixed, last = (
            trial.layer.lines(lower, upper, a).at(z) for a in (0 * alpha, alpha, 0 * alpha + 1)
        )
        for a, height, b in zip(first, mixed, last, strict=True):
            nearest = height.clamp(a.minimum(b), a.maximum(b))
            claim = ("a line at this α", height), ("the nearest mixture of α = 0 and 1", nearest)
            yield from equal(*claim, trial.slack(finite_size(a) + finite_size(b)))


def curvature(trial: Trial) -> Iterator[Violation]:
    """A Smooth layer's constants. Its lines have room to spare, which can hide a small error."""
    layer, box = trial.layer, trial.boxes[0]
    left, middle, right = (trial.f(z) for z in (box.lower, box.centre, box.upper))
    sag = "f's distance from its chord at the centre", ((left + right) / 2 - middle).abs()
    slack = trial.slack(left.abs() + right.abs())
    yield from at_most(sag, ("curvature·radius²/2", layer.curvature * box.radius**2 / 2), slack)
    outside = (box.lower >= layer.bends_within) | (box.upper <= -layer.bends_within)
    yield from at_most(sag, ("what bends_within allows", 0 * slack), slack, outside)


DUAL_INEQUALITY = Check("dual inequality", dual_inequality, EVERYTHING)
FREE_SLOPES = Check("free slopes", dual_inequality, ("box", "point", "v", "slopes"))
IMAGE = Check("image", image, ("box", "point"))
EQUALITY = Check("equality at ε = 0", equality, ("point", "v", "alpha"))
PLANES = Check("planes", planes, EVERYTHING)
ALPHA_BY_ROW = Check("α for each row", alpha_by_row, ("box", "v", "alpha"))
PROMISES = Check("entrywise promises", entrywise_promises, ("box", "point", "alpha"))
CURVATURE = Check("curvature", curvature, ("box",))
OVERFLOW = Check("overflow", dual_inequality, EVERYTHING)
IMAGE_OVERFLOW = Check("overflow of the image", image, ("box", "point"))
NONLINEAR_CHECKS = (
    *(DUAL_INEQUALITY, FREE_SLOPES, IMAGE, EQUALITY, PLANES, ALPHA_BY_ROW),
    *(PROMISES, CURVATURE, OVERFLOW, IMAGE_OVERFLOW),
)
