"""What both ways of splitting neurons share: a domain is one case over narrowed root boxes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.frontier import Domains
from fastdual.branch.root import Root
from fastdual.branch.splitter import Splitter
from fastdual.branch.task import Task
from fastdual.dual.backward import DualNetwork
from fastdual.dual.parameters import Parameters
from fastdual.dual.rounding import Outward
from fastdual.graph.interval import Interval

DOUBLE = torch.finfo(torch.float64)
ATTACKED_DOMAINS = 6
ROUNDS_PER_ATTACK, ROUNDS_PER_DESCENT = 64, 4  # where a sign is sought, and where a minimum is


class OneCase(Splitter):
    """`line` of a domain is the place of its case among the open ones."""

    def __init__(self, task: Task, line: Batch, root: Root) -> None:
        cases = line.cases[0]
        is_new = cases.diff(prepend=cases[:1] - 1) != 0
        (columns,) = (is_new & task.needs_work(cases)).nonzero().T
        super().__init__(task, line.alone(0 * columns, columns))
        self.root, self.recorder.boxes, self.recorder.ends = root, root.network.boxes, root.ends

    def first_domains(self, **own: Tensor) -> Domains:
        """`own` has one domain's tensors, without a batch axis."""
        batch = self.batch
        node = self.recorder.roots(batch.regions, batch.cases, swept=False)
        own["weights"] = torch.full_like(batch.offsets[0, 0], 1 / batch.offsets.shape[2]).float()
        own = {key: part.expand(len(node), *part.shape) for key, part in own.items()}
        return Domains.roots(node.clone(), batch.cases, node, own)

    def network_over(self, boxes: dict[str, Interval], count: int) -> DualNetwork:
        """The root's, for so many domains. Its bounds on rounding hold in any narrower boxes."""
        root = self.root.network
        first = root.like.new_zeros(count, dtype=torch.long)
        supports = {name: support[first] for name, support in root.supports.items()}
        whole = {
            k: Interval(*(e.expand(count, *e.shape[1:]) for e in b)) for k, b in root.boxes.items()
        }
        return replace(root.copy(), supports=supports, boxes=whole | boxes)

    def outward(self, domains: Domains, network: DualNetwork, parameters: Parameters) -> Tensor:
        """A bound over the reals on each domain's case, from any weights that are at least 0."""
        rows, offsets = self.batch.rows[domains.line], self.batch.offsets[domains.line, 0]
        weights = domains.own["weights"].double()
        if weights.shape[1] == 1:
            value = network.run(rows, parameters).objective[:, 0] + offsets[:, 0]
        else:
            assert isinstance(network.rounding, Outward)
            sizes = network.rounding.sizes[network.graph.output].flatten()
            least = network.run(weights[:, None] @ rows, parameters).objective[:, 0]
            size = (weights * (rows.abs() @ sizes + offsets.abs())).sum(1) + least.abs()
            rounding = (weights.shape[1] + 4) * DOUBLE.eps * size + DOUBLE.tiny * (1 + sizes.sum())
            value = (least + (weights * offsets).sum(1) - 2 * rounding) / weights.sum(1)
        value = value - 2 * DOUBLE.eps * value.abs()
        is_sound = value.isfinite() & (weights >= 0).all(1) & ~self.root.network.overflowed[0]
        return value.where(is_sound, -math.inf)

    def attacked(self, domains: Domains) -> Domains:
        """The domains whose minimisers are to seed a descent in this round."""
        every = ROUNDS_PER_DESCENT if self.task.board.minimum else ROUNDS_PER_ATTACK
        is_due = self.task.attack and (self.rounds % every == 0 or self.rounds in (8, 24))
        # A search that starts again over narrower boxes has tried its root's minimisers before.
        is_due = is_due and (self.rounds > 0 or not self.root.ends or self.task.board.minimum)
        return domains[domains.estimate.argsort()[: ATTACKED_DOMAINS if is_due else 0]]

    def descend(self, domains: Domains, starts: Tensor, deadline: float) -> None:
        batch = self.batch.pick(domains.line)
        self.task.descend(batch, self.task.region[batch.regions], starts, deadline)
