"""The root of a search over neurons: one region's outward boxes, and its condensed LP."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastdual.bounds import bound
from fastdual.boxes.plan import BoxMethod
from fastdual.boxes.sweep import BoxSweep
from fastdual.branch.recorder import as_array, as_arrays
from fastdual.branch.task import Task
from fastdual.branch.tree import Ends, Multipliers, Refinement
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget, slices
from fastdual.dual.parameters import Parameters
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.graph.interval import Interval
from fastdual.graph.tensors import one_hot
from fastdual.optimize import adam
from fastdual.optimize.condensed.condenser import Condenser, is_condensable
from fastdual.optimize.condensed.lp import Rows
from fastdual.optimize.condensed.split_lp import Objective, SplitLP
from fastdual.optimize.groups import MOST_CONDENSED
from fastdual.optimize.neurons import Neurons
from fastdual.optimize.settings import AFFORDABLE_WORK, Optimizer

CURVED_BOX_STEPS = 20
# An LP that bounds this many domains at once is cheap enough for more steps on its boxes.
BOX_STEPS, SMALL_LP, SMALL_BOX_STEPS = 6, 400, 16
LEAST_GAIN = 0.003  # an end that gains less than this share of its box is not worth proving
PASS_ENTRIES = 1 << 18  # of the outward passes that run together, on a CPU


@dataclass(frozen=True, eq=False)
class Root:
    """Without a condensed LP, the ascent runs on the dual network itself."""

    region: int
    network: DualNetwork
    can_tighten: bool
    condenser: Condenser | None = None
    lp: SplitLP | None = None
    ends: tuple[Ends | Refinement, ...] = ()

    @staticmethod
    def swept(task: Task, region: int) -> Root:
        known: dict[str, Interval] = {}
        for regions, boxes in task.boxes if task.trees is None else ():
            if (own := regions == region).any():
                known = {name: box.pick(own) for name, box in boxes.items()}
        network = _swept(task, region, known)
        is_deep = any(network.up_to(j).nonlinear for j in network.boxes)
        if not _fits_condensed(network, task.budget):
            # The ends of the general optimiser have no record.
            return Root(region, network, is_deep and task.trees is None)
        return Root(region, network, is_deep)._condensed(task.budget, -math.inf)

    def tightened(self, task: Task, deadline: float, refine: Refine | None = None) -> Root:
        if self.lp is not None:
            return replace(self._condensed(task.budget, deadline, refine), can_tighten=False)
        seconds = max(0.0, deadline - time.monotonic())
        settings = Optimizer(CURVED_BOX_STEPS, seconds, max_work=AFFORDABLE_WORK)
        region, memory = task.region[self.region : self.region + 1], task.budget.memory
        nothing = self.network.like.new_zeros(1, task.graph.output_size)
        found = bound(
            task.graph, region, nothing, intermediate=settings, memory=memory, outward=True
        )
        old = self.network.boxes
        boxes = {name: box.intersect(old[name]) for name, box in found.intermediate.items()}
        return Root(self.region, _swept(task, self.region, boxes), False)

    @property
    def refinable_ends(self) -> int:
        """Those of the unstable neurons that follow others."""
        return 2 * sum(self.lp.block_sizes[1:]) if self.lp else 0

    @property
    def passes_at_once(self) -> int:
        entries = sum(node.size for node in self.network.graph.nodes.values())
        return max(1, (PASS_ENTRIES if self.network.like.is_cpu else 64 * PASS_ENTRIES) // entries)

    def by_relu(self, values: Tensor) -> dict[str, Tensor]:
        """(passes, the LP's neurons), cut into its layers."""
        assert self.condenser is not None
        counts = [neurons.index.shape[1] for neurons in self.condenser.relus.values()]
        return dict(zip(self.condenser.relus, values.split(counts, 1), strict=False))

    def spread(self, relu: str, values: Tensor) -> Tensor:
        """(passes, its unstable neurons) as (passes, *shape), in float64 and with zeros between."""
        assert self.condenser is not None
        node, index = self.network.graph.nodes[relu], self.condenser.relus[relu].index
        zeros = self.network.like.new_zeros(len(values), node.size)
        return zeros.scatter_(1, index.expand_as(values), values.double()).view(-1, *node.shape)

    def multipliers(self, alpha: Mapping[str, Tensor], beta: Mapping[str, Tensor]) -> Multipliers:
        """For the record. `beta` is by the ReLUs' inputs."""
        assert self.condenser is not None
        neurons = {relu: own.index[0] for relu, own in self.condenser.relus.items()}
        neurons |= {self.network.graph.nodes[relu].inputs[0]: own for relu, own in neurons.items()}
        return Multipliers(as_arrays(neurons), as_arrays(alpha), as_arrays(beta))

    def _condensed(self, budget: Budget, deadline: float, refine: Refine | None = None) -> Root:
        """Until the deadline, each box is tightened over the LP of the layers before it."""
        network = self.network
        (support,) = network.supports.values()
        condenser = Condenser(network, budget, with_inner=False)
        root = replace(self, condenser=condenser, lp=SplitLP.empty(support.coordinates()))
        for name in network.graph.nodes:
            relus = [j for j in network.graph.consumers[name] if j in network.nonlinear]
            if not relus:
                continue
            neurons = Neurons.where(is_unstable(network.boxes[name]))
            rows = condenser.rows_of(name, neurons)
            assert root.lp is not None
            if root.lp.neurons and neurons.real.any() and time.monotonic() < deadline:
                # In a refinement the LP is no tighter than last time until some box has moved.
                if refine is None or root.ends != self.ends:
                    root = root._with_tighter(name, neurons.index[0], rows, deadline)
                root = refine(root, name) if refine else root
            for relu in relus:
                node, box = network.graph.nodes[relu], root.network.boxes[name]
                condenser.add_relu(node, box, neurons, rows, None)
                own = condenser.lp.blocks[-1]
                if own.stop > own.start:
                    assert root.lp is not None
                    block = Rows(*(part[:, own] for part in condenser.lp.z))
                    ends = Interval(*(end[:, 0, own] for end in condenser.lp.box))
                    root = replace(root, lp=root.lp.with_block(block, ends))
        return root

    def _with_tighter(self, name: str, index: Tensor, rows: Rows, deadline: float) -> Root:
        lp, network, old = self.lp, self.network.up_to(name), self.network.boxes[name]
        assert lp is not None
        block, count = lp.block(rows), len(index)
        # The least z of each neuron, and then the least −z.
        places = torch.arange(2 * count, device=index.device)
        signs = torch.where(places < count, 1.0, -1.0).float()
        ends = torch.cat([old.lower.flatten()[index], -old.upper.flatten()[index]])
        width = -(ends + ends.roll(count))
        found, alphas = [], []
        steps = SMALL_BOX_STEPS if lp.domains_at_once >= SMALL_LP else BOX_STEPS
        for chunk in slices(2 * count, lp.domains_at_once):
            if time.monotonic() >= deadline:
                break
            own, zeros = places[chunk], torch.zeros_like(signs[None, chunk])
            goal, alpha = Objective(block, own[None] % count, zeros), lp.crown(len(own))
            arguments = torch.zeros_like(alpha), alpha, signs[None, chunk], zeros[0]
            best = lp.ascend(goal, *arguments, adam.FOR_BOXES, steps)
            gains = (best.value > ends[own] + LEAST_GAIN * width[own]) | (best.value >= 0)
            found.append(own[gains])
            alphas.append(best.parameters.T[gains])
        if not sum(map(len, found)):
            return self
        chosen, alpha = torch.cat(found), torch.cat(alphas)
        for chunk in slices(len(chosen), self.passes_at_once):
            own = chosen[chunk]
            c = one_hot(index[own % count], old.lower.numel(), ends) * signs[own, None]
            by_relu = {k: self.spread(k, a)[None] for k, a in self.by_relu(alpha[chunk]).items()}
            proved = network.run(c[None], Parameters(by_relu)).objective[0]
            ends[own] = ends[own].maximum(proved.nan_to_num(-math.inf, -math.inf, -math.inf))
        where = as_array(index[chosen % count]), as_array(signs[chosen].long())
        record = Ends(name, *where, self.multipliers(self.by_relu(alpha), {}))
        return self.with_ends(index, ends, record)

    def with_ends(self, index: Tensor, ends: Tensor, record: Ends | Refinement) -> Root:
        """`ends` has the least z of each neuron at `index`, and then the least −z."""
        old, (least, negated_most) = self.network.boxes[record.layer], ends.chunk(2)
        lower = old.lower.flatten().index_copy(0, index, least)
        upper = old.upper.flatten().index_copy(0, index, -negated_most)
        box = Interval(lower.view_as(old.lower), upper.view_as(old.upper))
        network = self.network.with_box(record.layer, box)
        return replace(self, network=network, ends=(*self.ends, record))


# It narrows one layer's box further. The root's LP holds the layers before that one.
Refine = Callable[[Root, str], Root]


def _swept(task: Task, region: int, known: Mapping[str, Interval]) -> DualNetwork:
    problem = Problem.of(task.graph, task.region[region : region + 1], None, None, outward=True)
    return BoxSweep(problem, BoxMethod(Policy("crown"), known), task.budget).run()


def is_unstable(box: Interval) -> Tensor:
    return ((box.lower < 0) & (box.upper > 0)).flatten(1)


def _fits_condensed(network: DualNetwork, budget: Budget) -> bool:
    if not is_condensable(network) or network.overflowed.any():
        return False
    boxes = [network.boxes_before(name)[0] for name in network.nonlinear]
    neurons = sum(int(is_unstable(box).sum()) for box in boxes)
    inputs = sum(support.coordinates().size for support in network.supports.values())
    # Its matrices are held in float64, and for a moment twice.
    fits = 16 * neurons * (neurons + inputs) <= budget.memory
    largest = max((float(box.size.max()) for box in boxes), default=0.0)
    return fits and neurons <= MOST_CONDENSED and largest < torch.finfo(torch.float32).max ** 0.4
