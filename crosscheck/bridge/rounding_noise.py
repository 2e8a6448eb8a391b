"""How far the original model's own rounding can move its output from that of its graph.

That depends on the network, since terms may cancel and a layer may magnify an error. So it is
measured, by running the graph with an error of the usual size in each node. No proof rests on it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import fastdual
from fastdual.graph import Constant, Evaluator, Interval
from fastdual.layers import Affine, Layer, Nonlinear

ROUNDINGS_PER_SUM = 8
NOISY_RUNS = 12
MARGIN = 8  # over the widest error of those runs
OVERFLOW = 1.01  # times the largest number. A mask at that number stays below it.


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Two values that are not finite count as equal: what follows an overflow is arbitrary."""
    finite = a.isfinite(), b.isfinite()
    return (a - b).abs().where(finite[0] & finite[1], 0.0).where(finite[0] == finite[1], math.inf)


class Sizes(NamedTuple):
    """For each entry of a node: the size of its value, and that of all the terms of its sum."""

    value: Tensor
    terms: Tensor

    @classmethod
    def of(cls, layer: Layer | None, values: Mapping[str, Tensor], y: Tensor) -> "Sizes":
        """An input has no layer."""
        size = y.abs()
        inputs = [values[source] for source in layer.node.inputs] if layer else []
        if isinstance(layer, Affine):
            return cls(size + layer.bias(y).abs(), layer.terms(*(x.abs() for x in inputs)))
        if not isinstance(layer, Nonlinear):
            return cls(size, size)
        if not layer.is_built_in:
            # Its formula may cancel, as exp(x) − 1 does. `hidden_size` allows for the worst, which
            # would let a wrong layer pass.
            return cls(size, size + 1)
        return cls(size, size + layer.hidden_size(*(Interval(x, x) for x in (y, *inputs))))


class Limits(NamedTuple):
    """The worst of the original's precisions."""

    eps: float
    smallest: float
    largest: float
    sums: torch.dtype  # Half precision too adds up in float32.

    @classmethod
    def of(cls, dtypes: Sequence[torch.dtype]) -> "Limits":
        infos = [torch.finfo(dtype) for dtype in (*dtypes, torch.float64)]
        eps, smallest = max(i.eps for i in infos), max(i.eps * i.tiny for i in infos)
        sums = torch.float64 if eps == infos[-1].eps else torch.float32
        return cls(eps, smallest, min(info.max for info in infos), sums)

    def rounding(self, sizes: Sizes) -> Tensor:
        in_sums = torch.finfo(self.sums).eps * sizes.terms + self.smallest
        return self.eps * sizes.value + ROUNDINGS_PER_SUM * in_sums


def explained(
    graph: fastdual.Graph, exact: Mapping[str, Tensor], original: Tensor, limits: Limits
) -> Tensor:
    """Where rounding or an overflow can lead to `original`. `exact` has every node in float64."""
    output = exact[graph.output].flatten(1)
    layers = graph.bind(output)
    sizes = {name: Sizes.of(layers.get(name), exact, y) for name, y in exact.items()}

    def beyond(limit: float, tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([(y.abs() > limit).flatten(1).any(1) for y in tensors]).any(0)[:, None]

    may_overflow = beyond(limits.largest, (size.terms for size in sizes.values()))
    found = beyond(OVERFLOW * limits.largest, exact.values()) | (
        may_overflow & ~original.isfinite()
    )
    errors = {name: limits.rounding(size) for name, size in sizes.items()}
    apart = distance(original, output)
    for run in _rounded_runs(graph, layers, exact, errors, limits):
        moved = distance(run.flatten(1), output)
        # A run that is NaN or infinite says nothing of how far apart two finite values can be.
        found = found | ((apart <= MARGIN * moved) & (moved.isfinite() | apart.isinf()))
        if found.all():
            break
    return found


def _rounded_runs(
    graph: fastdual.Graph,
    layers: Mapping[str, Layer],
    exact: Mapping[str, Tensor],
    errors: Mapping[str, Tensor],
    limits: Limits,
) -> Iterator[Tensor]:
    """The graph's output in the original's precision, and then with random errors."""
    yield graph(*(exact[name].to(limits.sums) for name in graph.inputs))
    like, generator = exact[graph.output], torch.Generator().manual_seed(0)

    def noisy(name: str, y: Tensor, alike: bool) -> Tensor:
        y = y + errors[name] * _normal(() if alike else y.shape, like, generator)
        return y.where(~(y.abs() > limits.largest), y * math.inf)

    # Equal entries round alike, and then their errors do not average out.
    for alike in (False, True) * (NOISY_RUNS // 2):
        evaluate = _NoisyEvaluator(
            graph.lookup, like.dtype, like.device, eps=limits.eps, generator=generator
        )
        values = {name: noisy(name, exact[name], alike) for name in graph.inputs}
        undefined = like.new_zeros(len(like), dtype=torch.bool)
        for name, layer in layers.items():
            node = layer.node
            if node.op == "scale_shift":
                layer = type(layer)(node, {key: evaluate(c) for key, c in node.weights.items()})
            y = layer.forward(*(values[source] for source in node.inputs))
            # An error can leave a root's domain. The original may do so too, or stay inside.
            outside = y.isnan() & ~exact[name].isnan()
            undefined |= outside.reshape(len(y), -1).any(1)
            values[name] = noisy(name, exact[name].where(outside, y), alike)
        yield values[graph.output]
        if undefined.any():
            yield like.flatten(1).masked_fill(undefined[:, None], math.nan)


@dataclass
class _NoisyEvaluator(Evaluator):
    """A recipe can cancel too, as that for the shift of a batch normalisation does."""

    eps: float = field(kw_only=True)
    generator: torch.Generator = field(kw_only=True)

    def __call__(self, constant: Constant) -> Tensor:
        value = super().__call__(constant)
        if constant.own_dtype or not value.is_floating_point():
            return value
        return value * (1 + self.eps * _normal(value.shape, value, self.generator))


def _normal(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=generator, device="cpu").to(like)
