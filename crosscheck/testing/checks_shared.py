"""The checks that every kind of layer gets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from crosscheck.testing.trial import Check, Trial, Violation, equal, finite
from fastdual.layers import Affine


def results(trial: Trial) -> dict[str, tuple[Tensor, Tensor]]:
    """All that the layer computes, by name, each beside a tensor of the shape that it must have.

    They start with the axes (batch, rows) or (batch, 1).
    """
    layer, v, one = trial.layer, trial.v, trial.v[:, :1]
    y = layer.forward(*(z.flatten(0, 1) for z in trial.points))
    found = {"forward": (y.unflatten(0, v.shape[:2]), v)}
    handed: Sequence[Tensor]
    if isinstance(layer, Affine):
        handed = [w.unflatten(0, v.shape[:2]) for w in layer.transpose(v.flatten(0, 1))]
        found["magnitude"] = layer.magnitude(*(box.radius for box in trial.boxes))[:, None], one
        image = layer.ends(*trial.boxes)
    else:
        handed, h = trial.step()
        found["h"] = h, v.flatten(2)[..., 0]
        image = layer.image(*trial.boxes)
    for position, pair in enumerate(zip(handed, trial.points, strict=True)):
        found[f"the dual of input {position}"] = pair
    if image is not None:
        found["the image's lower end"] = image[0][:, None], one
        found["the image's upper end"] = image[1][:, None], one
    return found


def _arguments(trial: Trial) -> Mapping[str, Tensor]:
    named = {"v̂": trial.v}
    for position, (box, z) in enumerate(zip(trial.boxes, trial.points, strict=True)):
        named[f"input {position}"] = z
        named[f"the lower end of input {position}"] = box.lower
        named[f"the upper end of input {position}"] = box.upper
    if isinstance(trial.alpha, Tensor):
        named["α"] = trial.alpha
    weights = trial.layer.weights.items()
    return named | {f"the weight {key!r}": w for key, w in weights if w.is_floating_point()}


def interface(trial: Trial) -> Iterator[Violation]:
    """Shapes and dtypes are right, and no argument is overwritten."""
    before = {name: tensor.clone() for name, tensor in _arguments(trial).items()}
    for name, (result, like) in results(trial).items():
        if result.shape != like.shape:
            yield Violation(f"{name} has the shape {tuple(result.shape)}, not {tuple(like.shape)}")
        if result.dtype != like.dtype:
            yield Violation(f"{name} is in {result.dtype}, not in the inputs' {like.dtype}")
    for name, tensor in _arguments(trial).items():
        if not torch.equal(tensor, before[name]):
            yield Violation(f"the layer overwrote {name}")


def expected_outputs(trial: Trial) -> Tensor:
    if trial.sample.expected is not None:
        return trial.sample.expected
    if trial.subject.case.reference is None:
        raise ValueError("the reference raised, so this failure has no values to compare with")
    y = trial.subject.case.reference(*(z.double().flatten(0, 1) for z in trial.points))
    return y.unflatten(0, trial.v.shape[:2])


def reference(trial: Trial) -> Iterator[Violation]:
    expected = expected_outputs(trial)
    slack = trial.slack(expected.abs().flatten(1).amax(1)).reshape(-1, *[1] * (expected.dim() - 1))
    yield from equal(("forward", trial.f(*trial.points)), ("the reference", expected), slack)


def batching(trial: Trial) -> Iterator[Violation]:
    """An example's row gives the same results alone as within a batch."""
    together = {name: result for name, (result, _) in results(trial).items()}
    batch, rows = trial.v.shape[:2]
    for example, row in {(0, rows - 1), (batch - 1, 0), (batch // 2, rows // 2)}:
        alone = Trial(trial.subject, trial.sample.examples([example]).rows([row]))
        for name, (result, _) in results(alone).items():
            whole = together[name][example]
            part, slack = whole[row % len(whole)], 100 * trial.slack(whole.abs().max())
            claims = equal((f"in a batch, {name}", part), ("its value alone", result[0, 0]), slack)
            yield from (replace(violation, index=(example, row)) for violation in claims)


def precision(trial: Trial) -> Iterator[Violation]:
    """`forward` is the same function in each dtype."""
    y, truth = results(trial)["forward"][0], trial.f(*trial.points)
    slack = trial.slack(truth.abs().max())
    yield from equal(("forward", y), ("forward in float64", truth), slack)


def gradients(trial: Trial) -> Iterator[Violation]:
    """Training and the optimiser differentiate a bound in the boxes, α, v̂ and the weights."""
    arguments = _arguments(trial)
    with torch.enable_grad():
        for tensor in arguments.values():
            tensor.requires_grad_()
        # A layer may derive tensors from its weights when it is made.
        trial.layer = type(trial.layer)(trial.layer.node, trial.layer.weights)
        found = {name: result for name, (result, _) in results(trial).items()}
        total = torch.stack([result.sum() for result in found.values()]).sum()
    for name, result in found.items():
        yield from finite(name, result)
    slopes = torch.autograd.grad(total, list(arguments.values()), materialize_grads=True)
    for name, slope in zip(arguments, slopes, strict=True):
        yield from finite(f"the gradient in {name}", slope)


# The parts of a sample that a check can read.
EVERYTHING = ("box", "point", "v", "alpha")
INTERFACE = Check("interface", interface, EVERYTHING)
REFERENCE = Check("reference", reference, ("point", "reference"))
BATCHING = Check("batching", batching, EVERYTHING)
PRECISION = Check("forward in float32", precision, ("point",))
GRADIENTS = Check("finite gradients", gradients, EVERYTHING)
SHARED_CHECKS = (INTERFACE, REFERENCE, BATCHING, PRECISION, GRADIENTS)
