"""Splits of the region, over many boxes of many regions at a time. It takes any layer.

Each box gets its intermediate boxes afresh, and from them a plane below each row. A case can reach
its level only where all its planes do and the region's constraints hold, so the box first shrinks
to that part, and is then halved.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fastdual.bounds import linear_bound
from fastdual.branch import planes
from fastdual.branch.cases import Batch
from fastdual.branch.free_inputs import are_free, influence
from fastdual.branch.frontier import STUCK, Domains
from fastdual.branch.splitter import Splitter, cut_at, halving_points
from fastdual.branch.task import Candidates, Task
from fastdual.graph.interval import Interval
from fastdual.regions.constrained import Constrained
from fastdual.regions.shapes import Box

BOXES_AT_ONCE = 4096
ROUNDS_PER_ATTACK, ATTACKED_BOXES = 8, 64
# A box shrinks only to where a plane passes its level by this share of its rise. So the parts cut
# off have a bound above the level, with room for the rounding of whoever rechecks it.
MARGIN = 1e-4
# An input in which the planes are level may still loosen them. It gets this share of the steepest.
LEVEL_INPUT = 0.01


class RegionSplits(Splitter):
    """A domain's box is held only at the inputs that are free in some region."""

    sweeps = True

    def __init__(self, task: Task, batch: Batch, by_bound: bool = False) -> None:
        """Unless it goes `by_bound`, the boxes with the lowest points are the most urgent."""
        super().__init__(task, batch)
        self.by_bound = by_bound or task.board.minimum or not task.attack
        self.region, graph = task.region[batch.regions], task.graph
        whole = self.region.region if isinstance(self.region, Constrained) else self.region
        self.hull = Interval(*(end.flatten(1) for end in whole.outward_hull()))
        is_free = are_free(*self.hull)
        self.columns = is_free.any(0).nonzero()[:, 0] if is_free.any() else batch.cases.new_zeros(1)
        self.width = (self.hull.upper - self.hull.lower)[:, self.columns]
        self.influence = influence(graph, self.hull, is_free)[:, self.columns]
        self.layer = list(graph.nodes).index(graph.inputs[0])
        constraints = self.region.b.shape[1] if isinstance(self.region, Constrained) else 0
        count = batch.cases.shape[1] * (batch.terms.shape[2] + constraints + 1)
        entries = sum(node.size for node in graph.nodes.values()) + 4 * count * len(self.columns)
        entries += (batch.rows.shape[1] + constraints) * self.hull.lower.shape[1]
        fitting = int(task.budget.memory) // 4 // (8 * entries)
        self.most = max(2, min(BOXES_AT_ONCE, fitting) if self.width.is_cpu else fitting)

    def roots(self) -> Domains:
        batch = self.batch
        node = self.recorder.roots(batch.regions, batch.cases, swept=True)
        lower, upper = (end[:, self.columns] for end in self.hull)
        return Domains.roots(node.clone(), batch.cases, node, {"lower": lower, "upper": upper})

    def narrowed(self, domains: Domains, above: Tensor) -> Domains:
        column = torch.searchsorted(self.columns, domains.index)
        cut_at(domains.own["lower"], domains.own["upper"], column, domains.point, above)
        return domains

    def bounded(self, domains: Domains, levels: Tensor, deadline: float) -> Domains:
        domains, steepness, corners = self._shrunk(domains, levels)
        is_open = (domains.bounds < math.inf).any(1)
        domains, steepness, corners = domains[is_open], steepness[is_open], corners[is_open]
        estimate = urgency = domains.bounds.amin(1)
        if self.task.attack and len(domains):
            lowest = self._tried(domains, corners, deadline)
            urgency = urgency if self.by_bound else lowest
        lower, upper = domains.own["lower"], domains.own["upper"]
        middle, wide = halving_points(lower, upper, self.width[domains.line])
        wide &= are_free(lower, upper)
        # How far an input moves the rows, times how far it moves the first nonlinearity.
        steepness = steepness + LEVEL_INPUT * steepness.amax(1, keepdim=True) + planes.DOUBLE.eps
        score = steepness * self.influence[domains.line] * (upper - lower) ** 2
        candidates = Candidates(
            self.task.graph.inputs[0], self.columns, lower, upper, middle, score
        )
        column = self.task.scores(candidates, wide).argmax(1)
        return replace(
            domains,
            estimate=estimate,
            urgency=urgency,
            layer=torch.where(wide.any(1), self.layer, STUCK),
            index=self.columns[column],
            point=middle.gather(1, column[:, None])[:, 0],
        )

    def _box(self, domains: Domains) -> Box:
        shape, own = self.task.graph.input_shapes[0], (domains.own["lower"], domains.own["upper"])
        ends = zip(self.hull.pick(domains.line), own, strict=True)
        return Box(*(end.index_copy_(1, self.columns, part).view(-1, *shape) for end, part in ends))

    def _part(self, domains: Domains) -> Box | Constrained:
        """What each box holds of its region."""
        if not isinstance(self.region, Constrained):
            return self._box(domains)
        A, b = self.region.A[domains.line], self.region.b[domains.line]
        return Constrained(self._box(domains), A, b)

    def _planes(self, domains: Domains) -> tuple[Tensor, Tensor]:
        """Those of (boxes, cases, terms)."""
        batch, task = self.batch.pick(domains.line), self.task
        box, memory = self._box(domains), task.budget.memory / 2
        found = linear_bound(task.graph, box, batch.rows, upper=False, outward=True, memory=memory)
        assert isinstance(found.lower.weight, Tensor)
        slopes = found.lower.weight.flatten(2)[..., self.columns]
        every = torch.arange(len(domains), device=slopes.device)[:, None, None]
        least = found.bounds.lower[every, batch.terms]
        return planes.less(least, -batch.offsets), slopes[every, batch.terms]

    def _shrunk(self, domains: Domains, levels: Tensor) -> tuple[Domains, Tensor, Tensor]:
        """Also the mean slope of each box's planes, and the lowest corner of its lowest, as ±1."""
        lower, upper = domains.own["lower"], domains.own["upper"]
        heights, slopes = self._planes(domains)
        (own_bounds, term), count = heights.max(2), heights.shape[2]
        was_open, bounds = domains.bounds < math.inf, own_bounds.maximum(domains.bounds)
        steepness = slopes.abs().mean(2)
        rise = (steepness * (upper - lower)[:, None]).sum(2).nan_to_num(0, 0)
        aim = (levels + MARGIN * rise).nextafter(levels.new_tensor(math.inf))
        least = planes.less(heights, aim[..., None])
        is_open = was_open & (bounds <= levels) & (levels > -math.inf)
        terms = self.batch.terms[domains.line]
        is_joint = is_open & (terms != terms[..., :1]).any(2)
        if isinstance(part := self._part(domains), Constrained):
            limits, normals = (one[:, None] for one in planes.of_constraints(part))
            least = torch.cat([least, limits.expand(-1, least.shape[1], -1)], 2)
            normals = normals[..., self.columns].expand(-1, least.shape[1], -1, -1)
            slopes, is_joint = torch.cat([slopes, normals], 2), is_open
        # Each plane's weights on the case's terms, for the record.
        weights = torch.eye(least.shape[2], count, dtype=least.dtype, device=least.device)
        weights = weights.expand(*least.shape, count)
        if is_joint.any():
            least, slopes, weights = _with_mixture(least, slopes, weights, upper - lower, is_joint)
        highest, plane = least.max(2)
        bounds = bounds.where(~(is_open & (highest > 0)), aim)
        plane = plane.where(is_open, term)
        is_leaf = was_open & (bounds > levels) & (levels > -math.inf)
        self._record(domains.node, domains.cases, weights, plane, is_leaf)
        is_open &= ~is_leaf
        # The box shrinks for the open cases alone, so the others must leave it now.
        self.settle(domains.cases[~is_open], bounds[~is_open])
        bounds = bounds.masked_fill(~is_open, math.inf)

        low, high = lower[:, None, None], upper[:, None, None]
        by_plane = planes.where_at_most_zero(least, slopes, low, high)
        (case_lower, raiser), (case_upper, lowerer) = by_plane[0].max(2), by_plane[1].min(2)
        new_lower = case_lower.where(is_open[..., None], math.inf).amin(1).minimum(upper)
        new_upper = case_upper.where(is_open[..., None], -math.inf).amax(1).maximum(new_lower)
        has_shrunk = is_open & ((new_lower > lower) | (new_upper < upper)).any(1, keepdim=True)
        self.settle(domains.cases[has_shrunk], aim[has_shrunk])
        node = domains.node
        if self.recorder.wanted:
            node = self._record_cuts(domains, weights, is_open, new_lower, raiser, "lower")
            moved = replace(domains, node=node)
            node = self._record_cuts(moved, weights, is_open, new_upper, lowerer, "upper")
        shrunk = replace(
            domains, bounds=bounds, node=node, own={"lower": new_lower, "upper": new_upper}
        )
        if isinstance(part, Constrained) and (kept := is_open.any(1)).any():
            part = self._part(shrunk[kept])
            assert isinstance(part, Constrained)
            bounds[kept.nonzero()[part.is_empty(), 0]] = math.inf
        case = own_bounds.where(is_open, math.inf).argmin(1)
        every = torch.arange(len(case), device=case.device)
        corners = 1 - 2 * (slopes[every, case, plane[every, case]] > 0).double()
        return shrunk, (steepness * is_open[..., None]).sum(1), corners

    def _record(
        self, node: Tensor, cases: Tensor, weights: Tensor, plane: Tensor, chosen: Tensor
    ) -> None:
        if self.recorder.wanted:
            box, case = chosen.nonzero().T
            self.recorder.leaves(node[box], cases[box, case], weights[box, case, plane[box, case]])

    def _record_cuts(
        self, domains: Domains, weights: Tensor, is_open: Tensor, new: Tensor, by: Tensor, end: str
    ) -> Tensor:
        """Each moved end is a split, whose outer part is a leaf of every open case."""
        node = domains.node.clone()
        moved = (new != domains.own[end]) & is_open.any(1, keepdim=True)
        for column in moved.any(0).nonzero()[:, 0].tolist():
            (boxes,) = moved[:, column].nonzero().T
            layer, index = (
                torch.full_like(boxes, k) for k in (self.layer, self.columns[column].item())
            )
            split = node[boxes], layer, index, new[boxes, column]
            inner = torch.full_like(boxes, end == "lower", dtype=torch.bool)
            outer = self.recorder.nodes(*split, ~inner, swept=False)
            node[boxes] = self.recorder.nodes(*split, inner, swept=False)
            plane = by[boxes, :, column]
            self._record(outer, domains.cases[boxes], weights[boxes], plane, is_open[boxes])
        return node

    def _tried(self, domains: Domains, corners: Tensor, deadline: float) -> Tensor:
        """The lower of each box's values at its middle and its corner. Some descend from there."""
        twice = domains.mapped(lambda part: torch.cat([part, part]))
        unit = self._part(domains).support().coordinates()
        starts = corners.new_zeros(len(domains), 2, unit.size)
        starts[:, 0, self.columns] = corners
        starts = unit.feasible(starts)
        points, starts = (one.transpose(0, 1).flatten(0, 1) for one in (unit.point(starts), starts))
        values = self.task.board.try_points(self.batch.pick(twice.line), points)
        values = values.where(twice.bounds < math.inf, math.inf).amin(1)
        if self.rounds % ROUNDS_PER_ATTACK == ROUNDS_PER_ATTACK - 1:
            nearest = values.argsort()[:ATTACKED_BOXES]
            own = twice[nearest]
            self.task.descend(self.batch.pick(own.line), self._part(own), starts[nearest], deadline)
        return values.view(2, -1).amin(0)


def _with_mixture(
    least: Tensor, slopes: Tensor, weights: Tensor, width: Tensor, chosen: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One more plane for each case. It is the best mixture if `chosen`, and else the first."""
    least, slopes, weights = (torch.cat([x, x[:, :, :1]], 2) for x in (least, slopes, weights))
    radius = width[chosen.nonzero()[:, 0]] / 2
    own, value, mixed = planes.best_mixture(least[chosen][:, :-1], slopes[chosen][:, :-1], radius)
    least[:, :, -1][chosen], slopes[:, :, -1][chosen] = value, mixed
    weights[:, :, -1][chosen] = own[:, : weights.shape[3]]
    return least, slopes, weights
