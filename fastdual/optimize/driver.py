"""Improves a fixed policy's bounds. The dual network itself evaluates what the methods find."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fastdual.boxes.plan import BoxPlan
from fastdual.dual.backward import DualNetwork
from fastdual.dual.budget import Budget
from fastdual.dual.objective import evaluate
from fastdual.dual.parameters import Parameters
from fastdual.dual.policies import Policy
from fastdual.dual.problem import Problem
from fastdual.dual.results import Bounds, join
from fastdual.graph.interval import Interval
from fastdual.optimize.condensed.condenser import is_condensable
from fastdual.optimize.domains import Domains
from fastdual.optimize.effort import Clock, Effort
from fastdual.optimize.groups import Group, groups_of
from fastdual.optimize.settings import AFFORDABLE_WORK, Optimizer

BOXES_SHARE = 0.8  # of the time, roughly, for the progress that a call reports


@dataclass(frozen=True)
class Optimization:
    """What to optimise in one call: the objectives, the boxes, or both."""

    objectives: Effort | None
    boxes: Effort | None
    boxes_asked_for: bool  # rather than implied by `alpha`
    supplied: Collection[str]  # the layers whose boxes the caller has narrowed
    plan: BoxPlan
    budget: Budget

    @staticmethod
    def efforts(
        objectives: Optimizer | None, boxes: Optimizer | None, examples: int
    ) -> tuple[Effort | None, Effort | None]:
        """One `Optimizer` in both places has one time limit for both."""
        if objectives is not None and objectives is boxes:
            shared = Effort(objectives, Clock(objectives.seconds, 2 * examples))
            return shared, shared
        own = [Effort(s, Clock(s.seconds, examples)) if s else None for s in (objectives, boxes)]
        return own[0], own[1]

    def run(
        self, problem: Problem, network: DualNetwork, policy: Policy, start: Parameters, upper: bool
    ) -> Bounds:
        """`start` has `policy`'s α over the network's boxes, and the β and γ to go on from."""
        # An upper bound that the lower one passes is what shows a domain to be empty.
        for_upper = Parameters(start.alpha) if upper or self.supplied else None
        first = evaluate(problem, network, start, for_upper, self.budget)
        unknown = torch.full_like(first.lower, math.inf)
        known = Interval(first.lower, unknown if first.upper is None else first.upper)
        network = replace(network, empty=first.empty)
        max_work = self.boxes.settings.max_work if self.boxes else None
        if self.boxes and max_work is None:
            max_work = math.inf if self.boxes_asked_for else AFFORDABLE_WORK
        groups = groups_of(network, self.plan, problem.objectives, self.budget, max_work)
        parts, done, batch = [], 0, len(problem.like)
        for group in groups:
            own, done = group.examples, done + len(group.examples)
            during = replace(self, budget=self.budget.during(done - len(own), done, batch))
            arguments = problem[own], network[own], policy[own], start.pick(own), known.pick(own)
            parts.append(during._improve(group, *arguments, upper))
        order = torch.cat([group.examples for group in groups]).argsort() if batch > 1 else None
        result = join(parts, order=order)
        history = result.convergence if is_condensable(network) else None
        if history is not None and self.boxes is None:
            history = replace(history, ceiling=None)
        # Where the start's bound has stayed the best, it is the start's plane that attains it.
        planes = {
            side: first._planes[side].where(
                (getattr(first, side) == getattr(result, side))[..., None], plane
            )
            for side, plane in result._planes.items()
        }
        return replace(result, convergence=history, _planes=planes)

    def _improve(
        self,
        group: Group,
        problem: Problem,
        network: DualNetwork,
        policy: Policy,
        start: Parameters,
        known: Interval,
        upper: bool,
    ) -> Bounds:
        if self.boxes is not None and not group.tightened:
            self.boxes.forgo(len(group.examples))
        with torch.no_grad():
            # A copy, so that nothing which autograd did not record is kept for the last pass.
            share = BOXES_SHARE if group.tightened else 0.0
            domains = Domains(
                network.copy(), self.plan, self.budget.during(0, share), self.supplied
            )
            domains.prepare(group.condensed, self.boxes if group.tightened else None)
        for_lower = start
        if group.tightened:
            network = replace(network.copy(), boxes=domains.network.boxes)
            for_lower = replace(start, alpha={})  # the methods start from CROWN by themselves
            if policy.rule != "crown" or self.objectives is None:
                for_lower = policy.completed(start, problem, network)
        network = replace(network, empty=domains.network.empty)
        for_upper = Parameters(for_lower.alpha) if upper else None
        if self.objectives is None:
            return evaluate(problem, network, for_lower, for_upper, self.budget)

        effort = self.objectives.times(1 / (1 + upper))
        with torch.no_grad():
            for_lower, history = domains.objectives(problem, 1, for_lower, known, effort)
            if for_upper is not None:
                self.budget.meter.show((1 + share) / 2)
                effort = effort.undecided()
                for_upper, _ = domains.objectives(problem, -1, for_upper, known, effort)
        # Tighter boxes can mislead a policy, and few steps may not have made up for it.
        found = evaluate(problem, network, for_lower, for_upper, self.budget, known)
        self.budget.meter.show(1)
        return replace(found, convergence=history)
