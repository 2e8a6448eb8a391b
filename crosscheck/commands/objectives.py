"""What `check` and `alpha` work on: the margins of a data set, or the conditions of a query."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastdual
from crosscheck.commands.query_claim import complication
from crosscheck.commands.query_network import load_model
from crosscheck.commands.request import QueryRequest, Request
from crosscheck.common.devices import graph_on, usable_device
from crosscheck.common.layer_files import layer_notes
from crosscheck.common.limits import MAX_CLASSES
from crosscheck.data.datasets import selection
from crosscheck.decide.composition import Nodes
from crosscheck.decide.goal import Goal
from crosscheck.decide.query import query_goal
from crosscheck.vnnlib import Region, read_query
from fastdual.graph import logits_of, one_hot


@dataclass(frozen=True)
class Objectives:
    """An example is safe if each of its cases has a positive row of c·graph."""

    goal: Goal
    graph: fastdual.Graph  # the goal's, which for a query is followed by its conditions
    c: Tensor
    indices: list[int]
    notes: tuple[str, ...]
    what: str
    labels: Tensor | None = None
    boxes: tuple[Region, ...] = ()

    @property
    def region(self) -> fastdual.regions.Region:
        return self.goal.region

    def by_case(self, example: int, rows: NDArray) -> NDArray:
        """From a value for each row of c, that of each case."""
        if not self.boxes:
            return rows
        return np.array([np.max(rows[list(case)]) for case in self.boxes[example].cases])


def load_objectives(request: Request | QueryRequest, most: int | None = None) -> Objectives:
    """On the request's device. `most` limits a data set's examples if none were selected."""
    device = usable_device(request.device)
    if isinstance(request, QueryRequest):
        return _of_query(request, device)
    task = request.load(most)
    graph, labels = logits_of(graph_on(task.graph, device)), task.labels.to(device)
    ball = replace(task.ball, x=task.ball.x.to(device))
    c = fastdual.margins(labels, graph.output_size).double()
    what = f"{request.network.name}: the margins of {len(c)} example(s)"
    goal = Goal.of_rows(graph, ball, c)
    return Objectives(goal, graph, c, task.indices, task.notes, what, labels)


def _of_query(request: QueryRequest, device: torch.device) -> Objectives:
    """Each box of the query is an example. One with fewer rows than another repeats its last."""
    query = read_query(request.query, request.as_real)
    if what := complication(query):
        raise ValueError(f"{request.query} has {what}; only dualcheck verify takes that")
    network = graph_on(load_model([request.network], query), device)
    if not query.regions:
        raise ValueError(f"{request.query}: no input satisfies its bounds; mend them")
    indices = selection(request.select, len(query.regions)).tolist()
    boxes = tuple(query.regions[index] for index in indices)
    stacked = np.concatenate([np.column_stack([box.rows, box.offsets]) for box in boxes])
    distinct, numbers = np.unique(stacked, axis=0, return_inverse=True)
    if len(distinct) > MAX_CLASSES:
        raise ValueError(f"{request.query} has more than {MAX_CLASSES} conditions; use --select")
    counts = np.array([len(box.rows) for box in boxes])[:, None]
    chosen = counts.cumsum(0) - counts + np.minimum(np.arange(counts.max()), counts - 1)
    goal = query_goal(network, boxes, device)
    c = one_hot(torch.tensor(numbers.ravel()[chosen], device=device), len(distinct), goal.rows)
    conditions = c.new_tensor(distinct)
    graph = _with_conditions(goal.graph, conditions[:, :-1], conditions[:, -1])
    what = f"{request.network.name}: the conditions of {request.query.name}, in {len(c)} box(es)"
    return Objectives(goal, graph, c, indices, layer_notes(network), what, boxes=boxes)


def _with_conditions(graph: fastdual.Graph, rows: Tensor, offsets: Tensor) -> fastdual.Graph:
    """The graph, followed by rows·output + offsets."""
    nodes = Nodes(graph.nodes)
    name = nodes.linear(nodes.flat(graph.output, "conditions input"), rows, offsets, "conditions")

    def original(x: Tensor) -> Tensor:
        y = graph.original(x).reshape(len(x), -1)
        return y @ rows.T.to(y) + offsets.to(y)

    return replace(graph, nodes=nodes, output=name, original=original)
