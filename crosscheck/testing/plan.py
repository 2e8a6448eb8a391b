"""Which checks a layer gets, and on which samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from crosscheck.testing import checks_nonlinear as nonlinear
from crosscheck.testing import checks_shared as shared
from crosscheck.testing.checks_affine import AFFINE_CHECKS
from crosscheck.testing.checks_rounding import FREE_ROUNDING, ROUNDING
from crosscheck.testing.samples import EVERY_BOX, HUGE, MODERATE, Sample, Sampler
from crosscheck.testing.search import worst_points
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Check
from fastdual.layers import Affine, Fused, Smooth

Plan = Iterator[tuple[Check, Sample]]

DOUBLE, SINGLE = torch.float64, torch.float32
POLICIES = ("wong-kolter", "crown")
ALPHAS: tuple[str | float, ...] = (*POLICIES, 0.0, 1.0, "vertex", "random")
SINGLE_ALPHAS = ("crown", "vertex", "random")  # between them they use every plane
BOXES_OF_A_KIND = 4
LAYER_CHECKS = (
    *shared.SHARED_CHECKS,
    *AFFINE_CHECKS,
    *nonlinear.NONLINEAR_CHECKS,
    ROUNDING,
    FREE_ROUNDING,
)


def layer_checks(subject: Subject, sampler: Sampler) -> Plan:
    """Plain faults come first, so that each is reported under its own name."""
    affine = issubclass(subject.layer, Affine)
    any_alpha = "crown" if affine or issubclass(subject.layer, Fused) else "random"
    for dtype in (DOUBLE, SINGLE):
        yield shared.INTERFACE, sampler.sample(["ordinary"], 3, "crown", dtype)
    if subject.case.reference is not None:
        yield shared.REFERENCE, sampler.sample(EVERY_BOX, 2, "crown", DOUBLE)
    yield shared.BATCHING, sampler.sample(["ordinary"], 3, any_alpha, DOUBLE)
    yield shared.PRECISION, sampler.sample(["ordinary"], 3, "crown", SINGLE)
    for dtype in (DOUBLE, SINGLE):
        if affine:
            sample = sampler.sample(EVERY_BOX, 1, "crown", dtype)
            yield from ((check, sample) for check in AFFINE_CHECKS)
        else:
            yield from _relaxation_checks(subject, sampler, dtype)
        for alpha in dict.fromkeys([any_alpha] if affine else [*POLICIES, any_alpha]):
            yield shared.GRADIENTS, sampler.sample(MODERATE, BOXES_OF_A_KIND, alpha, dtype)
    for dtype in (SINGLE, DOUBLE):
        yield from _rounding_checks(subject, sampler, dtype)


def _relaxation_checks(subject: Subject, sampler: Sampler, dtype: torch.dtype) -> Plan:
    searched = partial(_searched, subject, sampler)
    fused = issubclass(subject.layer, Fused)
    alphas = ALPHAS if dtype == DOUBLE else SINGLE_ALPHAS
    # A Fused layer has no α, and gets as many samples all the same.
    for alpha in ["crown"] * len(alphas) if fused else alphas:
        sample = sampler.sample(EVERY_BOX, BOXES_OF_A_KIND, alpha, dtype)
        yield nonlinear.DUAL_INEQUALITY, searched(sample)
    sample = sampler.sample(EVERY_BOX, BOXES_OF_A_KIND, "crown", dtype)
    yield nonlinear.IMAGE, searched(sample, nonlinear.IMAGE)
    if subject.entrywise:
        sample = sampler.sample(EVERY_BOX, BOXES_OF_A_KIND, "slopes", dtype)
        yield nonlinear.FREE_SLOPES, searched(sample, nonlinear.FREE_SLOPES)
    for alpha in POLICIES:
        yield nonlinear.EQUALITY, sampler.sample(["zero-width"], 8, alpha, dtype)
    for alpha in ["crown"] if fused else ["crown", "vertex"]:
        sample = sampler.sample(["huge"], 2 * len(HUGE[dtype]), alpha, dtype)
        sample = searched(sample)
        yield nonlinear.OVERFLOW, sample
        yield nonlinear.IMAGE_OVERFLOW, sample
    if dtype == DOUBLE and not fused:
        for alpha in (*POLICIES, "random"):
            yield nonlinear.PLANES, sampler.sample(MODERATE, 2, alpha, dtype)
        yield nonlinear.ALPHA_BY_ROW, sampler.sample(["ordinary"], 3, "random", dtype)
        if subject.entrywise:
            yield nonlinear.PROMISES, sampler.sample(EVERY_BOX, BOXES_OF_A_KIND, "random", dtype)
        if issubclass(subject.layer, Smooth) and hasattr(subject.layer, "curvature"):
            yield nonlinear.CURVATURE, sampler.sample(["narrow", "wide"], 64, "crown", dtype)


def _rounding_checks(subject: Subject, sampler: Sampler, dtype: torch.dtype) -> Plan:
    affine = issubclass(subject.layer, Affine)
    has_alpha = not (affine or issubclass(subject.layer, Fused))
    kinds = [*EVERY_BOX, *["scaled"] * 4]
    for alpha in ("crown", "vertex") if has_alpha else ("crown",):
        sample = sampler.sample(kinds, BOXES_OF_A_KIND, alpha, dtype)
        yield ROUNDING, sample if affine else _searched(subject, sampler, sample)
    if subject.entrywise:
        sample = sampler.sample(kinds, BOXES_OF_A_KIND, "slopes", dtype)
        yield FREE_ROUNDING, _searched(subject, sampler, sample, nonlinear.FREE_SLOPES)


def _searched(
    subject: Subject, sampler: Sampler, sample: Sample, check: Check = nonlinear.DUAL_INEQUALITY
) -> Sample:
    """The sample, with the points at which this check's claim has the least slack."""
    try:
        with torch.no_grad():
            trial = check.trial(subject, sample)
            handed = None if check is nonlinear.IMAGE else trial.step()[0]
            point = worst_points(trial, handed, sampler)
    except Exception:
        # If the layer is to blame, the check meets the same error and reports it.
        if check.run(subject, sample) is None:
            raise
        return sample
    return replace(sample, point=point)
