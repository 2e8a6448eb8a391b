"""One condensed LP under many choices of ReLU splits, and the ascent on its α and β.

This is β-CROWN (Wang et al., 2021) on unstable neurons alone. A neuron with the sign σ = ±1 is held
to σz ≥ 0 by a β ≥ 0, and one with σ = 0 has an α, so one parameter serves for either. A step is one
backward pass and one forward pass to its minimiser, at which ∂J/∂α = [a]₊z and ∂J/∂β = −σz.

It works in float32 and proves nothing. Domains lie along the last axis, as sparse products want.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdual.graph.interval import Interval
from fastdual.layers.relu import chord_slope
from fastdual.optimize.adam import Adam, Schedule
from fastdual.optimize.condensed.lp import Rows
from fastdual.regions.coordinates import Coordinates, Cube

SPARSE_BELOW = 0.2  # the share of nonzero entries, as a convolution's windows leave them
STEP_ENTRIES = 1 << 20  # that one step passes over, on a CPU
BETA_PACE = 4.0  # beside α's rate, as a share of the dual that arrives at the neuron
NEWEST_PACE = 2.0  # and that of the last split's β, which starts at 0, beside the others'
WEIGHT_PACE = 0.5
LATEST_SHARE = 0.3  # of each step in the pressure
LEAST_RISE = 0.01  # of its gap, by which a half counts as above its parent
REPACK_BELOW = 0.75


class Block(NamedTuple):
    """Affine functions of t and of the outputs of the neurons before them."""

    matrix: Tensor
    transposed: Tensor
    bias: Tensor  # (functions, 1)


class Objective(NamedTuple):
    """Σ weight·(function + offset) over some of a block's functions. Tensors are (terms, domains).

    Several terms stand for their largest, and the ascent moves their weights on the simplex.
    """

    block: Block
    terms: Tensor
    offsets: Tensor


class Parents(NamedTuple):
    """For each domain, the J of the one that it is a half of, and the neuron that was split."""

    value: Tensor
    neuron: Tensor


class _Iterate(NamedTuple):
    """Each tensor ends with the axis of the domains."""

    value: Tensor  # J
    parameters: Tensor
    weights: Tensor
    arriving: Tensor  # a, the cost of each neuron's output


class Ascended(NamedTuple):
    """Each tensor ends with the axis of the domains."""

    value: Tensor  # the best J, and what gives it
    parameters: Tensor
    weights: Tensor
    # How much each neuron's chord has counted, as a mean of [a]₋ in which late steps weigh most.
    # The best pass alone can hand nothing back, and then says nothing about where to split.
    pressure: Tensor


class _Pass(NamedTuple):
    """What a backward pass leaves for the forward one."""

    costs: Tensor  # of t, and then of y
    slopes: Tensor  # of the lines that it chose
    below: Tensor  # 1 where that is the lower line


class _Lines(NamedTuple):
    """What the signs fix. Each is (neurons, domains)."""

    sign: Tensor
    free: Tensor
    chord: Tensor  # its slope
    height: Tensor  # the chord's, at 0


@dataclass(frozen=True, eq=False)
class SplitLP:
    region: Coordinates  # of one example
    columns: Tensor  # the coordinates that can move
    blocks: tuple[Block, ...]
    box: Interval  # (neurons, 1)

    @staticmethod
    def empty(region: Coordinates) -> SplitLP:
        columns = torch.arange(region.size, device=region.origin.device)
        if type(region) is Cube:
            columns = region.scale.flatten().float().nonzero()[:, 0]
        none = region.origin.new_zeros(0, 1).float()
        return SplitLP(region, columns, (), Interval(none, none))

    @property
    def neurons(self) -> int:
        return len(self.box.lower)

    @cached_property
    def heights(self) -> Tensor:
        """Those of the chords at 0, (neurons, 1)."""
        return -chord_slope(*self.box) * self.box.lower

    @property
    def block_sizes(self) -> list[int]:
        return [len(block.bias) for block in self.blocks] or [0]

    @property
    def domains_at_once(self) -> int:
        return max(2, STEP_ENTRIES // (len(self.columns) + 8 * self.neurons + 64))

    def crown(self, count: int) -> Tensor:
        return (self.box.upper > -self.box.lower).float().repeat(1, count)

    def block(self, rows: Rows) -> Block:
        of_t = rows.t[0] if len(self.columns) == self.region.size else rows.t[0][:, self.columns]
        return _block(torch.cat([of_t.float(), rows.y[0].float()], 1), rows.constant.T.float())

    def part(self, block: Block, rows: Tensor) -> Block:
        """Some rows of a block, with zeros for the neurons that were added after it was made."""
        missing = len(self.columns) + self.neurons - block.matrix.shape[1]
        if not missing and rows.all():
            return block
        return _block(F.pad(block.matrix.to_dense()[rows], (0, missing)), block.bias[rows])

    def with_block(self, block: Block, box: Interval) -> SplitLP:
        """One more layer, whose box is (1, its neurons)."""
        ends = (torch.cat([old, new.T.float()]) for old, new in zip(self.box, box, strict=True))
        return replace(self, blocks=(*self.blocks, block), box=Interval(*ends))

    def value(self, goal: Objective, sign: Tensor, parameters: Tensor, weights: Tensor) -> Tensor:
        return self._backward(goal, self._lines(sign), parameters, weights)[0].value

    def minimiser(
        self, goal: Objective, sign: Tensor, parameters: Tensor, weights: Tensor
    ) -> Tensor:
        """(domains, coordinates)."""
        _, backward = self._backward(goal, self._lines(sign), parameters, weights)
        own = self._minimise_(backward.costs[: len(self.columns)])
        return own.new_zeros(own.shape[1], self.region.size).index_copy_(1, self.columns, own.T)

    def ascend(
        self,
        goal: Objective,
        sign: Tensor,
        parameters: Tensor,
        weights: Tensor,
        levels: Tensor,
        schedule: Schedule,
        steps: int,
        parents: Parents | None = None,
    ) -> Ascended:
        """A domain stops once its J is above its level.

        The half of a split also stops after a round that closed little of its gap, but not while
        it is level with its parent: a whole line of descendants would then stall.
        """
        lines, places = self._lines(sign), torch.arange(len(levels), device=levels.device)
        adams = Adam(parameters.clone(), schedule), Adam(weights.clone(), schedule)
        first, backward = self._backward(goal, lines, parameters, weights)
        before = first.value.nan_to_num(-torch.inf, -torch.inf)
        start = before.clone(), parameters.clone(), weights.clone(), first.arriving.neg().relu_()
        result = best = Ascended(*start)
        pace = self._pace(lines, first.arriving, parents)
        cap = torch.finfo(sign.dtype).max * (1 - lines.free) + lines.free
        for step in range(steps):
            if parents is not None and step % schedule.round == 0:
                gap = levels - best.value
                is_slow = best.value - before < schedule.least_gain * gap
                has_risen = best.value - parents.value[places] > LEAST_RISE * gap
                if step > schedule.round:
                    levels = levels.masked_fill(is_slow & has_risen, -torch.inf)
                before = best.value.clone()
            (running,) = (best.value <= levels).nonzero().T
            if not len(running):
                break
            if len(running) < REPACK_BELOW * len(levels):
                _write(result, places, best)
                kept = partial(_kept, domains=running)
                places, levels, pace, cap, before = map(kept, (places, levels, pace, cap, before))
                goal = Objective(goal.block, kept(goal.terms), kept(goal.offsets))
                lines, best = _Lines(*map(kept, lines)), Ascended(*map(kept, best))
                backward = _Pass(*map(kept, backward))
                for own in adams:
                    own.select(kept)
            parameters, weights = (own.point for own in adams)
            of_parameters, of_weights = self._gradients(goal, lines, weights, backward)
            adams[0].step(of_parameters, pace)
            torch.minimum(parameters.relu_(), cap, out=parameters)
            if of_weights is not None:
                adams[1].step(of_weights, weights.new_tensor(WEIGHT_PACE))
                weights.relu_().add_(1e-12).div_(weights.sum(0))
            new, backward = self._backward(goal, lines, parameters, weights)
            better = (new.value > best.value) & new.value.isfinite()
            for old, latest in zip(best[:3], new[:3], strict=True):
                torch.where(better, latest, old, out=old)
            best.pressure.lerp_(new.arriving.neg().relu_(), LATEST_SHARE)
        _write(result, places, best)
        return result

    def _lines(self, sign: Tensor) -> _Lines:
        free, slope = 1 - sign.abs(), chord_slope(*self.box)
        return _Lines(sign, free, sign.relu().addcmul_(free, slope), free * self.heights)

    def _pace(self, lines: _Lines, arriving: Tensor, parents: Parents | None) -> Tensor:
        size = arriving.abs()
        for part in size.split(self.block_sizes):
            part += part.mean(0)
        if parents is not None:
            newest = parents.neuron[None]
            size.scatter_(0, newest, NEWEST_PACE * size.gather(0, newest))
        return torch.lerp(size.mul_(BETA_PACE), lines.free, lines.free)

    def _backward(
        self, goal: Objective, lines: _Lines, parameters: Tensor, weights: Tensor
    ) -> tuple[_Iterate, _Pass]:
        seed = weights.new_zeros(len(goal.block.bias), weights.shape[1])
        seed.scatter_add_(0, goal.terms, weights)
        costs, inputs = goal.block.transposed @ seed, len(self.columns)
        value = (goal.block.bias.T @ seed)[0] + (weights * goal.offsets).sum(0)
        slopes = lines.sign.relu().addcmul_(lines.free, parameters)
        nu, below, stop = (lines.sign * parameters).neg_(), torch.empty_like(slopes), self.neurons
        for block in reversed(self.blocks):
            own = slice(stop - len(block.bias), stop)
            arriving = costs[inputs + own.start : inputs + stop]
            torch.gt(arriving, 0, out=below[own])
            torch.lerp(lines.chord[own], slopes[own], below[own], out=slopes[own])
            nu[own].addcmul_(arriving, slopes[own])
            costs[: inputs + own.start].addmm_(block.transposed, nu[own])
            value += (block.bias.T @ nu[own])[0]
            stop = own.start
        of_t, arriving = costs[:inputs], costs[inputs:]
        value += arriving.clamp(max=0).mul_(lines.height).sum(0)
        value += self.region.least(of_t.T[None])[0]
        return _Iterate(value, parameters, weights, arriving), _Pass(costs, slopes, below)

    def _minimise_(self, costs: Tensor) -> Tensor:
        """The costs of t become the t at which they are least."""
        if type(self.region) is Cube:
            return costs.sign_().neg_()
        return costs.copy_(self.region.minimiser(costs.T[None])[0].T)

    def _gradients(
        self, goal: Objective, lines: _Lines, weights: Tensor, backward: _Pass
    ) -> tuple[Tensor, Tensor | None]:
        """Of J in the parameters, and in several terms' weights. The costs become t and y."""
        (state, slopes, below), inputs, start = backward, len(self.columns), 0
        self._minimise_(state[:inputs])
        gradient, z = (
            state[inputs:].relu().mul_(lines.free).sub_(lines.sign),
            torch.empty_like(slopes),
        )
        offsets = torch.addcmul(lines.height, lines.height, below, value=-1)
        for block in self.blocks:
            own = slice(start, start + len(block.bias))
            torch.addmm(block.bias, block.matrix, state[: inputs + start], out=z[own])
            y = state[inputs + start : inputs + own.stop]
            torch.addcmul(offsets[own], slopes[own], z[own], out=y)
            start = own.stop
        if len(weights) == 1:
            return gradient.mul_(z), None
        terms = torch.addmm(goal.block.bias, goal.block.matrix, state).gather(0, goal.terms)
        terms += goal.offsets
        return gradient.mul_(z), terms - (weights * terms).sum(0)


def _kept(tensor: Tensor, domains: Tensor) -> Tensor:
    return tensor.gather(-1, domains.expand(*tensor.shape[:-1], -1))


def _write(result: Ascended, places: Tensor, best: Ascended) -> None:
    for whole, part in zip(result, best, strict=True) if best is not result else ():
        whole.scatter_(-1, places.expand_as(part), part)


def _block(matrix: Tensor, bias: Tensor) -> Block:
    if matrix.count_nonzero() >= SPARSE_BELOW * matrix.numel():
        return Block(matrix, matrix.T, bias)
    down, across = (part.contiguous() for part in matrix.nonzero().T)
    values, (by_column, order) = matrix[down, across], across.sort(stable=True)
    transposed = _sparse(by_column, down[order], values[order], matrix.T.shape)
    return Block(_sparse(down, across, values, matrix.shape), transposed, bias)


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """The rows ascend. Indices have 32 bits, or the products would convert them at each call."""
    starts = torch.searchsorted(rows, torch.arange(shape[0] + 1, device=rows.device))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            starts.int(), columns.int(), values, shape, device=rows.device, check_invariants=False
        )
