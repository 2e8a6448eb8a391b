"""Optimise the boxes, first layer to last, and then the objectives."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget, slices
from fastdual.dual.objective import Parameters
from fastdual.dual.problem import Problem
from fastdual.dual.results import Convergence, join
from fastdual.dual.rounding import Outward
from fastdual.graph.errors import TooManyUnstableError
from fastdual.graph.interval import Interval, room_near_zero
from fastdual.graph.tensors import one_hot
from fastdual.layers.relu import Relu
from fastdual.optimize.condensed.condenser import Condenser, Neurons, unstable
from fastdual.optimize.condensed.lp import Rows
from fastdual.optimize.effort import Allowance
from fastdual.optimize.settings import Optimizer
from fastdual.optimize.solve import Progress, solve

MAX_UNSTABLE = 5000
# On a CPU, the bytes of the matrices and iterates that one step passes over.
CACHE_BYTES = 24 << 20
COPIES_PER_ROW = 6
# Setting up and evaluating hold this many times more, much of it in float64.
PEAK_FACTOR = 8


def _relus_of(network: DualNetwork) -> list[Relu]:
    return [layer for layer in network.nonlinear.values() if isinstance(layer, Relu)]


def similar_examples(
    network: DualNetwork, rows: int, with_boxes: bool, budget: Budget
) -> list[Tensor]:
    """Groups of examples with about as many unstable neurons, each small enough to run at once."""
    like = network.like
    layers = [unstable(network.boxes[relu.node.inputs[0]]).sum(1) for relu in _relus_of(network)]
    counts = torch.stack([like.new_zeros(len(like), dtype=torch.long), *layers])
    totals, order = counts.sum(0).sort(descending=True, stable=True)
    if totals[0] > MAX_UNSTABLE:
        raise TooManyUnstableError(
            f"an example has {int(totals[0]):,} unstable neurons and the optimiser takes "
            f"{MAX_UNSTABLE:,}; use a smaller eps or a fixed policy"
        )
    inputs = sum(support.centre[0].numel() for support in network.supports.values())
    # The first layer's box needs no steps, and each later one has two rows for each neuron.
    box_rows = 2 * counts[2:].amax(0) if with_boxes and len(counts) > 2 else counts[0]
    most = box_rows[order].clamp(min=rows)
    sizes = (4 * (inputs + 2 * totals) * (totals + COPIES_PER_ROW * most)).tolist()
    groups, start = [], 0
    while start < len(order):
        groups.append(order[start : (start := start + max(1, _room(budget) // sizes[start]))])
    return groups


def _room(budget: Budget) -> int:
    room = int(budget.memory) // PEAK_FACTOR
    return min(room, CACHE_BYTES) if budget.like.is_cpu else room


class Run:
    """One group of examples."""

    def __init__(self, network: DualNetwork, budget: Budget, for_boxes: Allowance | None) -> None:
        """Condense the network and, given an allowance, optimise each box on the way."""
        self.network, self.budget = network, budget
        self.condenser = Condenser(network, budget, with_inner=for_boxes is not None)
        self.boxes = dict(network.boxes)
        relus = _relus_of(network)
        for relu in relus:
            source = network.graph.nodes[relu.node.inputs[0]]
            candidates = Neurons.where(unstable(self.boxes[source.name]))
            rows, inner = self.condenser.rows_of(source, candidates), None
            if for_boxes is not None:
                inner = self._tighten(
                    source.name, candidates, rows, for_boxes.times(1 / len(relus))
                )
            self.condenser.add_relu(relu.node, self.boxes[source.name], candidates, rows, inner)

    def _tighten(self, name: str, neurons: Neurons, rows: Rows, allowance: Allowance) -> Interval:
        """Improve a layer's box. Returns values that the neurons attain, as their inner box."""
        lp, old, (examples, count) = self.condenser.lp, self.boxes[name], neurons.index.shape
        known = neurons.read_box(old)
        # Before the first ReLU the dual's boxes are exact, so they are their own inner boxes.
        if count == 0 or not lp.blocks:
            allowance.forgo(examples)
            return known
        crown, parts = (lp.box.upper > -lp.box.lower).to(rows.t.dtype), []
        for chunk, deadline in allowance.deadlines(examples, self._row_chunks(count, 2)):
            c = Rows(*(part[:, chunk] for part in rows)).both_signs()
            nu = lp.backward_pass(c, crown)[0]
            best = solve(lp, c, nu, allowance.settings, deadline, _stable)
            if isinstance(self.network.rounding, Outward):
                alpha, beta = lp.parameters(c, best.nu)
                proved = self._outward_ends(name, neurons.index[:, chunk], alpha, beta)
            else:
                proved = best.lower - room_near_zero(
                    best.lower, known.radius[:, chunk].repeat(1, 2)
                )
            parts.append(torch.stack([*proved.chunk(2, 1), *best.inner.chunk(2, 1)]))
        lower, negated_upper, least, negated_most = torch.cat(parts, 2)
        lower, upper = lower.maximum(known.lower), (-negated_upper).minimum(known.upper)
        self.boxes[name] = Interval(
            neurons.write(old.lower[:, None], lower[:, None])[:, 0],
            neurons.write(old.upper[:, None], upper[:, None])[:, 0],
        )
        return Interval(least, -negated_most)

    def _outward_ends(self, name: str, neurons: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        """Bounds on each neuron's z and then its −z, by the dual network with these parameters.

        The condensed LP has been rounded in ways that nothing accounts for, so it only gives hints.
        """
        graph, node = replace(self.network.graph, output=name), self.network.graph.nodes[name]
        earlier = {
            key: layer
            for key, layer in self.network.layers.items()
            if key in self.condenser.neurons or key not in self.network.nonlinear
        }
        network = replace(self.network, graph=graph, layers=earlier, boxes=self.boxes)
        both = torch.cat([neurons, neurons], 1)
        signs = torch.cat([torch.ones_like(neurons), -torch.ones_like(neurons)], 1)
        widest = max(one.size for one in graph.nodes.values())
        parts = []
        for rows in slices(both.shape[1], max(1, self.budget.rows(widest) // len(both))):
            c = one_hot(both[:, rows], node.size, network.like) * signs[:, rows, None]
            own = self._by_layer(alpha[:, rows], beta[:, rows])
            parts.append(network.run(c, own.alpha, own.beta, {}).objective)
        return torch.cat(parts, 1).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _by_layer(self, alpha: Tensor, beta: Tensor) -> Parameters:
        """α and β over the unstable neurons, as the dual network takes them."""
        # An example that overflowed has neither, and must not spoil a warm start for the others.
        alpha, beta = alpha.nan_to_num(0, 0, 0), beta.nan_to_num(0, 0, 0)
        by_box: dict[str, Tensor] = {}
        for relu, own in self.condenser.scatter(beta).items():
            box = self.network.graph.nodes[relu].inputs[0]
            by_box[box] = by_box[box] + own if box in by_box else own
        return Parameters(self.condenser.scatter(alpha), by_box)

    def objectives(
        self, problem: Problem, sign: int, start: Parameters, allowance: Allowance
    ) -> tuple[Parameters, Convergence]:
        """Maximise J for each row of sign·C."""
        parameters, histories, chunks = [], [], self._row_chunks(problem.objectives, 1)
        for rows, deadline in allowance.deadlines(len(problem.like), chunks):
            c, first = sign * problem.rows(rows), start.pick(slice(None), rows)
            found, history = self._maximise(c, first, allowance.settings, deadline)
            parameters.append(found)
            histories.append(history)
        return join(parameters, axis=1), join(histories, axis=1)

    def _maximise(
        self, c: Tensor, start: Parameters, settings: Optimizer, deadline: float
    ) -> tuple[Parameters, Convergence]:
        condenser, graph, count = self.condenser, self.network.graph, c.shape[1]
        lp, rows = condenser.lp, condenser.express(graph.nodes[graph.output], c)
        source = {name: graph.nodes[name].inputs[0] for name in condenser.neurons}
        # Where two ReLUs read one layer, its β goes to the first.
        first = {box: name for name, box in reversed(source.items())}
        beta = condenser.gather({first[k]: b for k, b in start.beta.items() if k in first}, count)
        nu = lp.backward_pass(rows, condenser.gather(start.alpha, count), beta)[0]

        def decided(best: Progress) -> Tensor:
            refuted = ((best.upper if lp.inner is None else best.inner) <= 0).any(1, keepdim=True)
            return (refuted | (best.lower > 0)) & settings.decide

        best = solve(lp, rows, nu, settings, deadline, decided)
        steps, lower, upper = zip(*best.history, strict=True)
        # The condensed LP says nothing about an example whose boxes have overflowed.
        broken = self.network.overflowed
        return self._by_layer(*lp.parameters(rows, best.nu)), Convergence(
            torch.tensor(steps, device=c.device),
            torch.stack(lower).masked_fill(broken, -math.inf),
            torch.stack(upper).masked_fill(broken, math.inf),
            None if lp.inner is None else best.inner.masked_fill(broken, math.inf),
        )

    def _row_chunks(self, count: int, rows_each: int) -> list[slice]:
        """Groups are sized to fit, so this splits only the rows of one very large example."""
        lp = self.condenser.lp
        each = 4 * COPIES_PER_ROW * rows_each * (lp.region.size + 2 * lp.neurons)
        return slices(count, max(1, _room(self.budget) // each))


def _stable(best: Progress) -> Tensor:
    """Rows are each neuron's min z, then its min −z. One proved stable needs neither any more."""
    proved = best.lower >= 0
    return proved | proved.roll(proved.shape[1] // 2, 1)
