"""Makes a failing sample small: few examples, rows and entries, and round numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from crosscheck.testing.samples import Sample
from crosscheck.testing.subject import Subject
from crosscheck.testing.trial import Check, Violation
from fastdual.graph import Shape
from fastdual.layers import Nonlinear

# A smaller case must still fail by this many times the rounding allowed, if the first one did.
CLEARLY = 100.0
ENTRIES_TRIED = 24
HALVED_ABOVE = 64  # examples, which are too many to try one by one

Change = Callable[[Tensor], Tensor]


def _whole_up_to(most: int) -> Change:
    return lambda z: z.round().clamp(-most, most)


SMALLER_INPUTS: tuple[Change, ...] = (
    torch.zeros_like,
    torch.sign,
    *map(_whole_up_to, (2, 3, 5, 10, 100, 1000)),
)


@dataclass
class Shrinker:
    """Tries one simplification after another, and keeps each under which the check still fails."""

    check: Check
    subject: Subject
    sample: Sample
    violation: Violation
    attempts: int

    def run(self) -> None:
        while len(self.sample.v) > HALVED_ABOVE and self._halve():
            pass
        self._fewer(Sample.examples, 0)
        self._fewer(Sample.rows, 1)
        # A layer may rightly refuse other shapes, which would pass for the same exception.
        if self.check.on_the_layer and self.violation.error is None:
            while any(self._accept(*smaller) for smaller in self._smaller_shapes()):
                pass
        for _ in range(2):
            self._simplify_duals_and_alpha()
            self._simplify_inputs()

    def _accept(self, sample: Sample, subject: Subject | None = None) -> bool:
        if self.attempts <= 0:
            return False
        self.attempts -= 1
        found = self.check.run(subject or self.subject, sample)
        if (
            found is None
            or type(found.error) is not type(self.violation.error)
            or found.excess < min(self.violation.excess / 2, CLEARLY)
        ):
            return False
        self.subject, self.sample, self.violation = subject or self.subject, sample, found
        return True

    def _halve(self) -> bool:
        count = len(self.sample.v)
        halves = [*range(count // 2)], [*range(count // 2, count)]
        return any(self._accept(self.sample.examples(half)) for half in halves)

    def _fewer(self, select: Callable[[Sample, list[int]], Sample], axis: int) -> None:
        """Keep one example or row, the one that failed first, or else that one and one other."""
        count, index = self.sample.v.shape[axis], self.violation.index
        blamed = index[axis] if len(index) > axis and index[axis] < count else 0
        choices = [[blamed], *([i] for i in range(count) if i != blamed)]
        choices += [sorted([blamed, i]) for i in range(count) if i != blamed]
        any(self._accept(select(self.sample, kept)) for kept in choices if len(kept) < count)

    def _smaller_shapes(self) -> Iterator[tuple[Sample, Subject]]:
        """Cut one axis of some inputs, all of one length, to one entry or by one entry."""
        shapes = self.subject.case.shapes
        if self.subject.case.output_shape is not None:
            return
        for axes in product(*([*range(-len(shape), 0), 0] for shape in shapes)):
            lengths = {shape[axis] for shape, axis in zip(shapes, axes, strict=True) if axis}
            if len(lengths) == 1 and (n := lengths.pop()) > 1:
                singles = [[i] for i in range(n)]
                others = [[j for j in range(n) if j != i] for i in range(n) if n > 2]
                for kept in singles + others:
                    if (smaller := self._cut(axes, n, kept)) is not None:
                        yield smaller

    def _cut(self, axes: tuple[int, ...], n: int, kept: list[int]) -> tuple[Sample, Subject] | None:
        """`axes` has an axis from the end for each input, or 0 to leave that input alone."""

        def cut(tensor: Tensor, axis: int) -> Tensor:
            fits = axis and tensor.dim() >= -axis and tensor.shape[axis] == n
            return tensor.index_select(axis, torch.tensor(kept)) if fits else tensor

        def fit(tensor: Tensor, shape: Shape) -> Tensor:
            for axis in range(-len(shape), 0):
                if tensor.shape[axis] != shape[axis]:
                    tensor = cut(tensor, axis).narrow(axis, 0, shape[axis])
            return tensor

        old, case = self.sample, self.subject.case
        lower, upper, point = (tuple(map(cut, p, axes)) for p in (old.lower, old.upper, old.point))
        weights = {key: cut(weight, min(axes)) for key, weight in case.weights.items()}
        if "reference" in self.check.reads and any(
            weight is not case.weights[key] for key, weight in weights.items()
        ):
            return None  # the reference has its own copy of the weights
        shapes = tuple(tuple(end.shape[1:]) for end in lower)
        subject = Subject(self.subject.layer, replace(case, shapes=shapes, weights=weights))
        try:
            layer, v, alpha = subject.build(torch.float64), fit(old.v, subject.shape), old.alpha
            if isinstance(alpha, Tensor) and isinstance(layer, Nonlinear):
                has_slopes = "slopes" in self.check.reads
                alpha = fit(alpha, subject.shape if has_slopes else layer.alpha_shape(v))
        except Exception:
            return None  # the layer has no such shape
        return Sample(lower, upper, point, v, alpha, old.dtype), subject

    def _simplify_duals_and_alpha(self) -> None:
        if "v" in self.check.reads:
            zero = (torch.zeros_like, torch.sign)
            self._simplify([self.sample.v], lambda v: replace(self.sample, v=v), zero)
        alpha = self.sample.alpha
        if isinstance(alpha, Tensor) and {"alpha", "slopes"} & set(self.check.reads):
            named = ("crown", "wong-kolter", 0.0, 1.0) if "alpha" in self.check.reads else ()
            if not any(self._accept(replace(self.sample, alpha=name)) for name in named):
                self._simplify([alpha], lambda a: replace(self.sample, alpha=a), ())

    def _simplify_inputs(self) -> None:
        """Every change is monotone and meets l, z and u alike, so z stays in its box."""
        for position in range(len(self.sample.lower)):
            old = self.sample
            ends = [old.lower[position][:, None], old.upper[position][:, None]]
            joined = torch.cat([*ends, old.point[position]], 1).movedim(1, 0)
            self._simplify(list(joined), partial(self._with_input, position), SMALLER_INPUTS)

    def _with_input(self, position: int, lower: Tensor, upper: Tensor, *rows: Tensor) -> Sample:
        def put(old: tuple[Tensor, ...], new: Tensor) -> tuple[Tensor, ...]:
            return (*old[:position], new.clamp(*self._domain), *old[position + 1 :])

        old, point = self.sample, torch.stack(rows, 1)
        return replace(
            old,
            lower=put(old.lower, lower),
            upper=put(old.upper, upper),
            point=put(old.point, point),
        )

    @property
    def _domain(self) -> tuple[float, float]:
        return self.subject.case.domain if self.check.on_the_layer else (-math.inf, math.inf)

    def _simplify(
        self,
        tensors: list[Tensor],
        rebuild: Callable[..., Sample],
        first: tuple[Change, ...],
    ) -> None:
        """Apply the plainest change that keeps the failure: to all entries, then to each."""
        changes = list(first)
        changes += [partial(torch.round, decimals=places) for places in range(4)]
        changes += [partial(significant, digits=digits) for digits in (1, 2, 3, 5)]
        places = torch.arange(tensors[0].numel()).reshape(tensors[0].shape)
        singles = (places == i for i in range(min(places.numel(), ENTRIES_TRIED)))
        for chosen in (places >= 0, *singles):
            if self.attempts <= 0:
                return
            for change in changes:
                changed = [change(tensor).where(chosen, tensor) + 0.0 for tensor in tensors]
                if all(map(torch.equal, changed, tensors)):
                    break  # they are this plain already
                if self._accept(rebuild(*changed)):
                    tensors = changed
                    break


def significant(tensor: Tensor, digits: int) -> Tensor:
    return tensor.clone().apply_(lambda number: float(f"{number:.{digits}g}"))
