"""Splits of ReLUs at 0, on the root's condensed LP. The dual network proves what that finds.

A few neurons are shortlisted by what their chords cost, and both halves of each are bounded by one
pass with the parent's parameters, as in filtered smart branching (De Palma et al., 2021).
"""

import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.branch.cases import Batch
from fastdual.branch.frontier import STUCK, Domains
from fastdual.branch.one_case import OneCase
from fastdual.branch.root import Root
from fastdual.branch.task import Candidates, Task
from fastdual.branch.tightening import Among
from fastdual.dual.budget import slices
from fastdual.dual.parameters import Parameters
from fastdual.graph.interval import Interval
from fastdual.graph.tensors import in_blocks
from fastdual.optimize.adam import Schedule
from fastdual.optimize.condensed.linear_piece import can_solve, solve_pieces
from fastdual.optimize.condensed.split_lp import Ascended, Objective, Parents

# A schedule, and the most steps. Most halves stop after four.
AT_THE_ROOT, IN_A_HALF = (Schedule(0.3, 0.85), 16), (Schedule(0.08, 0.95, 2, 0.1), 50)
# The first splits shape the whole tree, and a small batch costs little more than its calls.
SHORTLIST, FEW_DOMAINS, LONG_SHORTLIST = 4, 16, 12
SCORE_SHARE = 0.5  # of the shortlist's own score, in the choice among its neurons
# Where only a sign is sought, open domains get outward bounds near the root, and then at every so
# many levels.
PROVED_EVERY = 8


class ReluSplits(OneCase):
    def __init__(self, task: Task, line: Batch, root: Root) -> None:
        super().__init__(task, line, root)
        assert root.lp is not None
        assert root.substitution is not None
        self.lp, graph = root.lp, task.graph
        self.most = self.lp.domains_at_once * (1 if line.rows.is_cpu else 64)
        rows, self.terms = self.batch.rows.flatten(0, 1).unique(dim=0, return_inverse=True)
        self.terms = self.terms.view(self.batch.rows.shape[:2])
        self.block = self.lp.block(root.substitution.express(graph.output, rows[None]))
        self.sources = {relu: graph.nodes[relu].inputs[0] for relu in root.substitution.relus}
        self.indices = {relu: own.index[0] for relu, own in root.substitution.relus.items()}
        # For each of the LP's neurons, the box that a split cuts. One more stands for no split.
        names, stuck = list(graph.nodes), self.terms.new_tensor([STUCK])
        layers = [
            torch.full_like(own, names.index(self.sources[k])) for k, own in self.indices.items()
        ]
        self.layer, self.index = (
            torch.cat([*layers, stuck]),
            torch.cat([*self.indices.values(), stuck]),
        )
        self.entry = (self.layer + len(names) * self.index)[:-1]
        self.pressure = torch.zeros_like(self.lp.box.lower[:, 0])  # over all open domains so far

    def costliest(self, share: float) -> Among:
        """The fewest neurons whose chords have made up this share of what all chords cost."""
        costs, order = (self.pressure * self.lp.heights[:, 0]).sort(descending=True)
        is_among = torch.zeros_like(order, dtype=torch.bool)
        is_among[order] = costs.cumsum(0) - costs < share * costs.sum()
        masks: dict[str, Tensor] = {}
        for relu, own in self.root.by_relu(is_among[None]).items():
            source = self.sources[relu]
            masks[source] = (self.root.spread(relu, own).flatten() > 0) | masks.get(source, False)
        return masks

    def roots(self) -> Domains:
        alpha = self.lp.crown(1)[:, 0]
        sign, neuron = torch.zeros_like(alpha, dtype=torch.int8), self.terms.new_zeros(())
        return self.first_domains(sign=sign, parameters=alpha, neuron=neuron)

    def narrowed(self, domains: Domains, above: Tensor) -> Domains:
        # A split cuts a box, so it holds for every ReLU that reads that entry.
        is_cut = self.entry == self.entry[domains.own["neuron"], None]
        domains.own["sign"] += is_cut * (2 * above[:, None].to(torch.int8) - 1)
        domains.own["parameters"].masked_fill_(is_cut, 0.0)
        return domains

    def bounded(self, domains: Domains, levels: Tensor, deadline: float) -> Domains:
        domains, best = self._ascended(domains, levels)
        is_last = domains.own["sign"].all(1) & (domains.estimate <= levels[:, 0])
        if can_solve(self.lp):
            entries = (self.lp.neurons + 1) * (self.lp.region.size + len(self.lp.columns))
            for places in in_blocks(is_last.nonzero()[:, 0], entries):
                if len(places) and time.monotonic() < deadline:
                    self._solve(domains, places, levels[places, 0])
        domains = self._proved(domains, levels, is_last)
        (kept,) = (domains.bounds <= levels).nonzero()[:, :1].T
        neuron = torch.full_like(domains.line, self.lp.neurons)
        if len(kept):
            self.pressure += best.pressure[:, kept].sum(1)
            length = LONG_SHORTLIST if len(domains) <= FEW_DOMAINS else SHORTLIST
            neuron[kept] = self._chosen(domains[kept], best.pressure[:, kept], length)
            if len(lowest := self.attacked(domains[kept])):
                self.descend(lowest, self.lp.minimiser(*self._state(lowest)), deadline)
        layer, index, point = self.layer[neuron], self.index[neuron], torch.zeros_like(levels[:, 0])
        return replace(domains, layer=layer, index=index, point=point).with_own(neuron=neuron)

    def _state(self, domains: Domains) -> tuple[Objective, Tensor, Tensor, Tensor]:
        offsets = self.batch.offsets[domains.line, 0].T.float()
        goal = Objective(self.block, self.terms[domains.line].T, offsets)
        keys = "sign", "parameters", "weights"
        sign, parameters, weights = (domains.own[key].T.float().contiguous() for key in keys)
        return goal, sign, parameters, weights

    def _ascended(self, domains: Domains, levels: Tensor) -> tuple[Domains, Ascended]:
        # A little past the level, so that float32's rounding seldom spoils a leaf.
        aim = (levels[:, 0] + 1e-5 * (1 + levels[:, 0].abs())).float()
        if domains.depth.any():
            parents = Parents(domains.estimate.float(), domains.own["neuron"])
            best = self.lp.ascend(*self._state(domains), aim, *IN_A_HALF, parents)
        else:
            best = self.lp.ascend(*self._state(domains), aim, *AT_THE_ROOT)
        estimate = best.value.double()
        domains = replace(domains, estimate=estimate, urgency=estimate)
        own = {"parameters": best.parameters.T.contiguous(), "weights": best.weights.T.contiguous()}
        return domains.with_own(**own), best

    def _solve(self, domains: Domains, places: Tensor, levels: Tensor) -> None:
        """Give these domains, which have no neuron left to split, their best multipliers."""
        own = domains[places]
        goal, sign, *_ = self._state(own)
        beta, weights, t = solve_pieces(self.lp, goal, sign, levels.nan_to_num(0, 0, 0))
        better = self.lp.value(goal, sign, beta, weights) > own.estimate
        domains.own["parameters"][places[better]] = beta.T[better]
        domains.own["weights"][places[better]] = weights.T[better]
        if self.task.attack:
            unit = self.lp.region
            points = unit.point(unit.feasible(t[None]))[0]
            self.task.board.try_points(self.batch.pick(own.line), points)

    def _proved(self, domains: Domains, levels: Tensor, is_last: Tensor) -> Domains:
        wanted = is_last | self._is_due(domains) | (domains.estimate > levels[:, 0])
        return self._passed(domains, levels, wanted)

    def _is_due(self, domains: Domains) -> Tensor:
        """Which open domains get an outward bound, so that the result keeps up with the search."""
        is_due = (domains.depth < PROVED_EVERY) | (domains.depth % PROVED_EVERY == 0)
        return is_due | self.task.board.minimum

    def _passed(self, domains: Domains, levels: Tensor, wanted: Tensor) -> Domains:
        (places,), bounds = wanted.nonzero().T, domains.bounds.clone()
        for chunk in slices(len(places), self.root.passes_at_once):
            own = places[chunk]
            bounds[own, 0] = bounds[own, 0].maximum(self._pass(domains[own], levels[own, 0]))
        return replace(domains, bounds=bounds)

    def _pass(self, domains: Domains, levels: Tensor) -> Tensor:
        """The outward bounds. Those above their levels go into the record."""
        root, sign, parameters = self.root, domains.own["sign"], domains.own["parameters"]
        parameters = parameters.nan_to_num(0, 0, 0)
        alpha = root.by_relu(parameters.clamp(0, 1) * (sign == 0))
        signs, betas = root.by_relu(sign), {}
        beta: dict[str, Tensor] = {}
        boxes: dict[str, Interval] = {}
        for relu, own in root.by_relu(parameters * sign).items():
            source = self.sources[relu]
            beta[source] = beta[source] + own if source in beta else own
            if signs[relu].any():
                lower, upper = boxes.get(source, root.network.boxes[source])
                spread = root.spread(relu, signs[relu])
                boxes[source] = Interval(
                    lower.masked_fill(spread > 0, 0), upper.masked_fill(spread < 0, 0)
                )
                betas[source] = root.spread(relu, beta[source])[:, None]
        alphas = {relu: root.spread(relu, own)[:, None] for relu, own in alpha.items()}
        network = self.network_over(boxes, len(domains))
        bounds = self.outward(domains, network, Parameters(alphas, betas))
        if self.recorder.wanted:
            is_leaf = bounds > levels
            alpha, beta = ({k: part[is_leaf] for k, part in own.items()} for own in (alpha, beta))
            leaves = domains[is_leaf]
            where = leaves.node, leaves.cases[:, 0], leaves.own["weights"]
            self.recorder.leaves(*where, root.multipliers(alpha, beta))
        return bounds

    def _chosen(self, domains: Domains, pressure: Tensor, length: int) -> Tensor:
        """The neuron at which to split each domain."""
        if not self.lp.neurons:
            return torch.zeros_like(domains.line)
        scores, shortlist = self._scores(domains, pressure).topk(min(length, self.lp.neurons))
        if self.task.rule is None:
            scores = self._tried(domains, shortlist) + SCORE_SHARE * scores
        highest, place = scores.max(1, keepdim=True)
        return shortlist.gather(1, place).where(highest > -math.inf, self.lp.neurons)[:, 0]

    def _scores(self, domains: Domains, pressure: Tensor) -> Tensor:
        score = (pressure + 1e-20).mul_(self.lp.heights).T  # with no pressure, the highest chord
        allowed = domains.own["sign"] == 0
        ends = (self.root.by_relu(end.T.expand_as(score)) for end in self.lp.box)
        parts = [
            own.values() for own in (*ends, self.root.by_relu(score), self.root.by_relu(allowed))
        ]
        scores = []
        for relu, low, high, own, mask in zip(self.sources, *parts, strict=True):
            candidates = Candidates(self.sources[relu], self.indices[relu], low, high, 0 * own, own)
            scores.append(self.task.scores(candidates, mask))
        return torch.cat(scores, 1)

    def _tried(self, domains: Domains, shortlist: Tensor) -> Tensor:
        """For each neuron of the shortlist, the higher of its two halves' bounds."""
        goal, sign, parameters, weights = self._state(domains)
        together = max(1, self.most // (2 * len(domains)))
        values = []
        for neurons in shortlist.T.split(together):
            count = 2 * len(neurons)
            own = Objective(goal.block, goal.terms.repeat(1, count), goal.offsets.repeat(1, count))
            places = neurons.flatten().repeat(2)[None]
            sides = torch.ones_like(places, dtype=sign.dtype)
            sides[:, : neurons.numel()] = -1
            halves = sign.repeat(1, count).scatter_(0, places, sides)
            start = parameters.repeat(1, count).scatter_(0, places, 0.0)
            value = self.lp.value(own, halves, start, weights.repeat(1, count))
            values.append(value.view(2, *neurons.shape).amax(0))
        return torch.cat(values).T.nan_to_num(0.0)
