"""The intermediate boxes, found in one sweep from the inputs.

A centre and a radius go forward through the relaxation itself. That encloses the box which the
dual would give, so a neuron that it shows to be stable is stable, and needs no backward row.
With any nonlinearity but the ReLU, intervals go forward instead, and every box is cut to them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.exact_zeros import ExactZeros
from fastdual.boxes.plan import BoxPlan, only_relus
from fastdual.boxes.rows.ends import BoxRows
from fastdual.boxes.screen import DenseScreen
from fastdual.dual.backward import DualNetwork, boxes_of
from fastdual.dual.budget import Budget
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.dual.rounding import Outward, Rounding
from fastdual.graph.interval import Interval, refuse_crossed
from fastdual.layers import Affine, Entrywise, Lines
from fastdual.layers.nonlinear import FusedStep, Nonlinear, Planes
from fastdual.layers.relu import Relu
from fastdual.layers.softmax import Differences
from fastdual.regions.support import BoxSupport, box_support


@dataclass(frozen=True)
class BoxMethod:
    policy: Policy | None  # None: intervals alone
    given: Mapping[str, Interval]
    all_boxes: bool = False
    with_intervals: bool = False
    hidden: bool = False  # the caller sees no box

    @property
    def hides_stable_boxes(self) -> bool:
        """Whether a stable neuron's box needs no gradient. A user's rule may read any box."""
        return self.hidden and not (self.policy and callable(self.policy.rule))

    def __getitem__(self, examples: slice | Tensor) -> BoxMethod:
        policy = None if self.policy is None else self.policy[examples]
        return replace(self, policy=policy, given=boxes_of(self.given, examples))


class BoxSweep:
    """Holds one chunk of examples while its boxes are found."""

    def __init__(self, problem: Problem, method: BoxMethod, budget: Budget) -> None:
        graph, layers, supports = problem.graph, problem.layers, problem.supports
        self.graph, self.layers, self.method, self.budget = graph, layers, method, budget
        self.supports, self.rounding = supports, Rounding.plain(problem.like)
        if problem.outward:
            self.rounding = Outward.start(graph, layers, supports)
        self.centred = CentredNetwork(graph, layers, supports, self.rounding)
        self.plan, self.only_relus = BoxPlan.of(layers), only_relus(layers)
        self.with_intervals = method.with_intervals or method.policy is None or not self.only_relus
        # Whether a stable neuron's box has no other use than to show that.
        self.only_stability = not (self.with_intervals or method.all_boxes) and all(
            getattr(type(layer), "is_relaxed", Relu.is_relaxed) is Relu.is_relaxed
            for layer in layers.values()
        )
        self.second_screen = DenseScreen(self.centred)
        self.screens = {
            name: s if isinstance(s, BoxSupport) else BoxSupport(*s.enclosure(), s.ends)
            for name, s in supports.items()
        }
        self.radii = [screen.radius for screen in self.screens.values()]  # of the inputs
        # Nodes whose entries range independently, and nodes whose screen is the dual's own box.
        self.independent = {name for name, s in supports.items() if isinstance(s, BoxSupport)}
        self.tight = set(supports)
        self.boxes: dict[str, Interval] = {}
        self.zeros = ExactZeros(graph, layers, self.rounding, self.screens, self.boxes)
        like = problem.like
        self.overflowed = torch.zeros(len(like), dtype=torch.bool, device=like.device)

    def run(self) -> DualNetwork:
        """The dual network over the boxes that it needs, or over all of them."""
        given = self.method.given
        wanted = set(self.graph.nodes) if self.method.all_boxes else {*self.plan.boxed, *given}
        whole = {name for name, box in given.items() if box.size.isfinite().all()}
        return self._run(wanted - whole)

    def over_given(self) -> DualNetwork:
        return self._run(set())

    def _run(self, missing: set[str]) -> DualNetwork:
        for name in self.graph.nodes:
            box = self.method.given.get(name)
            if name in self.layers:
                self.rounding.add(self.layers[name], self.boxes)
            if missing:
                self._advance(name)
                if name in missing:
                    box = _completed(box, self._find_box(name))
                    missing.remove(name)
            if box is not None:
                self._store(name, box)
        return DualNetwork(self.graph, self.layers, self.supports, self.boxes, self.rounding)

    def _advance(self, name: str) -> None:
        layer = self.layers.get(name)
        if isinstance(layer, Affine):
            self._advance_affine(layer)
        elif isinstance(layer, Nonlinear):
            self._advance_nonlinear(layer, self._boxes_before(layer))

    def _boxes_before(self, layer: Nonlinear) -> list[Interval]:
        return [self.boxes[source] for source in layer.node.inputs]

    def _advance_affine(self, layer: Affine) -> None:
        name, sources = layer.node.name, layer.node.inputs
        boxes = [box for j in sources if (box := self._ends(j)) is not None]
        if len(boxes) == len(sources) and (ends := self.rounding.ends(layer, boxes)) is not None:
            self._screen(name, ends)
        else:
            centres = [self.screens[j].centre for j in sources]
            radius = layer.magnitude(*(self.screens[j].radius for j in sources))
            self.screens[name] = BoxSupport(layer.forward(*centres), radius)
        if self.method.policy is not None:
            centred = all(self.centred.middle[j] is self.screens[j].centre for j in sources)
            if centred and self.screens[name].ends is None:
                self.centred.middle[name] = self.screens[name].centre
            else:
                self.centred.add_affine(layer)
        if len(sources) == 1:
            if sources[0] in self.independent or (layer.one_to_one and sources[0] in self.tight):
                self.tight.add(name)
            if layer.one_to_one and sources[0] in self.independent:
                self.independent.add(name)

    def _advance_nonlinear(self, layer: Nonlinear, boxes: list[Interval]) -> None:
        name, policy = layer.node.name, self.method.policy
        if self.with_intervals:
            self._screen(name, self.rounding.image(layer, boxes))
        if policy is None:
            return
        family = layer.over(*(box.per_row() for box in boxes))
        alpha = policy.choose(layer, family, boxes[0])
        planes, padding = self.rounding.relax(layer, family, alpha, in_objective=False)
        if isinstance(planes, FusedStep):
            self.centred.add_fused(planes, self.screens[name].centre)
            return
        assert isinstance(planes, Planes)
        parallel = policy.rule == "wong-kolter" and planes.are_parallel()
        self.centred.add_planes(layer, planes, padding, boxes, parallel)
        if not self.with_intervals:
            assert isinstance(planes, Lines)
            lower, upper = planes.range(*boxes[0].per_row())
            if padding is not None:
                lower, upper = lower - padding, upper + padding
            self._screen(name, Interval(lower.squeeze(1), upper.squeeze(1)))

    def _screen(self, name: str, box: Interval) -> None:
        self.screens[name] = box_support(*box)
        self.rounding.cover(name, *box)

    def _find_box(self, name: str) -> Interval:
        screen, layer = self.screens[name], self.layers.get(name)
        if name not in self.plan.boxed and isinstance(layer, Entrywise):
            # The box is only for show, and no row could improve on this one.
            return self.rounding.image(layer, self._boxes_before(layer))
        if (box := self._ends(name)) is None:
            box = self.zeros.settled(name, self.rounding.around(name, screen.centre, screen.radius))
        # The differences of a long softmax are too many for rows, whoever asks.
        derived = name in self.plan.derived and (
            not self.method.all_boxes or type(layer) is Differences
        )
        if not (name in self.tight or derived or self.method.policy is None):
            box = self._with_rows(name, box)
        if type(layer) is Differences:
            return layer.with_rounding(box, self.screens[layer.node.inputs[0]].centre)
        return box

    def _with_rows(self, name: str, box: Interval) -> Interval:
        if self.method.all_boxes or name in self.method.given:
            self.tight.add(name)
            neurons = torch.ones_like(box.lower, dtype=torch.bool)
        elif self.only_stability:
            return self._until_stable(name, box)
        else:
            neurons = self.plan.needs_rows(name, box)
        if type(self.layers[name]) is not Differences:
            return self._tighten(name, box, neurons)
        box = self._tighten(name, box, neurons.triu(1))  # the others follow, as d_ji = −d_ij
        return box.intersect(Interval(-box.upper.mT, -box.lower.mT))

    def _until_stable(self, name: str, box: Interval) -> Interval:
        """The dual's own box where a ReLU is unstable, and elsewhere any that shows it stable."""
        # The screen cannot tell: a supplied box, or a layer that is all stable, cuts its record.
        sources = self.centred.middle[name], *self.radii
        recorded = torch.is_grad_enabled() and any(t.requires_grad for t in (box.lower, *sources))
        # Most rows end up showing stability, so it pays to run the others again for the gradient.
        again = recorded and self.method.hides_stable_boxes
        with torch.no_grad() if again else nullcontext():
            if again:
                box = Interval(box.lower.detach(), box.upper.detach())
            if again or not recorded:
                box = self.second_screen.cut(name, box, self.boxes)
            if (neurons := self.plan.needs_rows(name, box)).any():
                rows = BoxRows(self.centred, name, self.screens[name].radius, self.budget)
                box = _with_ends(box, *rows.until_stable(neurons, box))
        return self._tighten(name, box, self.plan.needs_rows(name, box)) if again else box

    def _tighten(self, name: str, box: Interval, neurons: Tensor) -> Interval:
        """Replace the screen's box by the dual's on these neurons."""
        if not neurons.any():
            return box
        rows = BoxRows(self.centred, name, self.screens[name].radius, self.budget)
        index, ends = rows.both_ends(neurons, padded=not self.only_relus)
        if self.with_intervals:
            ends = ends.intersect(Interval(*(end.flatten()[index] for end in box)))
        return _with_ends(box, index, ends)

    def _store(self, name: str, box: Interval) -> None:
        width = (box.upper - box.lower).detach().flatten(1)
        self.overflowed = self.overflowed | ~width.sum(1).isfinite()
        if (self.overflowed.any() | (width.amin() < 0)).item():
            box = _unbounded_where(self.overflowed, box)
            refuse_crossed(name, box, box.lower.abs() + box.upper.abs())
            if not self.only_relus:
                box = Interval(torch.minimum(*box), torch.maximum(*box))
        self.boxes[name] = box
        if name in self.method.given:
            self.independent.discard(name)
            self.tight.discard(name)
        if name not in self.tight or self.method.all_boxes:
            self.screens[name] = box_support(*box)
        self.rounding.cover(name, *box)

    def _ends(self, name: str) -> Interval | None:
        """A screen end by end, where it is known so. A ReLU has no use for that precision."""
        return None if self.only_relus else self.screens[name].ends


def _completed(given: Interval | None, own: Interval) -> Interval:
    """A supplied box takes the ends that it lacks from the dual's own."""
    if given is None:
        return own
    return Interval(
        given.lower.where(given.lower > -math.inf, own.lower),
        given.upper.where(given.upper < math.inf, own.upper),
    )


def _with_ends(box: Interval, index: Tensor, ends: Interval) -> Interval:
    flat = (old.flatten().index_copy(0, index, new) for old, new in zip(box, ends, strict=True))
    return Interval(*(end.view(box.lower.shape) for end in flat))


def _unbounded_where(examples: Tensor, box: Interval) -> Interval:
    """Nothing that follows an overflow can be trusted, not even its sign."""
    mask = examples.reshape(-1, *[1] * (box.lower.dim() - 1))
    return Interval(box.lower.masked_fill(mask, -math.inf), box.upper.masked_fill(mask, math.inf))
