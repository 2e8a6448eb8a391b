"""`assert_dual_layer`, and the replay of what it found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from crosscheck.common.report import table
from crosscheck.testing.arguments import layer_class, subjects_of
from crosscheck.testing.box_plan import box_searches
from crosscheck.testing.checks_shared import REFERENCE, expected_outputs
from crosscheck.testing.failure import DualLayerError, Failure
from crosscheck.testing.looseness import looseness
from crosscheck.testing.networks import ATTACKS, FIVE_CHECKS, network_checks
from crosscheck.testing.plan import LAYER_CHECKS, layer_checks
from crosscheck.testing.samples import Sample, Sampler
from crosscheck.testing.shrink import Shrinker
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Check, Trial, Violation
from fastdual.layers import Affine, Fused, Layer

CHECKS = {check.name: check for check in (*LAYER_CHECKS, *ATTACKS, *FIVE_CHECKS)}
LAYER_ATTEMPTS, NETWORK_ATTEMPTS = 600, 8  # how many smaller cases are tried after a failure
SEARCH_SEED = 1 << 30  # added to the seed for the search over boxes

Verdict = Literal["passed", "not refuted"]


@dataclass(frozen=True)
class LayerResult:
    """What a layer withstood.

    verdict: "not refuted" for a Fused layer, which has no LP to agree with; otherwise "passed".
    checks: how many boxes each check tried.
    looseness: for each case of an entrywise layer, the area between its lines over the hull's.
    """

    layer: str
    verdict: Verdict
    seed: int
    checks: Mapping[str, int]
    looseness: tuple[Mapping[str, float], ...]

    def __str__(self) -> str:
        lines = [f"{self.layer}: {self.verdict} (seed {self.seed})"]
        if self.verdict == "not refuted":
            lines.append("It has no LP. The search found no violation, which proves nothing.")
        lines.append(table(["check", "boxes"], [[k, str(n)] for k, n in self.checks.items()]))
        for ratios in filter(None, self.looseness):
            listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
            lines.append(f"Area over the hull's: {listed}")
        return "\n".join(lines)


def assert_dual_layer(
    layer: type[Layer] | str,
    shapes: Sequence[int] | Sequence[Sequence[int]] | None = None,
    *,
    output_shape: Sequence[int] | None = None,
    weights: Mapping[str, Tensor | float] | None = None,
    options: Mapping[str, Any] | None = None,
    domain: tuple[float, float] | None = None,
    kinks: Sequence[float] = (),
    reference: Callable[..., Tensor] | None = None,
    seed: int = 0,
    rounds: int = 1,
    networks: bool = True,
    save: str | PathLike[str] | None = None,
) -> LayerResult:
    """Test a dual layer, and raise `DualLayerError` with a small case if it fails.

    layer: a class, registered or not, or an op's name. A built-in layer and its subclasses take
        what is not given here from the table of cases.
    shapes: the input's shape without the batch axis, or a list with one shape for each input.
    output_shape: needed only if `forward` reads `node.shape`.
    weights, options: what the layer finds in `self.weights` and `self.node.options`.
    domain: (low, high), if the function is defined only there. The ends count as inside.
    kinks: points at which boxes should end, besides 0 and a PiecewiseLinear layer's own.
    reference: what `forward` must equal on float64 batches. A module also gives the weights
        and options. A layer that is registered for a module is compared with that.
    rounds: how many times everything is tried, each time with new numbers.
    networks: whether to go on to small networks around the layer.
    save: where to write a failure, for `replay`.
    """
    __tracebackhide__ = True
    if not (isinstance(rounds, int) and rounds >= 1):
        raise ValueError(f"rounds is {rounds!r}; give a whole number from 1 up")
    kind, tried = layer_class(layer), Counter[str]()
    with _on_the_cpu(), torch.inference_mode(False):
        given = shapes, output_shape, weights, options, domain, kinks, reference
        subjects = subjects_of(kind, *given)
        samplers = [Sampler(subject, seed) for subject in subjects]
        # The search may stop early, which must not change the numbers of the other checks.
        searchers = [Sampler(subject, seed + SEARCH_SEED) for subject in subjects]
        for subject, check, sample in _plan(samplers, searchers, rounds, networks):
            if violation := check.run(subject, sample):
                _fail(check, subject, sample, violation, seed, save)
            tried[check.name] += len(sample.v)
        tried = sum((sampler.searched for sampler in searchers), tried)
        ratios = tuple(looseness(s, Sampler(s, seed)) for s in subjects if s.entrywise)
    verdict: Verdict = "not refuted" if issubclass(kind, Fused) else "passed"
    return LayerResult(kind.__name__, verdict, seed, dict(tried), ratios)


def _on_the_cpu() -> AbstractContextManager[Any]:
    # Only where it is needed: under torch.device every operation takes a detour through Python.
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _plan(
    samplers: Sequence[Sampler], searchers: Sequence[Sampler], rounds: int, networks: bool
) -> Iterator[tuple[Subject, Check, Sample]]:
    for _, sampler in product(range(rounds), samplers):
        yield from ((sampler.subject, *step) for step in layer_checks(sampler.subject, sampler))
    for _ in range(rounds):
        yield from box_searches(searchers)
    for turn, sampler in product(range(rounds * networks), samplers):
        # The deep network costs the most, so a layer's cases take turns in it.
        steps = network_checks(sampler.subject, sampler, sampler is samplers[turn % len(samplers)])
        yield from ((sampler.subject, *step) for step in steps)


def _fail(
    check: Check,
    subject: Subject,
    sample: Sample,
    violation: Violation,
    seed: int,
    save: str | PathLike[str] | None,
) -> NoReturn:
    __tracebackhide__ = True
    attempts = LAYER_ATTEMPTS if check.on_the_layer else NETWORK_ATTEMPTS
    small = Shrinker(check, subject, sample, violation, attempts)
    small.run()
    subject, sample, violation = small.subject, small.sample, small.violation
    if check is REFERENCE:
        with suppress(Exception):  # the reference itself may be what raised
            sample = replace(sample, expected=expected_outputs(Trial(subject, sample)).detach())
    case = replace(subject.case, output_shape=subject.shape, reference=None)
    has_alpha = not issubclass(subject.layer, Affine | Fused)
    reads = tuple(part for part in check.reads if has_alpha or part != "alpha")
    failure = Failure(subject.name, check.name, violation.message, seed, case, sample, reads)
    error = DualLayerError(failure)
    if save is not None:
        try:
            failure.save(save)
            error = DualLayerError(failure, Path(save))
        except (OSError, ValueError) as trouble:
            error.add_note(f"It could not be saved: {trouble}")
    raise error from violation.error


def replay(failure: Failure | str | PathLike[str], layer: type[Layer] | str) -> None:
    """Run a failure's one check on its numbers, and raise `DualLayerError` if `layer` fails it.

    The layer is an argument because a file never names code to run.
    """
    __tracebackhide__ = True
    if not isinstance(failure, Failure):
        failure = Failure.load(failure)
    if failure.check not in CHECKS:
        raise ValueError(f"there is no check '{failure.check}'; they are {', '.join(CHECKS)}")
    shapes = tuple(tuple(z.shape[2:]) for z in failure.sample.point)
    if CHECKS[failure.check].on_the_layer and shapes != failure.case.shapes:
        raise ValueError(f"the failure is damaged: its points have shapes {shapes}, not its case's")
    subject = Subject(layer_class(layer), failure.case)
    with _on_the_cpu(), torch.inference_mode(False):
        violation = CHECKS[failure.check].run(subject, failure.sample)
    if violation:
        again = replace(failure, layer=subject.name, message=violation.message)
        raise DualLayerError(again) from violation.error
