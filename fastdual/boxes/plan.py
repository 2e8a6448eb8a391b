"""The plan of a sweep, as data: for each node its screen, its box and its backward rows.

A screen is a cheap enclosure that goes forward through the graph. A box starts as one, and rows
then tighten it to the dual's own box. The plan holds no tensor and reads no weight's value.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce

import torch
from torch import Tensor

from fastdual.boxes.screen import dense_chain
from fastdual.dual.backward import boxes_of
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.graph.interval import Interval
from fastdual.layers import Affine, Elementwise, Entrywise, Layer, Nonlinear, Planar
from fastdual.layers.base import Weighted


@dataclass(frozen=True)
class BoxMethod:
    """What the caller asks of the boxes."""

    policy: Policy | None  # None: intervals alone
    given: Mapping[str, Interval]
    all_boxes: bool = False
    with_intervals: bool = False
    hidden: bool = False  # the caller sees no box

    @property
    def hides_stable_boxes(self) -> bool:
        """Whether a stable neuron's box needs no gradient. A user's rule may read any box."""
        return self.hidden and not (self.policy and self.policy.runs_users_code)

    def __getitem__(self, examples: slice | Tensor) -> BoxMethod:
        policy = None if self.policy is None else self.policy[examples]
        if policy is self.policy and not self.given:
            return self
        return replace(self, policy=policy, given=boxes_of(self.given, examples))


class Screen(Enum):
    RADIUS = auto()  # a centre through W, and a radius through |W|
    ENDS = (
        auto()
    )  # each end on its own where the layer can, since centre ± radius loses a small one
    IMAGE = auto()  # a nonlinearity's range over its box, as in IBP (Gowal et al. 2018)
    LINES = auto()  # the range of its two lines, which encloses the dual's own box


class Rows(Enum):
    UNTIL_STABLE = auto()  # the end that faces 0, and the other only where that is not enough
    RELAXED = auto()  # both ends, where an entrywise reader is not affine on the screen
    VARYING = auto()  # both ends, where the screen is more than a point
    ALL = auto()


@dataclass(frozen=True)
class NodePlan:
    screen: Screen | None = None  # None for an input, and once the last box is found
    box: Screen | None = None  # what its box starts as; None if it gets none, or only a given one
    rows: Rows | None = None
    readers: tuple[str, ...] = ()  # the nonlinear layers that read it
    # Its box does not replace its screen, which is as tight already, or which no layer reads.
    keeps_screen: bool = False
    # Outward, an interval grows by a share of the bias, so only a zero bias lets it end at 0.
    widened_by_bias: bool = False
    last_to_read: tuple[str, ...] = ()  # the layers whose screens can go once it is done


@dataclass(frozen=True, eq=False)
class BoxPlan:
    nodes: Mapping[str, NodePlan]
    cuts_to_screens: bool  # the screens are intervals, which can beat a row
    keeps_small_ends: bool  # rounding matters at every end of a box, and not only near 0
    dense_chain: tuple[str, ...]  # the nodes that get the second screen
    # Nothing in the sweep minds a box that has overflowed, so one look at the end is enough.
    checks_once: bool
    until_stable: bool  # a box need be the dual's own only where its neuron is unstable

    @staticmethod
    def of(problem: Problem, method: BoxMethod) -> BoxPlan:
        """It is made once for each graph and kind of call."""
        whole = frozenset(k for k, box in method.given.items() if box.size.isfinite().all())
        key = (
            BoxPlan,
            tuple(map(type, problem.layers.values())),
            tuple(support.box_radius is None for support in problem.supports.values()),
            (problem.outward, problem.like.is_cpu, frozenset(method.given), whole),
            (method.all_boxes, method.with_intervals, method.policy is None),
            method.policy is not None and isinstance(method.policy.rule, str),
        )
        # A user's layer may answer by its weights, and so differently on each call.
        if not all(layer.is_built_in for layer in problem.layers.values()):
            return BoxPlan._make(problem, method, whole)
        return problem.graph.planned(key, lambda: BoxPlan._make(problem, method, whole))

    @staticmethod
    def _make(problem: Problem, method: BoxMethod, whole: frozenset[str]) -> BoxPlan:
        """`whole` names the given boxes that lack no end."""
        graph, layers, given = problem.graph, problem.layers, method.given
        # Among the built-in ops, only the ReLU needs no intervals.
        curved = any(isinstance(j, Nonlinear) and j.needs_intervals for j in layers.values())
        intervals = curved or method.with_intervals or method.policy is None
        until_stable = not (intervals or method.all_boxes) and all(
            layer.bends_only_at_zero for layer in layers.values() if isinstance(layer, Entrywise)
        )
        readers = {
            name: tuple(j for j in consumers if isinstance(layers[j], Nonlinear))
            for name, consumers in graph.consumers.items()
        }
        needed, derived, imaged = _needed_boxes(layers, readers, curved)
        missing = set(graph.nodes) if method.all_boxes else {*needed, *given}
        missing -= whole
        affine_screen = Screen.ENDS if curved else Screen.RADIUS
        nonlinear_screen = Screen.IMAGE if intervals else Screen.LINES

        def rows_of(name: str, layer: Layer) -> Rows | None:
            too_many = isinstance(layer, Affine) and layer.too_many_for_rows and layer.is_built_in
            if name in derived and (too_many or not method.all_boxes):
                return None
            if method.all_boxes or name in given:
                return Rows.ALL
            if any(
                isinstance(j, Nonlinear) and j.reads_screen for j in map(layers.get, readers[name])
            ):
                return None
            if name in imaged or not all(isinstance(layers[j], Entrywise) for j in readers[name]):
                return Rows.VARYING
            return Rows.UNTIL_STABLE if until_stable else Rows.RELAXED

        # Where a screen is the dual's own box, and where the node's entries vary independently.
        exact = set(graph.inputs)
        independent = {name for name, s in problem.supports.items() if s.box_radius is not None}
        last_reader = {j: name for name, node in graph.nodes.items() for j in node.inputs}
        nodes = {}
        for name, node in graph.nodes.items():
            layer, screen, box, rows = layers.get(name), None, None, None
            if missing and layer:
                screen = affine_screen if isinstance(layer, Affine) else nonlinear_screen
            if isinstance(layer, Affine) and len(node.inputs) == 1:
                (source,) = node.inputs
                if source in (exact if layer.one_to_one else independent):
                    exact.add(name)
                if layer.one_to_one and source in independent:
                    independent.add(name)
            if name in missing:
                missing.remove(name)
                box = affine_screen
                if isinstance(layer, Entrywise) and name not in needed:
                    box = Screen.IMAGE  # it is only shown, and no row could improve on it
                elif layer and method.policy and name not in exact:
                    rows = rows_of(name, layer)
            if rows is Rows.ALL:
                exact.add(name)
            if name in given:
                exact.discard(name)
                independent.discard(name)
            unread = len(readers[name]) == len(graph.consumers[name])
            keeps_screen = (name in exact and not method.all_boxes) or (
                unread and layer is not None
            )
            biased = problem.outward and isinstance(layer, Weighted) and "bias" in node.weights
            spent = tuple(j for j in node.inputs if last_reader[j] == name and j in layers)
            nodes[name] = NodePlan(screen, box, rows, readers[name], keeps_screen, biased, spent)
        chain = dense_chain(graph, layers, problem.supports) if until_stable else ()
        named = method.policy is None or isinstance(method.policy.rule, str)
        rectifiers = all(
            layer.is_plain_rectifier if isinstance(layer, Entrywise) else isinstance(layer, Affine)
            for layer in layers.values()
        )
        return BoxPlan(
            nodes, intervals, curved, chain, named and rectifiers and not given, until_stable
        )

    def needs_rows(self, name: str, box: Interval, layers: Mapping[str, Layer]) -> Tensor:
        """The neurons for which a tighter box than this one would gain something."""
        plan = self.nodes[name]
        if plan.rows in (None, Rows.ALL):
            return torch.full_like(box.lower, plan.rows is Rows.ALL, dtype=torch.bool)
        if plan.rows is Rows.VARYING:
            return box.lower != box.upper
        return self.relaxed(name, box, layers)

    def relaxed(self, name: str, box: Interval, layers: Mapping[str, Layer]) -> Tensor:
        """The neurons on whose box some reader is not affine."""
        masks = (
            layer.is_relaxed(*box) if isinstance(layer, Entrywise) else box.lower != box.upper
            for layer in (layers[j] for j in self.nodes[name].readers)
        )
        return reduce(torch.logical_or, masks)


def _needed_boxes(
    layers: Mapping[str, Layer], readers: Mapping[str, tuple[str, ...]], curved: bool
) -> tuple[set[str], set[str], set[str]]:
    """The nodes that need a box; those whose box is an image of others; and those others."""
    needed = {name for name, own in readers.items() if own}
    derived: set[str] = set()
    imaged: set[str] = set()
    for name, layer in reversed(list(layers.items())) if curved else ():
        if name in needed and (sources := _image_sources(name, layers)):
            derived.add(name)
            imaged.update(sources)
            needed.update(sources)
        elif name not in needed and isinstance(layer, Nonlinear) and layer.needs_output_box:
            derived.add(name)
    return needed | derived, derived, imaged


def _image_sources(name: str, layers: Mapping[str, Layer]) -> tuple[str, ...]:
    """The nodes whose boxes give this one's as well as its own rows would, if there are any."""
    layer, repeated = layers.get(name), False
    if isinstance(layer, Affine) and layer.too_many_for_rows:
        return layer.node.inputs
    while isinstance(layer, Affine) and (layer.one_to_one or layer.repeats_entries):
        repeated |= layer.repeats_entries
        name = layer.node.inputs[0]
        layer = layers.get(name)
    if isinstance(layer, Elementwise | Planar):
        return layer.node.inputs
    return (name,) if repeated else ()
