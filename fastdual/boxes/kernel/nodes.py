"""A ReLU network and its `BoxPlan`, as the tables that `sweep.h` reads.

Its structures are written here as runs of 64-bit integers.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.kernel import native
from fastdual.boxes.kernel.plan import as_map, plan_rows
from fastdual.boxes.plan import BoxPlan, Rows
from fastdual.boxes.relaxations import CentredLines
from fastdual.boxes.rows.dense import rows_are_shared
from fastdual.dual.problem import Problem
from fastdual.dual.rounding import Rounding
from fastdual.graph.node import Node
from fastdual.layers import Entrywise
from fastdual.layers.forms import Axis, Dense, Diagonal, Filter

NO_PRODUCT, NO_ROWS = (0,) * 15, (-1,) + (0,) * 7
OBJECTIVES = "<objectives>"  # the name of C, as one more dense layer


class NodeKind(IntEnum):
    INPUT = 0
    DIAGONAL = 1
    PRODUCT = 2
    RECTIFIER = 3


class NodeTables:
    """It holds no weight, so a graph keeps it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.nodes, self.objective_rows = array("q"), array("q")
        self.steps: dict[str, NodeKind] = {}
        self.work = 0  # the multiply-adds of one forward pass
        self.narrowing = 1.0  # the widest dense layer's outputs, over the network's inputs
        self._numbers = {name: i for i, name in enumerate(names)}
        self._held: list[object] = []  # the kernel has only their addresses

    @staticmethod
    def of(problem: Problem, plan: BoxPlan) -> NodeTables | None:
        """None if a layer, or what the plan asks for, is not known to the kernel."""
        rows = {own.rows for own in plan.nodes.values()}
        if not plan.until_stable or rows - {None, Rows.UNTIL_STABLE}:
            return None
        network, tables = _with_objectives(problem), NodeTables(list(plan.nodes))
        if not all(tables._add(network, plan, name) for name in plan.nodes):
            return None
        if (objective_rows := tables._rows(network, OBJECTIVES)) is None:
            return None
        tables.objective_rows.extend((tables._numbers[problem.graph.output], *objective_rows[1:]))
        return tables

    def _add(self, network: CentredNetwork, plan: BoxPlan, name: str) -> bool:
        node, own, step = network.graph.nodes[name], plan.nodes[name], _step(network, name)
        rows = self._rows(network, name) if own.rows else NO_ROWS
        if step is None or rows is None:
            return False
        self.steps[name] = step
        product = _product(network, name) if step is NodeKind.PRODUCT else NO_PRODUCT
        if step is NodeKind.PRODUCT:
            self.work += node.size * network.layers[name].fan[0]
        self.work += node.size
        if isinstance(network.forms[name], Dense):
            inputs = sum(map(math.prod, network.graph.input_shapes))
            self.narrowing = max(self.narrowing, node.size / inputs)
        self.nodes.extend((step, node.size, bool(own.box), own.keeps_screen))
        self.nodes.extend((self._listed(node.inputs), len(node.inputs), *product, *rows))
        return True

    def _rows(self, network: CentredNetwork, name: str) -> tuple[int, ...] | None:
        target, _ = network.source_of_rows(name)
        if (plan := plan_rows(network, target)) is None:
            return None
        self._held.append(layout := native.Layout(plan))
        return (
            *(
                self._numbers.get(target, -1),
                name != OBJECTIVES and rows_are_shared(network, target),
            ),
            *(layout.stages.buffer_info()[0], self._listed([stage.node for stage in plan.stages])),
            *(layout.edges.buffer_info()[0], self._listed([edge.node for edge in plan.edges])),
            *(len(plan.stages), len(plan.edges)),
        )

    def _listed(self, names: Sequence[str | None]) -> int:
        """The address of these nodes' numbers."""
        numbers = array("q", [self._numbers.get(name or "", -1) for name in names])
        self._held.append(numbers)
        return numbers.buffer_info()[0]


def _with_objectives(problem: Problem) -> CentredNetwork:
    """A network for plans alone: those ask which layers have lines, but not for their values."""
    graph, like = problem.graph, problem.like
    output = graph.nodes[graph.output]
    last = Node(OBJECTIVES, OBJECTIVES, (1,), (output.name,), (output.shape,))
    graph = replace(graph, nodes={**graph.nodes, OBJECTIVES: last})
    network = CentredNetwork(graph, problem.layers, problem.supports, Rounding.plain(like))
    network.forms[OBJECTIVES] = Dense(like)
    for name, layer in problem.layers.items():
        if isinstance(layer, Entrywise):
            network.lines[name] = CentredLines(like, None, like)
    return network


def _step(network: CentredNetwork, name: str) -> NodeKind | None:
    form = network.forms[name]
    if name in network.supports:
        return NodeKind.INPUT
    if name in network.lines:
        return NodeKind.RECTIFIER
    if isinstance(form, Filter):
        return None if form.transposed or len(form.axes) > 2 else NodeKind.PRODUCT
    if isinstance(form, Diagonal):
        return NodeKind.DIAGONAL
    return NodeKind.PRODUCT if isinstance(form, Dense) else None


def _product(network: CentredNetwork, name: str) -> tuple[int, ...]:
    node, form = network.graph.nodes[name], network.forms[name]
    if not isinstance(form, Filter):
        return (math.prod(node.input_shapes[0]), 1, 1, node.size, 1, 1, 1, *Axis(), *Axis())
    down, across = (Axis(), *form.axes)[-2:]
    before, after = (as_map(shape, len(form.axes)) for shape in (*node.input_shapes, node.shape))
    return (*before, *after, form.groups, *down, *across)
