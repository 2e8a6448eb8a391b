"""Splits of the input of any nonlinearity, with the ascent on the dual network itself.

This is the scheme of GenBaB (Shi et al., 2025). What a split gains is estimated from the slope of J
in the ends of each box, so no layer has to say anything about it.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.frontier import STUCK, Domains
from fastdual.branch.one_case import OneCase
from fastdual.branch.recorder import as_arrays
from fastdual.branch.root import Root
from fastdual.branch.splitter import cut_at, halving_points
from fastdual.branch.task import Candidates, Task
from fastdual.branch.tree import Multipliers
from fastdual.dual.backward import DualNetwork
from fastdual.dual.parameters import Parameters
from fastdual.dual.results import join
from fastdual.dual.rounding import Rounding
from fastdual.dual.rules import Slopes
from fastdual.graph.interval import Interval
from fastdual.layers import Entrywise
from fastdual.optimize import adam
from fastdual.optimize.ascent import Ascent, Terms
from fastdual.optimize.groups import ascent_width
from fastdual.optimize.settings import Optimizer
from fastdual.optimize.solve import solve
from fastdual.optimize.tangents import Tangents, has_table

DOMAINS_AT_ONCE = 512
Effort = tuple[Optimizer, adam.Schedule]
# At the root, and where nothing is left to split.
THOROUGH = Optimizer(200, tolerance=1e-6), adam.THOROUGH
QUICK = Optimizer(10, tolerance=1e-6), adam.Schedule(0.15, 0.85, 5, 0.0, 2)
# A half that is still level with its parent goes on, or all its descendants would stall too.
PATIENT, LEAST_RISE = (Optimizer(100, tolerance=1e-6), adam.Schedule(0.1, 0.98, 10, 0.0, 8)), 1e-3
# Of the gap, what any box that is still whole counts as gaining. Where J's slopes say nothing, the
# widest box is then cut, and not the same thin one again.
WIDTH_GAIN = 1e-3
OFF_CENTRE = 0.1  # a box is cut at 0 if that leaves at least this share on either side


class NeuronSplits(OneCase):
    """A domain holds the boxes that nonlinear layers read, joined, and its parameters by layer."""

    def __init__(self, task: Task, line: Batch, root: Root) -> None:
        super().__init__(task, line, root)
        network, nodes = root.network, task.graph.nodes
        readers = {
            k: [j for j in own if j in network.nonlinear] for k, own in task.graph.consumers.items()
        }
        self.readers = {k: [network.nonlinear[j] for j in own] for k, own in readers.items() if own}
        self.sizes = [nodes[name].size for name in self.readers]
        boxes = [network.boxes[name] for name in self.readers]
        self.box = Interval(*(self._joined(ends) for ends in zip(*boxes, strict=True)))
        places = line.cases.new_tensor([list(nodes).index(name) for name in self.readers])
        self.layer = places.repeat_interleave(places.new_tensor(self.sizes))
        self.index = torch.cat([torch.arange(size, device=places.device) for size in self.sizes])
        fitting = max(2, int(4 * task.budget.iterated_rows(ascent_width(network))))
        self.most = min(DOMAINS_AT_ONCE, fitting) if places.is_cpu else fitting

    def roots(self) -> Domains:
        lower, upper = self.box
        return self.first_domains(lower=lower[0], upper=upper[0], column=self.layer[0])

    def narrowed(self, domains: Domains, above: Tensor) -> Domains:
        own = domains.own
        cut_at(own["lower"], own["upper"], own["column"], domains.point, above)
        return domains

    def bounded(self, domains: Domains, levels: Tensor, deadline: float) -> Domains:
        is_root = not domains.depth.any()
        domains = domains.with_own(parent=domains.bounds[:, 0])
        domains = self._raised(domains, THOROUGH if is_root else QUICK, deadline)
        gap = self.task.levels()[domains.cases[:, 0]] - domains.estimate
        has_stalled = domains.estimate - domains.own["parent"] <= LEAST_RISE * gap
        if not is_root and has_stalled.any():
            stalled = self._raised(domains[has_stalled], PATIENT, deadline)
            domains = join([domains[~has_stalled], stalled])
        if len(domains):
            domains = self._planned(domains)
        if (is_last := domains.layer == STUCK).any():
            last = self._raised(domains[is_last], THOROUGH, deadline)
            self.settle(last.cases, last.bounds)
            domains = domains[~is_last]
        if len(lowest := self.attacked(domains)):
            self.descend(lowest, self._minimisers(lowest), deadline)
        return domains

    def _raised(self, domains: Domains, effort: Effort, deadline: float) -> Domains:
        """Those that are still open after an ascent."""
        levels = self.task.levels()[domains.cases]
        network = self._network(domains.own["lower"], domains.own["upper"])
        domains = self._ascended(domains, _plain(network), levels, effort, deadline)
        parameters = _parameters(domains)
        bounds = self.outward(domains, network, parameters)
        if self.recorder.wanted:
            self._record(domains, parameters, bounds > levels[:, 0])
        bounds = bounds.maximum(domains.bounds[:, 0])
        domains = replace(domains, bounds=bounds[:, None], estimate=bounds, urgency=bounds)
        is_open = bounds <= levels[:, 0]
        self.settle(domains.cases[~is_open], domains.bounds[~is_open])
        return domains[is_open]

    @staticmethod
    def _joined(ends: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([end.flatten(1) for end in ends], 1)

    def _by_layer(self, joined: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.readers, joined.split(self.sizes, 1), strict=True))

    def _network(self, lower: Tensor, upper: Tensor) -> DualNetwork:
        lowers, uppers, nodes = self._by_layer(lower), self._by_layer(upper), self.task.graph.nodes
        boxes = {
            name: Interval(*(end[name].unflatten(1, nodes[name].shape) for end in (lowers, uppers)))
            for name in self.readers
        }
        return self.network_over(boxes, len(lower))

    def _objective(self, domains: Domains) -> Tensor:
        return domains.own["weights"].double()[:, None] @ self.batch.rows[domains.line]

    def _ascended(
        self,
        domains: Domains,
        network: DualNetwork,
        levels: Tensor,
        effort: Effort,
        deadline: float,
    ) -> Domains:
        tables = {
            name: Tangents.of(layer, network.family(name), network.boxes_before(name)[0])
            for name, layer in network.nonlinear.items()
            if isinstance(layer, Entrywise) and has_table(layer)
        }
        batch, start = self.batch.pick(domains.line), _parameters(domains)
        settings, schedule = effort
        terms = Terms(batch.rows, batch.offsets, domains.own["weights"].double()[:, None])
        moved = (domains.own["lower"] != self.box.lower) | (domains.own["upper"] != self.box.upper)
        split = {k: own.view_as(network.boxes[k].lower) for k, own in self._by_layer(moved).items()}
        ascent = Ascent(
            network, tables, terms, start, network.boxes, schedule, settings.tolerance, split
        )
        aim = levels + 1e-9 * (1 + levels.abs())
        solve(ascent, settings, deadline, lambda best: best.lower > aim)
        domains = domains.with_own(weights=ascent.weights[:, 0].float())
        found = ascent.parameters()
        own = {f"beta {k}": beta for k, beta in found.beta.items()}
        own |= {f"gamma {k}": gamma for k, gamma in found.gamma.items()}
        for name, alpha in found.alpha.items():
            assert isinstance(alpha, Tensor | Slopes)
            kind, tensor = (
                ("slopes", alpha.tensor) if isinstance(alpha, Slopes) else ("alpha", alpha)
            )
            own[f"{kind} {name}"] = tensor
        domains = domains.with_own(
            **{k: part.float().nan_to_num(0, 0, 0) for k, part in own.items()}
        )
        return domains

    def _record(self, domains: Domains, parameters: Parameters, is_leaf: Tensor) -> None:
        alpha = {
            k: a[is_leaf].flatten(1) for k, a in parameters.alpha.items() if isinstance(a, Tensor)
        }
        beta = {k: b[is_leaf].flatten(1) for k, b in parameters.beta.items()}
        leaves, multipliers = domains[is_leaf], Multipliers({}, as_arrays(alpha), as_arrays(beta))
        self.recorder.leaves(leaves.node, leaves.cases[:, 0], leaves.own["weights"], multipliers)

    def _planned(self, domains: Domains) -> Domains:
        lower, upper = domains.own["lower"], domains.own["upper"]
        parameters, c = _parameters(domains), self._objective(domains)

        def through_planes(lower: Tensor, upper: Tensor) -> Tensor:
            """J without the terms of β, which only the half that is further out would gain from."""
            found = _plain(self._network(lower, upper)).run(c, parameters, keep=True)
            return -torch.stack([*found.h.values()]).nan_to_num(0, 0, 0).sum()

        of_lower, of_upper = torch.func.grad(through_planes, (0, 1))(lower, upper)
        whole = self.box.upper - self.box.lower
        middle, wide = halving_points(lower, upper, whole)
        gap = (
            (self.task.levels()[domains.cases] - domains.bounds)
            .nan_to_num(1.0, 1.0)
            .clamp(min=1e-9)
        )
        least_gain = (WIDTH_GAIN * gap * (upper - lower) / whole).nan_to_num(0.0)
        scores, points = [], []
        joined = lower, upper, middle, wide, of_lower, of_upper, least_gain
        parts = [self._by_layer(one) for one in joined]
        for name, readers in self.readers.items():
            low, high, point, allowed, rise, fall, for_width = (part[name] for part in parts)
            entrywise = [layer for layer in readers if isinstance(layer, Entrywise)]
            if len(entrywise) == len(readers):
                shape = self.task.graph.nodes[name].shape
                box = low.unflatten(1, shape), high.unflatten(1, shape)
                relaxed = torch.stack([layer.is_relaxed(*box).flatten(1) for layer in entrywise])
                allowed = allowed & relaxed.any(0)
            least = 0.0 if any(layer.bends_only_at_zero for layer in entrywise) else OFF_CENTRE
            point = point.masked_fill(high.minimum(-low) > least * (high - low), 0.0)
            gain = rise.relu() * (point - low) + fall.neg().relu() * (high - point)
            index = torch.arange(low.shape[1], device=low.device)
            candidates = Candidates(name, index, low, high, point, gain.nan_to_num(0.0) + for_width)
            scores.append(self.task.scores(candidates, allowed))
            points.append(point)
        highest, column = torch.cat(scores, 1).max(1)
        point = torch.cat(points, 1).gather(1, column[:, None])[:, 0]
        layer = self.layer[column].where(highest > -math.inf, STUCK)
        return replace(domains, layer=layer, index=self.index[column], point=point).with_own(
            column=column
        )

    def _minimisers(self, domains: Domains) -> Tensor:
        network = _plain(self._network(domains.own["lower"], domains.own["upper"]))
        found = network.run(self._objective(domains), _parameters(domains), keep=True)
        ((name, support),) = network.supports.items()
        unit, v = support.coordinates(), found.v.get(name, 0 * support.centre[:, None])
        return unit.minimiser(unit.cost(-v.nan_to_num(0, 0, 0)))[:, 0]


def _plain(network: DualNetwork) -> DualNetwork:
    return replace(network, rounding=Rounding.plain(network.like))


def _parameters(domains: Domains) -> Parameters:
    kinds: dict[str, dict[str, Tensor]] = {"alpha": {}, "slopes": {}, "beta": {}, "gamma": {}}
    for key, tensor in domains.own.items():
        kind, _, name = key.partition(" ")
        if name:
            kinds[kind][name] = tensor.double()
    slopes = {name: Slopes(tensor) for name, tensor in kinds["slopes"].items()}
    return Parameters(kinds["alpha"] | slopes, kinds["beta"], kinds["gamma"])
