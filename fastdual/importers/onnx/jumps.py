"""Refuses a constant that jumps with a rounding that the standard leaves to the runtime.

The floor of 30 × 0.1, summed in float32, is 2 in one order and 3 in another. So the nodes that lead
to a jump run again, with each such result moved within its leeway.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import onnx
from numpy import ndarray

from fastdual.graph.constants import Constant
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower.builder import reachable
from fastdual.importers.onnx.call import attribute_values
from fastdual.importers.onnx.folding import as_run
from fastdual.importers.onnx.leeway import has_leeway, leeway, ops
from fastdual.importers.onnx.reference import is_floating, run_node

VARIANTS = 16
_STEPPED = ops("Ceil Floor Hardmax QuantizeLinear Round Sign")
_PIECEWISE = ops("Mod OneHot Range Shrink ThresholdedRelu Unique")
_BLIND_TO_VALUES = ops("EyeLike Shape Size")
# Their later operands say how many entries of the first to take, and which.
_RESAMPLING = ops("Resize RoiAlign Upsample")

Variant = dict[Constant, ndarray]  # the constants that differ from ours


@dataclass(frozen=True, eq=False)
class _Step:
    node: onnx.NodeProto
    source: str
    operands: Mapping[str, Constant]
    results: Sequence[Constant]
    opset: int
    place: int  # in the order of the file

    def arrays(self, variant: Variant) -> dict[str, ndarray]:
        return {name: variant.get(x, as_run(x)) for name, x in self.operands.items()}

    def run(self, variant: Variant) -> list[ndarray]:
        if any(x in variant for x in self.operands.values()):
            return run_node(self.node, self.arrays(variant), self.opset)
        return [*map(as_run, self.results)]

    @cached_property
    def leeways(self) -> list[ndarray]:
        if not has_leeway(self.node):
            return [np.zeros(())] * len(self.results)
        return leeway(self.node, self.arrays({}), self.run({}), self.opset)

    def pieces(self, variant: Variant) -> list[ndarray]:
        """What says on which side of its jumps each result lies."""
        op, results = self.node.op_type, self.run(variant)
        if op == "GridSample":  # The nearest entry, as a number that no rounding moves.
            arrays = self.arrays(variant)
            x = arrays[self.node.input[0]]
            arrays[self.node.input[0]] = np.arange(1.0, x.size + 1).reshape(x.shape)
            return run_node(self.node, arrays, self.opset)
        if op in ("Shrink", "ThresholdedRelu"):
            return [results[0] == 0]
        if op == "Pow" and is_floating(results[0].dtype):
            return [np.isnan(results[0])]
        if op == "Mod":
            x, y = (self.arrays(variant)[name].astype(np.float64) for name in self.node.input)
            return [np.round((x - results[0]) / y)]
        if op == "OneHot":
            return [results[0] == self.arrays(variant)[self.node.input[2]][1]]
        return [y.astype(float) if _is_discrete(op, y) else np.array(y.shape) for y in results]


@dataclass
class Jumps:
    """Follows the folded nodes of one file. Nothing is computed until a jump needs it."""

    _made_by: dict[Constant, _Step] = field(default_factory=dict)  # those that may differ

    def follow(
        self,
        node: onnx.NodeProto,
        source: str,
        operands: Mapping[str, Constant],
        results: Sequence[Constant],
        opset: int,
    ) -> None:
        op = node.op_type
        if op in _BLIND_TO_VALUES:
            return
        names = [name for name in node.input[: 1 if op == "CastLike" else None] if name]
        loose = [operands[name] for name in names if operands[name] in self._made_by]
        if op in _RESAMPLING:
            self.require_fixed(*(operands[name] for name in names[1:]))
        step = _Step(node, source, operands, results, opset, len(self._made_by))
        smooth = [y for y in results if not _is_discrete(op, as_run(y))]
        jumps = op in _PIECEWISE or len(smooth) < len(results)
        if op == "Pow" and operands[names[1]] in loose:  # A negative base needs a whole exponent.
            jumps |= bool((as_run(operands[names[0]]) < 0).any())
        if op == "GridSample":
            jumps = attribute_values(node.attribute).get("mode") == "nearest"
        if loose and jumps:
            self._require_same(step.pieces, loose)
        if loose or has_leeway(node):
            self._made_by.update(dict.fromkeys(smooth, step))

    def require_fixed(self, *constants: Constant) -> None:
        """For an operand whose last bit can matter, such as an exponent."""

        def values(variant: Variant) -> list[ndarray]:
            return [variant.get(x, as_run(x)).astype(float) for x in constants]

        self._require_same(values, constants)

    @np.errstate(all="ignore")
    def _require_same(
        self, pieces: Callable[[Variant], list[ndarray]], operands: Sequence[Constant]
    ) -> None:
        """No variant of `operands` may change their `pieces`."""
        steps = self._leading_to(operands)
        causes = [step.source for step in steps if any(most.any() for most in step.leeways)]
        ours = pieces({})
        for variant in _variants(steps) if causes else ():
            if not all(map(partial(np.array_equal, equal_nan=True), ours, pieces(variant))):
                raise RuntimeDependent(
                    f"its result jumps with the rounding of {' or '.join(causes[-3:])}, in which "
                    "runtimes differ; store the value that you mean as a constant, and export the "
                    "model again"
                )

    def _leading_to(self, constants: Iterable[Constant]) -> list[_Step]:
        def makers(results: Iterable[Constant]) -> list[_Step]:
            return [self._made_by[y] for y in results if y in self._made_by]

        steps = reachable(makers(constants), lambda step: makers(step.operands.values()))
        return sorted(steps, key=lambda step: step.place)


def _variants(steps: Sequence[_Step]) -> Iterator[Variant]:
    random = np.random.default_rng(0)
    for index in range(VARIANTS):
        variant: Variant = {}
        for step in steps:
            for result, y, most in zip(step.results, step.run(variant), step.leeways, strict=True):
                # Everything moves up in the first variant, and down in the second.
                share = (1, -1)[index] if index < 2 else random.uniform(-1, 1, most.shape)
                moved = np.asarray(y + share * most).astype(y.dtype) if most.any() else y
                if moved is not as_run(result):
                    variant[result] = moved
        yield variant


class RuntimeDependent(UnsupportedError):
    """Its message has its own remedy, since no layer would help."""


def _is_discrete(op: str, result: ndarray) -> bool:
    """A float of one byte is as coarse as an integer."""
    return op in _STEPPED or not is_floating(result.dtype) or result.itemsize == 1
