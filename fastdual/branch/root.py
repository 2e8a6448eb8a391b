"""The root of a search over neurons: one region's outward boxes, and its condensed LP."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdual.boxes.plan import BoxMethod
from fastdual.boxes.sweep import BoxSweep
from fastdual.branch.recorder import as_array, as_arrays
from fastdual.branch.task import Task
from fastdual.branch.tree import Ends, Multipliers, Refinement
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.graph.interval import Interval
from fastdual.graph.tensors import one_hot
from fastdual.optimize.condensed.condenser import is_condensable
from fastdual.optimize.condensed.split_lp import Block, SplitLP
from fastdual.optimize.condensed.substitution import Substitution
from fastdual.optimize.groups import MOST_CONDENSED
from fastdual.optimize.neurons import Neurons

PASS_ENTRIES = 1 << 18  # of the outward passes that run together, on a CPU


@dataclass(frozen=True, eq=False)
class SignedEnds:
    """Ends of one layer's box, each as sign·z ≥ least for the neuron at its index."""

    layer: str
    index: Tensor
    sign: Tensor
    least: Tensor
    width: Tensor  # of that neuron's box

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, places: Tensor | slice) -> SignedEnds:
        parts = self.index, self.sign, self.least, self.width
        return SignedEnds(self.layer, *(part[places] for part in parts))

    @property
    def where(self) -> tuple[str, NDArray, NDArray]:
        """As a record begins."""
        return self.layer, as_array(self.index), as_array(self.sign.long())


@dataclass(frozen=True, eq=False)
class Root:
    """Without a condensed LP, the ascent runs on the dual network itself."""

    region: int
    network: DualNetwork
    can_tighten: bool
    substitution: Substitution | None = None
    lp: SplitLP | None = None
    ends: tuple[Ends | Refinement, ...] = ()
    blocks: Mapping[str, Block] = field(default_factory=dict)  # the LP's, by the ReLUs' inputs

    @staticmethod
    def swept(task: Task, region: int) -> Root:
        known: dict[str, Interval] = {}
        for regions, boxes in task.boxes if task.trees is None else ():
            if (own := regions == region).any():
                known = {name: box.pick(own) for name, box in boxes.items()}
        network = swept_network(task, region, known)
        is_deep = any(network.up_to(j).nonlinear for j in network.boxes)
        if not _fits_condensed(network, task.budget):
            # The ends of the general optimiser have no record.
            return Root(region, network, is_deep and task.trees is None)
        return Root(region, network, is_deep).condensed(task.budget)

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
        assert self.substitution is not None
        counts = [neurons.index.shape[1] for neurons in self.substitution.relus.values()]
        return dict(zip(self.substitution.relus, values.split(counts, 1), strict=False))

    def spread(self, relu: str, values: Tensor) -> Tensor:
        """(passes, its unstable neurons) as (passes, *shape), in float64 and with zeros between."""
        assert self.substitution is not None
        node, index = self.network.graph.nodes[relu], self.substitution.relus[relu].index
        zeros = self.network.like.new_zeros(len(values), node.size)
        return zeros.scatter_(1, index.expand_as(values), values.double()).view(-1, *node.shape)

    def multipliers(self, alpha: Mapping[str, Tensor], beta: Mapping[str, Tensor]) -> Multipliers:
        """For the record. `beta` is by the ReLUs' inputs."""
        assert self.substitution is not None
        neurons = {relu: own.index[0] for relu, own in self.substitution.relus.items()}
        neurons |= {self.network.graph.nodes[relu].inputs[0]: own for relu, own in neurons.items()}
        return Multipliers(as_arrays(neurons), as_arrays(alpha), as_arrays(beta))

    def condensed(self, budget: Budget, narrow: Narrow | None = None) -> Root:
        """With an LP that is built layer by layer, each after `narrow` has worked on its box."""
        network, blocks, known = self.network, dict[str, Block](), self.blocks
        (support,) = network.supports.values()
        substitution, lp = Substitution(network, budget), SplitLP.empty(support.coordinates())
        root = replace(self, substitution=substitution, lp=lp, blocks=blocks)
        for name in network.graph.nodes:
            relus = [j for j in network.graph.consumers[name] if j in network.nonlinear]
            if not relus:
                continue
            before = Neurons.where(is_unstable(network.boxes[name]))
            block = known.get(name) or lp.block(substitution.rows_of(name, before))
            if narrow is not None and lp.neurons and before.real.any():
                root = narrow(root, name, block)
            box = root.network.boxes[name]
            neurons, still = Neurons.where(is_unstable(box)), is_unstable(box)[0, before.index[0]]
            # A neuron that has become stable changes the rows of all later layers.
            blocks[name], known = lp.part(block, still), known if still.all() else {}
            for relu in relus:
                substitution.keep(relu, box, neurons)
                if still.any():
                    lp = lp.with_block(lp.part(blocks[name], still[still]), neurons.read_box(box))
            root = replace(root, lp=lp)
        return root

    def unstable(self, name: str) -> Tensor:
        """The flat places of this layer's unstable neurons."""
        return is_unstable(self.network.boxes[name])[0].nonzero()[:, 0]

    def signed_ends(self, name: str, index: Tensor) -> SignedEnds:
        lower, upper = (end.flatten()[index] for end in self.network.boxes[name])
        signs = torch.cat([torch.ones_like(lower), -torch.ones_like(upper)])
        widths = (upper - lower).repeat(2)
        return SignedEnds(name, index.repeat(2), signs, torch.cat([lower, -upper]), widths)

    def rows_of(self, ends: SignedEnds) -> Tensor:
        """(ends, the layer's size): the objective of each."""
        size = self.network.graph.nodes[ends.layer].size
        return one_hot(ends.index, size, ends.least) * ends.sign[:, None]

    def with_ends(self, ends: SignedEnds, record: Ends | Refinement) -> Root:
        old, is_lower = self.network.boxes[ends.layer], ends.sign > 0
        lower = old.lower.flatten().index_copy(0, ends.index[is_lower], ends.least[is_lower])
        upper = old.upper.flatten().index_copy(0, ends.index[~is_lower], -ends.least[~is_lower])
        box = Interval(lower.view_as(old.lower), upper.view_as(old.upper))
        network = self.network.with_box(ends.layer, box)
        return replace(self, network=network, ends=(*self.ends, record))


# It narrows one layer's box. The root's LP holds the layers before that one, and the block has the
# rows of the layer's unstable neurons.
Narrow = Callable[[Root, str, Block], Root]


def swept_network(task: Task, region: int, known: Mapping[str, Interval]) -> DualNetwork:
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
    # One layer's rows are made in float64, beside two LPs in float32.
    fits = 16 * neurons * (neurons + inputs) <= budget.memory
    largest = max((float(box.size.max()) for box in boxes), default=0.0)
    return fits and neurons <= MOST_CONDENSED and largest < torch.finfo(torch.float32).max ** 0.4
