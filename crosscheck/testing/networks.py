"""The layer inside small networks, under the five checks and under an attack on `bound`."""

from __future__ import annotations

import math
import random
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

import fastdual
from crosscheck.testing.plan import DOUBLE, Plan
from crosscheck.testing.samples import Sample, Sampler, between
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Check, Trial, Violation, at_most
from fastdual.graph import Constant, Shape, layer_type, literal
from fastdual.importers import Builder, Value, elementwise, lowering
from fastdual.layers import (
    BUILT_IN,
    REGISTERED,
    Affine,
    Fused,
    Normalise,
    Shares,
    Softmax,
    register,
    unregister,
)

INPUTS, HIDDEN, OUTPUTS, OBJECTIVES = 3, 3, 2, 2
ATTACK_STARTS, ATTACK_STEPS = 64, 6
NETWORKS = ("shallow", "deep")
# The sum of |weights| of each neuron is 1, so inputs in [−1, 1] keep every value there.
INPUT_LIMIT = 1.0


@contextmanager
def op_of(subject: Subject) -> Iterator[str]:
    """The layer's op. A class that has none is registered for the time being."""
    known = [op for op in (*BUILT_IN, *REGISTERED) if layer_type(op) is subject.layer]
    if known:
        yield known[0]
        return
    op = f"{subject.name}-{uuid.uuid4().hex[:6]}"
    register(op)(subject.layer)
    try:
        yield op
    finally:
        unregister(op)


def around(subject: Subject, op: str, deep: bool) -> fastdual.Graph:
    """linear, the layer, linear. A deep one has a ReLU before, a ReLU after, and a skip past it.

    Its weights never change, so that a saved failure meets the same network.
    """
    builder, numbers, case = Builder(), random.Random(deep), subject.case

    def dense(name: str, x: Value, shape: Shape) -> Value:
        builder.begin(name, name)
        size, count = math.prod(shape), math.prod(x.shape) + 1
        drawn = [[numbers.random() - 0.5 for _ in range(count)] for _ in range(size)]
        both = torch.tensor(drawn, dtype=DOUBLE) * torch.tensor([1.0] * (count - 1) + [0.3])
        both = both / both.abs().sum(1, keepdim=True)
        y = lowering.linear(
            lowering.reshape(x, (1, -1)), literal(both[:, :-1]), literal(both[:, -1])
        )
        return lowering.reshape(y, (1, *shape))

    def relu(name: str, x: Value) -> Value:
        builder.begin(name, name)
        return lowering.relu(x)

    def feed(name: str, x: Value, shape: Shape) -> Value:
        return lowering.scale_shift(dense(name, x, shape), *map(literal, _placement(subject)))

    def inputs_from(x: Value) -> list[Value]:
        """A softmax and a normalisation rely on the nodes before them, so they get those too."""
        shape = case.shapes[0]
        if issubclass(subject.layer, Softmax):
            return [builder.add("differences", [feed("feed", x, shape[:-1])], (1, *shape), weights)]
        if issubclass(subject.layer, Shares):
            scores = lowering.reshape(feed("feed", x, shape[:-1]), (1, -1, shape[-2]))
            total = builder.add("log_sum_exp", [scores], scores.shape[:-1], weights)
            lone = len(shape) == 2
            return [builder.add("log_shares", [scores, total], (1, *shape), weights, lone=lone)]
        if issubclass(subject.layer, Normalise):
            z = feed("feed", x, shape)
            squares = lowering.sum_over(elementwise("square", z), [-1], keepdim=True)
            share = literal(case.options["limit"] ** -2)
            return [z, elementwise("rsqrt", lowering.scale_shift(squares, share, literal(0.01)))]
        return [feed(f"feed {i}", x, shape) for i, shape in enumerate(case.shapes)]

    weights: dict[str, Constant] = {key: literal(w) for key, w in case.weights.items()}
    x = builder.input("x", (INPUTS,), (1, INPUTS))
    hidden = relu("relu before", dense("first", x, (HIDDEN,))) if deep else x
    inputs = inputs_from(hidden)
    builder.begin(subject.name, subject.name)
    y = builder.add(op, inputs, (1, *subject.shape), weights, **case.options)
    if deep:
        y = relu("relu after", lowering.add(dense("middle", y, (HIDDEN,)), hidden))

    def run(x: Tensor) -> Tensor:
        return graph(x.double())

    graph = builder.finish(dense("last", y, (OUTPUTS,)), dict[str, Tensor]().__getitem__, run)
    return graph


def _placement(subject: Subject) -> tuple[float, float]:
    """The scale and the shift that take [−1, 1] well into the layer's domain."""
    low, high = subject.case.domain
    scale = min(3.0, (high - low) / 4)
    return scale, min(max(0.0, low + 1.5 * scale), high - 1.5 * scale)


def five_checks(deep: bool, trial: Trial) -> Iterator[Violation]:
    from crosscheck.checks.run import check

    with op_of(trial.subject) as op:
        report = check(around(trial.subject, op, deep), fastdual.Box(*trial.boxes[0]), trial.v)
    for finding in report.failures:
        yield Violation(str(finding), index=(finding.example, finding.objective or 0))
    if not report.ok:
        yield Violation("not all five checks ran")


def attack(deep: bool, trial: Trial) -> Iterator[Violation]:
    """No point of the region may go below the bound, under either policy."""
    box, c = trial.boxes[0], trial.v
    with op_of(trial.subject) as op:
        graph = around(trial.subject, op, deep)
        least = _least_found(graph, box, c)
        for policy in ("crown", "wong-kolter"):
            lower = fastdual.bound(graph, fastdual.Box(*box), c, policy, upper=False).lower
            claim = (f"the {policy} bound", lower), ("a value in the region", least)
            yield from at_most(*claim, 100 * trial.slack(least))


def _least_found(graph: fastdual.Graph, box: fastdual.Interval, c: Tensor) -> Tensor:
    lower, upper = box.per_row()
    shares = torch.quasirandom.SobolEngine(INPUTS).draw(ATTACK_STARTS, dtype=DOUBLE)
    z = between(lower, upper, shares[:, None, None]).expand(-1, -1, c.shape[1], -1)
    least = torch.full(c.shape[:2], math.inf, dtype=DOUBLE)
    for step in range(ATTACK_STEPS):
        with torch.enable_grad():
            z = z.detach().requires_grad_()
            values = (graph(z.flatten(0, 2)).unflatten(0, z.shape[:3]) * c).sum(-1)
            (gradient,) = torch.autograd.grad(values.sum(), z)
        least = least.fmin(values.amin(0))
        z = (z - gradient.nan_to_num().sign() * (upper - lower) / 2 ** (step + 1)).clamp(
            lower, upper
        )
    return least


def _checks(name: str, claims: Callable[[bool, Trial], Iterator[Violation]]) -> list[Check]:
    return [
        Check(f"{name}, {network} network", partial(claims, network == "deep"), ("box", "v"), False)
        for network in NETWORKS
    ]


FIVE_CHECKS = _checks("five checks", five_checks)
ATTACKS = _checks("attack", attack)


def network_checks(subject: Subject, sampler: Sampler, deep: bool = True) -> Plan:
    """In these samples the box is the network's input region, and v holds the objectives."""

    def regions(*radii: float) -> Sample:
        radius = torch.tensor(radii, dtype=DOUBLE)[:, None]
        centre = (INPUT_LIMIT - radius) * (2 * sampler.uniform(len(radii), INPUTS) - 1)
        point = centre[:, None].expand(-1, OBJECTIVES, -1)
        c = sampler.normal(len(radii), OBJECTIVES, OUTPUTS)
        return Sample((centre - radius,), (centre + radius,), (point,), c)

    for check in ATTACKS[: 1 + deep]:
        yield check, regions(0.0, 0.01, 0.1, 0.3, 0.6, 1.0)
    if not issubclass(subject.layer, Fused):
        # An affine layer shows nothing in the LP of a network that is affine throughout.
        for check in FIVE_CHECKS[issubclass(subject.layer, Affine) : 1 + deep]:
            yield check, regions(0.7)
