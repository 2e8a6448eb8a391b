"""A batch of domains while it is optimised: its boxes, first layer to last, and its objectives.

A domain is one example's region with a box for each nonlinear layer. Bounding an end of a box and
bounding an objective are the same task, a row to minimise, and `_minimise` does both.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from fastdual.boxes.plan import BoxPlan
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget, slices
from fastdual.dual.parameters import Parameters
from fastdual.dual.problem import Problem
from fastdual.dual.results import Convergence, join
from fastdual.dual.rounding import Outward, Rounding
from fastdual.graph.dag import values_at
from fastdual.graph.interval import Interval, with_room
from fastdual.graph.tensors import one_hot
from fastdual.layers import Affine, Entrywise
from fastdual.optimize import adam
from fastdual.optimize.ascent import Ascent
from fastdual.optimize.condensed.condenser import Condenser, is_condensable
from fastdual.optimize.condensed.finisher import Finisher
from fastdual.optimize.condensed.lp import Rows
from fastdual.optimize.effort import Effort
from fastdual.optimize.groups import ascent_width, condensed_width, worth_rows
from fastdual.optimize.neurons import Neurons
from fastdual.optimize.settings import Optimizer
from fastdual.optimize.solve import Enough, Progress, solve
from fastdual.optimize.tangents import Tangents, has_table


@dataclass(frozen=True)
class _Task:
    """Rows to minimise. Each form of them is built only if a method needs it."""

    network: DualNetwork  # it ends at the node that the rows read
    c: Callable[[], Tensor]
    condensed: Callable[[], Rows]
    start: Parameters
    schedule: adam.Schedule
    enough: Enough


class Domains:
    def __init__(
        self, network: DualNetwork, plan: BoxPlan, budget: Budget, supplied: Collection[str]
    ) -> None:
        self.network, self.plan, self.budget, self.supplied = network, plan, budget, supplied
        self.condenser: Condenser | None = None
        self.tables: dict[str, Tangents] = {}

    def prepare(self, condense: bool, effort: Effort | None) -> None:
        """Walk the layers, and perhaps condense them. Given an effort, tighten each box first."""
        if condense:
            # A supplied box may cut off the points that would show how tight boxes can get.
            with_inner = effort is not None and not self.supplied
            self.condenser = Condenser(self.network, self.budget, with_inner)
        names = [name for name, node in self.plan.nodes.items() if node.readers]
        for done, name in enumerate(names):
            self.budget.meter.show(done, len(names))
            neurons = Neurons.where(worth_rows(self.network, self.plan, name))
            rows = self.condenser.rows_of(name, neurons) if self.condenser else None
            inner = None
            if effort is not None:
                inner = self._tighten(name, neurons, rows, effort.times(1 / len(names)))
            if self.condenser and rows:
                for relu in self.plan.nodes[name].readers:
                    node, box = self.network.graph.nodes[relu], self.network.boxes[name]
                    self.condenser.add_relu(node, box, neurons, rows, inner)

    def _tighten(self, name: str, neurons: Neurons, rows: Rows | None, effort: Effort) -> Interval:
        """Improve a box. Returns values that the neurons attain in the LP, where any are known."""
        old, (examples, count) = self.network.boxes[name], neurons.index.shape
        known, network = neurons.read_box(old), self.network.up_to(name)
        # Before the first nonlinearity the dual's boxes are exact.
        if not (neurons.real.any() and (network.nonlinear or self.supplied)):
            effort.forgo(examples)
            return known
        parts, settings = [], effort.settings
        for chunk, deadline in effort.deadlines(examples, self._chunks(network, count, 2)):
            # The ascent would start from the box that is known already.
            if self.condenser is None and (time.monotonic() >= deadline or not settings.steps):
                ends = torch.stack([known.lower, -known.upper])[..., chunk]
                parts.append(torch.cat([ends, ends + math.inf]))
                continue
            signed = partial(_both_signs, network, neurons.index[:, chunk])
            enough = _stable if is_condensable(self.network) else _never
            task = _Task(
                network,
                signed,
                partial(_box_rows, rows, chunk),
                Parameters({}),
                adam.FOR_BOXES,
                enough,
            )
            best, parameters = self._minimise(task, settings, deadline)
            if isinstance(network.rounding, Outward):
                proved = self._proved(network, neurons.index[:, chunk], parameters)
            else:
                radius = known.radius[:, chunk].repeat(1, 2)
                proved = -with_room(-best.lower, best.lower.clone(), radius)
            parts.append(torch.stack([*proved.chunk(2, 1), *best.ceiling.chunk(2, 1)]))
        lower, negated_upper, least, negated_most = torch.cat(parts, 2)
        box = neurons.write_box(old, Interval(lower, -negated_upper))
        if isinstance(layer := network.layers.get(name), Affine) and self.condenser is None:
            box = layer.with_rounding(box, *(self._centres[j] for j in layer.node.inputs))
        box = box.intersect(old)
        self.network = self.network.with_box(name, box)
        return Interval(least, -negated_most)

    @cached_property
    def _centres(self) -> dict[str, Tensor]:
        centres = {name: support.centre for name, support in self.network.supports.items()}
        return values_at(centres, self.network.layers)

    def _proved(
        self, network: DualNetwork, neurons: Tensor, parameters: Callable[[slice], Parameters]
    ) -> Tensor:
        """The methods round in ways that nothing accounts for, so the dual network runs again."""
        widest = max(node.size for node in network.graph.nodes.values())
        parts = []
        for rows in slices(2 * neurons.shape[1], max(1, self.budget.rows(widest) // len(neurons))):
            c = _both_signs(network, neurons, rows)
            parts.append(network.run(c, parameters(rows)).objective)
        return torch.cat(parts, 1).nan_to_num(-math.inf, -math.inf, -math.inf)

    def objectives(
        self, problem: Problem, sign: int, start: Parameters, known: Interval, effort: Effort
    ) -> tuple[Parameters, Convergence]:
        """Maximise J for each row of sign·C, given what `start` has shown of C·output."""
        # A J above the limit shows that its domain is empty.
        floor, limit = known if sign > 0 else (-known.upper, -known.lower)
        found, histories = [], []
        network, settings = self.network, effort.settings
        layers = network.nonlinear.values()
        curves = all(isinstance(j, Entrywise) and j.has_free_tangents for j in layers)
        schedule = adam.FOR_CURVES if curves and not self.supplied else adam.THOROUGH
        chunks = self._chunks(network, problem.objectives, 1)
        for rows, deadline in effort.deadlines(len(problem.like), chunks):
            c, first = sign * problem.rows(rows), start.pick(slice(None), rows)
            enough = partial(self._decided, settings.decide, limit[:, rows])
            condensed = partial(self._condensed, c)
            task = _Task(network, c.detach, condensed, first, schedule, enough)
            best, parameters = self._minimise(task, settings, deadline)
            own = parameters(slice(None))
            if self.condenser is None and (best.lower < floor[:, rows]).any():
                own = self._or_start(own, task, floor[:, rows], settings)
            found.append(self._with_every_beta(own, first, c))
            histories.append(_convergence(best, network.overflowed))
        return join(found, axis=1), join(histories, axis=1)

    def _or_start(
        self, found: Parameters, task: _Task, floor: Tensor, settings: Optimizer
    ) -> Parameters:
        """A table underrates lines between its entries, so an ascent can leave a better start."""
        worse = task.network.run(task.c(), found).objective < floor
        if not worse.any():
            return found
        _, at_start = self._minimise(task, replace(settings, steps=0), math.inf)
        return at_start(slice(None)).where(worse, found)

    def _with_every_beta(self, found: Parameters, start: Parameters, c: Tensor) -> Parameters:
        """Zeros where a method has no β, so that the results of all methods can be joined."""
        zeros = {
            name: c.new_zeros(()).expand(*c.shape[:2], *box.lower.shape[1:])
            for name, box in self.network.boxes.items()
            if self.plan.nodes[name].readers or name in self.supplied or name in start.beta
        }
        return replace(found, beta={**zeros, **found.beta})

    def _condensed(self, c: Tensor) -> Rows:
        assert self.condenser is not None
        return self.condenser.express(self.network.graph.output, c)

    def _decided(self, by_sign: bool, limit: Tensor, best: Progress) -> Tensor:
        tight = self.condenser is not None and self.condenser.lp.inner is not None
        refuted = ((best.ceiling if tight else best.upper) <= 0).any(1, keepdim=True)
        empty = (best.lower > limit + 1 + limit.abs()).any(1, keepdim=True)
        if self.network.empty is not None:
            empty = empty | self.network.empty[:, None]
        return ((refuted | (best.lower > 0)) & by_sign) | empty

    def _minimise(
        self, task: _Task, settings: Optimizer, deadline: float
    ) -> tuple[Progress, Callable[[slice], Parameters]]:
        """The progress, and the best parameters of any range of the rows.

        The ascent runs on the dual network, unless the condensed LP can do the same more cheaply.
        That LP has no β of its own, but takes over the ones that the ascent has found a use for.
        """
        start, progress, cut = task.start, None, {}
        if self.condenser is None or self.supplied:
            network = replace(task.network, rounding=Rounding.plain(task.network.like))
            schedule, steps = task.schedule, settings.steps
            if self.condenser is not None:
                schedule, steps = adam.QUICK, min(steps, adam.QUICK_STEPS)
            tables, cutting = self._tables(network), self._cutting(network)
            ascent = Ascent(network, tables, task.c(), start, cutting, schedule, settings.tolerance)
            solve(ascent, replace(settings, steps=steps), deadline, task.enough)
            if self.condenser is None:
                return ascent.best, ascent.parameters
            start, progress, cut = ascent.parameters(), ascent.best, ascent.cut
        condenser = self.condenser.with_cuts(task.network.boxes, cut)
        rows = condenser.padded(task.condensed())
        nu = condenser.multipliers(rows, start)
        finisher = Finisher(condenser.lp, rows, nu, settings.tolerance, progress)
        solve(finisher, settings, deadline, task.enough)
        return finisher.best, partial(condenser.parameters, rows, finisher.best.multipliers["nu"])

    def _tables(self, network: DualNetwork) -> dict[str, Tangents]:
        """A layer's box is final before any row passes through it, so its table is made once."""
        for name, layer in network.nonlinear.items():
            if name not in self.tables and isinstance(layer, Entrywise) and has_table(layer):
                (box,) = network.boxes_before(name)
                self.tables[name] = Tangents.of(layer, network.family(name), box)
        return {name: self.tables[name] for name in network.nonlinear if name in self.tables}

    def _cutting(self, network: DualNetwork) -> Collection[str]:
        """The boxes that the layers before them may not imply, and which so need a β."""
        if all(isinstance(layer, Entrywise) for layer in network.nonlinear.values()):
            return self.supplied
        return network.boxes

    def _chunks(self, network: DualNetwork, count: int, rows_each: int) -> list[slice]:
        """Groups of examples are sized to fit, so this splits only a very large example's rows."""
        if self.condenser is None or self.supplied:
            most = self.budget.iterated_rows(len(network.like) * ascent_width(network))
        else:
            most = self.budget.iterated_rows(condensed_width(network, self.condenser.lp.neurons))
        return slices(count, max(1, int(most / rows_each)))


def _both_signs(network: DualNetwork, neurons: Tensor, rows: slice = slice(None)) -> Tensor:
    """C for the least z of each neuron, and then for the least −z."""
    signs = torch.cat([torch.ones_like(neurons), -torch.ones_like(neurons)], 1)[:, rows, None]
    return one_hot(neurons.repeat(1, 2)[:, rows], network.graph.output_size, network.like) * signs


def _box_rows(rows: Rows | None, chunk: slice) -> Rows:
    assert rows is not None
    return Rows(*(part[:, chunk] for part in rows)).both_signs()


def _stable(best: Progress) -> Tensor:
    """A ReLU that one of its two rows proves stable needs neither of them any more."""
    proved = best.lower >= 0
    return proved | proved.roll(proved.shape[1] // 2, 1)


def _never(best: Progress) -> Tensor:
    return torch.zeros_like(best.stalled)


def _convergence(best: Progress, overflowed: Tensor) -> Convergence:
    """The methods say nothing about an example whose boxes have overflowed."""
    lower, upper = zip(*best.history.values(), strict=True)
    return Convergence(
        torch.tensor(list(best.history), device=overflowed.device),
        torch.stack(lower).masked_fill(overflowed, -math.inf),
        torch.stack(upper).masked_fill(overflowed, math.inf),
        best.ceiling.masked_fill(overflowed, math.inf),
    )
