"""Lowers Einsum to a chain of matrix products."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdual.graph.constants import Constant, derive
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.onnx.call import Call


@dataclass(frozen=True)
class _Term:
    x: Operand
    labels: list[str]  # one for each axis, all different

    def lengths(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Operand:
        return lowering.permute(self.x, [self.labels.index(label) for label in labels])

    def grouped(self, *groups: list[str]) -> Operand:
        """With one axis for each group of labels."""
        x = self.ordered([label for group in groups for label in group])
        return lowering.reshape(x, [math.prod(self.lengths(group)) for group in groups])

    def summed_to(self, needed: Sequence[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        if not axes:
            return self
        kept = [label for label in self.labels if label in needed]
        if isinstance(self.x, Value):
            return _Term(lowering.sum_over(self.x, axes, keepdim=False), kept)
        return _Term(derive(lambda w: w.sum(axes), self.x), kept)


def einsum(call: Call) -> Operand:
    equation, factors = call.attributes["equation"].replace(" ", ""), [*call.operands.values()]
    # torch checks the equation, and says what shape comes out.
    shape = torch.einsum(equation, *(torch.zeros(x.shape) for x in factors)).shape
    left, arrow, right = equation.partition("->")
    pairs = zip(factors, left.split(","), strict=True)
    terms = [_term(x, _labels(text, len(x.shape))) for x, text in pairs]
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    wanted = _labels(right, len(shape))
    # With an activation in front, every product has one.
    result, *others = sorted(terms, key=lambda term: isinstance(term.x, Constant))
    while others:
        other, *others = others
        needed = [*wanted, *(label for term in others for label in term.labels)]
        result = _product(result, other, needed)
    ordered = result.summed_to(wanted).ordered([i for i in wanted if i in result.labels])
    return lowering.reshape(ordered, shape)


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis get numbers, from its end, so that they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *map(str, range(rank - len(before + after), 0, -1)), *after]


def _term(x: Operand, labels: list[str]) -> _Term:
    """Without the axes of length 1, which broadcast, and with diagonals taken."""
    long = {axis: label for axis, label in enumerate(labels) if x.shape[axis] > 1}
    x = lowering.reshape(x, [x.shape[axis] for axis in long])
    distinct = list(dict.fromkeys(long.values()))
    if len(distinct) == len(long):
        return _Term(x, distinct)
    axes = [distinct.index(label) for label in long.values()]

    def diagonal(z: Tensor) -> Tensor:
        return torch.einsum(z, axes, list(range(len(distinct))))

    return _Term(lowering.rearrange(x, diagonal), distinct)


def _product(a: _Term, b: _Term, needed: list[str]) -> _Term:
    a, b = a.summed_to([*needed, *b.labels]), b.summed_to([*needed, *a.labels])
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    y = lowering.matmul(a.grouped(stack, rows, inner), b.grouped(stack, inner, columns))
    shape = [*a.lengths(stack + rows), *b.lengths(columns)]
    return _Term(lowering.reshape(y, shape), stack + rows + columns)
