"""The turns of the search over boxes, which tries far more of them than `plan` does."""

import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from crosscheck.testing.box_search import BoxSearch, batch_size
from crosscheck.testing.checks_affine import AFFINE_CHECKS
from crosscheck.testing.checks_nonlinear import DUAL_INEQUALITY, FREE_SLOPES, IMAGE, PROMISES
from crosscheck.testing.plan import DOUBLE, POLICIES, SINGLE
from crosscheck.testing.samples import Sample, Sampler
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Check
from fastdual.layers import Affine, Fused

# A layer's cases share the turns. A slow layer stops after the turn in which its time runs out.
SEARCH_TURNS, SEARCH_SECONDS = 24, 4.5
SINGLE_EVERY, DESCENT_EVERY = 5, 4  # so many turns have one in float32, and one with a descent

Steps = Iterator[tuple[Subject, Check, Sample]]


def box_searches(samplers: Sequence[Sampler]) -> Steps:
    deadline = time.thread_time() + SEARCH_SECONDS
    turns = islice(cycle(samplers), max(SEARCH_TURNS, len(samplers)))
    for count, sampler in enumerate(turns):
        is_affine = issubclass(sampler.subject.layer, Affine)
        yield from (_affine_turn if is_affine else _nonlinear_turn)(sampler, count // len(samplers))
        if time.thread_time() > deadline:
            return


def _affine_turn(sampler: Sampler, turn: int) -> Steps:
    """Its checks are equations, so there is no slack to search."""
    dtype = SINGLE if (turn + 1) % SINGLE_EVERY == 0 else DOUBLE
    sample = sampler.sample(["scattered"], batch_size(sampler), "crown", dtype).rows([0])
    yield from ((sampler.subject, check, sample) for check in AFFINE_CHECKS if "box" in check.reads)


def _nonlinear_turn(sampler: Sampler, turn: int) -> Steps:
    """Every claim gets a quick batch. The slower searches go to the claims in turn."""
    subject = sampler.subject
    dtype = SINGLE if (turn + 1) % SINGLE_EVERY == 0 else DOUBLE

    def search(check: Check, alpha: str) -> BoxSearch:
        # A Fused layer has no α, and gets as many batches all the same.
        return BoxSearch(
            sampler, check, "crown" if issubclass(subject.layer, Fused) else alpha, dtype
        )

    one_plane, policy = (
        search(DUAL_INEQUALITY, "vertex"),
        search(DUAL_INEQUALITY, POLICIES[turn % 2]),
    )
    claims = [one_plane, search(DUAL_INEQUALITY, "random"), search(IMAGE, "crown")]
    if subject.entrywise:
        claims.append(search(FREE_SLOPES, "slopes"))
    # A box tries only one plane on each side, so single planes get three batches.
    for quick in (*claims, one_plane, one_plane, policy):
        yield subject, quick.check, quick.cover(thorough=False)
    slow = claims[turn % len(claims)]
    yield subject, slow.check, slow.cover(thorough=True)
    if subject.case.guards_domain:
        outside = BoxSearch(sampler.beyond_the_domain(), slow.check, slow.alpha, DOUBLE)
        yield outside.sampler.subject, outside.check, outside.cover(thorough=True)
    if turn % DESCENT_EVERY == 1:
        descent = claims[turn // DESCENT_EVERY % len(claims)]
        yield subject, descent.check, descent.descend()
    if subject.entrywise:
        sample = sampler.sample(["scattered"], batch_size(sampler), "random", DOUBLE)
        yield subject, PROMISES, sample.rows([0, 1])
