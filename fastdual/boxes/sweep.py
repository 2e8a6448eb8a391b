"""The intermediate boxes, found in one sweep from the inputs (Wong & Kolter 2018).

It carries out a `BoxPlan`. A screen encloses the box that the dual would give, so a neuron that
the screen shows to be stable is stable, and needs no backward row.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.exact_zeros import ExactZeros
from fastdual.boxes.forward.choice import Direction
from fastdual.boxes.kernel.sweep import swept_by_kernel
from fastdual.boxes.plan import BoxMethod, BoxPlan, NodePlan, Rows, Screen
from fastdual.boxes.rows.ends import BoxRows
from fastdual.boxes.screen import DenseScreen
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds
from fastdual.dual.rounding import Outward, Rounding
from fastdual.dual.rules import resolved
from fastdual.graph.interval import Interval, mark_empty
from fastdual.graph.tensors import may_hold_any
from fastdual.layers import Affine, Lines
from fastdual.layers.forms import Antisymmetric
from fastdual.layers.nonlinear import Family, FusedStep, Nonlinear, Planes, Relaxation
from fastdual.regions.support import BoxSupport, box_support


def sweep(
    problem: Problem, method: BoxMethod, budget: Budget, plan: BoxPlan, sides: int
) -> DualNetwork | Bounds:
    """The dual network over its boxes. The kernel may go on to C's rows, on this many `sides`."""
    by_kernel = swept_by_kernel(problem, method.policy, plan, budget, sides)
    return by_kernel or BoxSweep(problem, method, budget, plan).run()


class BoxSweep:
    """Holds one chunk of examples while its boxes are found. All chunks can share one plan."""

    def __init__(
        self, problem: Problem, method: BoxMethod, budget: Budget, plan: BoxPlan | None = None
    ) -> None:
        graph, layers, supports = problem.graph, problem.layers, problem.supports
        self.graph, self.layers, self.method, self.budget = graph, layers, method, budget
        self.problem, self.plan = problem, plan or BoxPlan.of(problem, method)
        self.supports, self.rounding = supports, Rounding.plain(problem.like)
        if problem.outward:
            self.rounding = Outward.start(graph, layers, supports)
        self.centred = CentredNetwork(graph, layers, supports, self.rounding)
        self.second_screen = DenseScreen(self.centred, self.plan.dense_chain, budget)
        self.screens = {name: support.enclosure() for name, support in supports.items()}
        self.input_radii = [screen.radius for screen in self.screens.values()]
        self.boxes: dict[str, Interval] = {}
        self.zeros = ExactZeros(graph, layers, self.rounding, self.screens, self.boxes)
        self.direction = Direction(self.centred, self.boxes, budget)
        # J's pass reuses these, unless one example is so large that they are better made again.
        self.families: dict[str, Family] = {}
        self.keeps_families = budget.holds_an_example(graph)
        self.overflowed: Tensor | None = None  # (batch,), once any example has
        self.empty = None
        if problem.may_be_empty:
            self.empty = problem.like.new_zeros(len(problem.like), dtype=torch.bool)

    def run(self) -> DualNetwork:
        """The dual network over the boxes that the plan finds, and the given ones."""
        return self._run(self.plan.nodes)

    def over_given(self) -> DualNetwork:
        return self._run(dict.fromkeys(self.graph.nodes, NodePlan()))

    def _run(self, plans: Mapping[str, NodePlan]) -> DualNetwork:
        budget, done = self.budget, 0
        total = sum(1 for plan in plans.values() if plan.rows)
        for name, plan in plans.items():
            if plan.rows:
                budget, done = self.budget.during(done, done + 1, total), done + 1
                budget.meter.show(0)
            layer, box = self.layers.get(name), self.method.given.get(name)
            if layer:
                self.rounding.add(layer, self.boxes)
            if plan.screen and isinstance(layer, Affine):
                self._advance_affine(layer, plan.screen)
            elif plan.screen and isinstance(layer, Nonlinear):
                self._advance_nonlinear(layer, plan.screen)
            if plan.box:
                box = _completed(box, self._find_box(name, budget))
            if box is not None:
                self._store(name, box if self.plan.checks_once else self._checked(name, box))
            for source in plan.last_to_read:
                self.screens.pop(source, None)
        if self.plan.checks_once and not _are_regular(list(self.boxes.values())):
            self.boxes.update({name: self._checked(name, box) for name, box in self.boxes.items()})
            self.families.clear()
        parts = self.graph, self.layers, self.supports, self.boxes, self.rounding, self.empty
        return DualNetwork(*parts, _families=self.families)

    def _boxes_before(self, layer: Nonlinear) -> list[Interval]:
        return [self.boxes[source] for source in layer.node.inputs]

    def _advance_affine(self, layer: Affine, screen: Screen) -> None:
        name, sources = layer.node.name, layer.node.inputs
        boxes = [box for j in sources if (box := self.screens[j].ends) is not None]
        by_ends = screen is Screen.ENDS and len(boxes) == len(sources)
        if by_ends and (ends := self.rounding.ends(layer, boxes)) is not None:
            self._screen(name, ends)
        else:
            centres = [self.screens[j].centre for j in sources]
            radius = layer.magnitude(*(self.screens[j].radius for j in sources))
            self.screens[name] = BoxSupport(layer.forward(*centres), radius)
        if self.method.policy is None:
            return
        # While the sources' middle points are their screens' centres, one forward pass gives both.
        middle, own = self.centred.middle, self.screens[name]
        if own.ends is None and all(middle[j] is self.screens[j].centre for j in sources):
            middle[name] = own.centre
        else:
            middle[name] = layer.forward(*(middle[j] for j in sources))

    def _advance_nonlinear(self, layer: Nonlinear, screen: Screen) -> None:
        name, policy, boxes = layer.node.name, self.method.policy, self._boxes_before(layer)
        if screen is Screen.IMAGE:
            self._screen(name, self.rounding.image(layer, boxes))
        if policy is None:
            return
        planes, padding = self._relaxed(layer, policy, boxes)
        if isinstance(planes, FusedStep):
            self.centred.add_fused(planes, self.screens[name].centre)
            return
        assert isinstance(planes, Planes)
        # CROWN's planes around a product are parallel too, unless a factor is never negative.
        may_be = policy.rule == "wong-kolter" or (policy.rule == "crown" and len(boxes) > 1)
        parallel = may_be and planes.are_parallel()
        self.centred.add_planes(layer, planes, padding, boxes, parallel)
        if screen is Screen.LINES:
            assert isinstance(planes, Lines)
            lower, upper = planes.range(*boxes[0].per_row())
            if padding is not None:
                lower, upper = lower - padding, upper + padding
            self._screen(name, Interval(lower.squeeze(1), upper.squeeze(1)))

    def _relaxed(
        self, layer: Nonlinear, policy: Policy, boxes: Sequence[Interval]
    ) -> tuple[Relaxation, Tensor | None]:
        own = layer.over(*(box.per_row() for box in boxes))
        if self.keeps_families:
            self.families[layer.node.name] = own
        choice = policy.choose(self.problem, layer, own, boxes[0])
        family, alpha = resolved(choice, layer, lambda: own, boxes[0], None)
        return self.rounding.relax(layer, family, alpha, in_objective=False)

    def _screen(self, name: str, box: Interval) -> None:
        self.screens[name] = box_support(*box)
        self.rounding.cover(name, *box)

    def _find_box(self, name: str, budget: Budget) -> Interval:
        plan, screen, layer = self.plan.nodes[name], self.screens[name], self.layers.get(name)
        if plan.box is Screen.IMAGE:
            assert isinstance(layer, Nonlinear)
            return self.rounding.image(layer, self._boxes_before(layer))
        box = screen.ends if plan.box is Screen.ENDS else None
        if box is None:
            box = self.rounding.around(name, screen.centre, screen.radius)
            if not (plan.widened_by_bias and self.layers[name].weights["bias"].all()):
                box = self.zeros.restored(name, box)
        if plan.rows is Rows.UNTIL_STABLE:
            box = self._until_stable(name, box, budget)
        elif plan.rows:
            box = self._both_ends(name, box, budget)
        if isinstance(layer, Affine):
            box = layer.with_rounding(box, *(self.screens[j].centre for j in layer.node.inputs))
        return box

    def _until_stable(self, name: str, box: Interval, budget: Budget) -> Interval:
        """The dual's own box where a neuron is unstable, and elsewhere any that shows it stable."""
        # The box alone does not show whether autograd follows the rows: a supplied box, or a layer
        # whose neurons are all stable, cuts the screen off from what came before.
        tensors = box.lower, self.centred.middle[name], *self.input_radii
        recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        # Most rows only show stability. So all run without autograd, and the others again with it.
        twice = recorded and self.method.hides_stable_boxes
        with torch.no_grad() if twice else nullcontext():
            if twice:
                box = Interval(box.lower.detach(), box.upper.detach())
            if twice or not recorded:
                box = self.second_screen.cut(name, box, self.boxes)
            box, neurons, rows = self._rows_for(name, box, budget)
            if rows:
                box = _with_ends(box, *rows.until_stable(neurons, box))
        return self._both_ends(name, box, budget) if twice else box

    def _both_ends(self, name: str, box: Interval, budget: Budget) -> Interval:
        """The dual's own box on the neurons that need rows, and `box` on the others."""
        box, neurons, rows = self._rows_for(name, box, budget)
        mirrored = isinstance(self.centred.forms[name], Antisymmetric)
        if rows:
            neurons = neurons.triu(1) if mirrored else neurons
            index, ends = rows.both_ends(neurons, padded=self.plan.keeps_small_ends)
            if self.plan.cuts_to_screens:
                ends = ends.intersect(Interval(*(end.flatten()[index] for end in box)))
            box = _with_ends(box, index, ends)
        return box.intersect(Interval(-box.upper.mT, -box.lower.mT)) if mirrored else box

    def _rows_for(
        self, name: str, box: Interval, budget: Budget
    ) -> tuple[Interval, Tensor, BoxRows | None]:
        """The box, cut by the node's columns where they pay; the neurons left; and their rows."""
        neurons = self.plan.needs_rows(name, box, self.layers)
        if self.plan.nodes[name].rows in (Rows.VARYING, Rows.RELAXED):
            neurons = self.rounding.varying(name, box, neurons)
        if not may_hold_any(neurons):
            return box, neurons, None
        if forward := self.direction.forward(name, neurons, budget.meter):
            if self.plan.nodes[name].rows in (Rows.UNTIL_STABLE, Rows.RELAXED):
                middle, radius = self.centred.middle[name], forward.radius.view_as(neurons)
                radius = radius.where((middle.detach() + radius.detach()).isfinite(), math.inf)
                box = box.intersect(self.rounding.around(name, middle, radius))
                neurons = self.plan.needs_rows(name, box, self.layers)
                if not neurons.any():
                    return box, neurons, None
            forward = forward if self.direction.gives_rows(forward, neurons) else None
        rows = BoxRows(self.centred, name, self.screens[name].radius, budget, forward)
        return box, neurons, rows

    def _checked(self, name: str, box: Interval) -> Interval:
        """The box, unless it is crossed, or its example has overflowed here or before."""
        if self.overflowed is None and _are_regular([box]):
            return box
        overflowed = ~(box.upper - box.lower).detach().flatten(1).sum(1).isfinite()
        self.overflowed = overflowed if self.overflowed is None else self.overflowed | overflowed
        box = _unbounded_where(self.overflowed, box)
        self.empty = mark_empty(self.empty, name, box, box.lower.abs() + box.upper.abs())
        if not self.overflowed.any():
            self.overflowed = None
        return box.sorted() if self.plan.keeps_small_ends or self.empty is not None else box

    def _store(self, name: str, box: Interval) -> None:
        self.boxes[name] = box
        if not self.plan.nodes[name].keeps_screen:
            self.screens[name] = box_support(*box)
        self.rounding.cover(name, *box)


def _are_regular(boxes: Sequence[Interval]) -> bool:
    """Whether no box is crossed, and none has widths whose sum could overflow. It waits once."""
    if not boxes:
        return True
    widths = (box.upper.detach() - box.lower.detach() for box in boxes)
    extremes = torch.stack([end for width in widths for end in width.aminmax()]).tolist()
    most = torch.finfo(boxes[0].lower.dtype).max / max(2 * box.lower.numel() for box in boxes)
    return all(0 <= extreme <= most for extreme in extremes)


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
