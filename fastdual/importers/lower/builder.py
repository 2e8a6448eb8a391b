"""Collects nodes and names them. The operations on top of it are in `lowering`.

Importers follow one example through the model, so a `Value` has the model's own shape at batch
size 1, whichever axis that 1 is on. Its node drops a leading 1 and gains the real batch axis.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar, final

from torch import Tensor

from fastdual.graph.constants import Constant, Lookup
from fastdual.graph.dag import Graph
from fastdual.graph.errors import UnsupportedError
from fastdual.graph.node import INPUT, Node, UsersOp
from fastdual.graph.tensors import Shape

T = TypeVar("T")


@final
@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. Reshaping it costs no node until a layer needs one."""

    builder: Builder
    index: int
    shape: Shape

    @property
    def node(self) -> Node:
        """The node that holds the entries, which may be in another shape."""
        return self.builder.drafts[self.index].node

    def is_op(self, op: str) -> bool:
        """Whether the node is that built-in op, and not a user's of the same name."""
        return self.node.op == op and not isinstance(self.node.op, UsersOp)

    @property
    def sources(self) -> list[Value]:
        """The inputs of that node."""
        return [self.builder.value_at(i) for i in self.builder.drafts[self.index].inputs]


# A rule gets the value of a node, and gives another way to compute it, or None.
Rule = Callable[[Value], Value | None]


def per_example(shape: Shape) -> Shape:
    """A node's shape: without the traced batch axis, but with at least one axis."""
    return shape[1:] if len(shape) > 1 and shape[0] == 1 else shape or (1,)


def reachable(starts: Iterable[T], sources: Callable[[T], Iterable[T]]) -> set[T]:
    """`starts`, their `sources`, the sources of those, and so on."""
    found, waiting = set(), list(starts)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += sources(item)
    return found


def unbound(*_: object) -> NoReturn:
    """Stands for the lookup or the original of a graph that has none."""
    raise AssertionError("the graph has no module")


@dataclass(frozen=True)
class _Draft:
    """A node before it has its final name. `step` numbers the op of the model that made it."""

    node: Node
    inputs: tuple[int, ...]
    step: int


class Builder:
    def __init__(self) -> None:
        self.drafts: list[_Draft] = []
        self._reshaped: dict[tuple[int, Shape], int] = {}
        self._renamed: dict[int, str] = {}
        self._label, self._source, self._step = "", "", 0
        self._within_step = False

    def begin(self, label: str, source: str) -> None:
        """Start one step of the model. Its last node will be named `label`."""
        if not self._within_step:
            self._label, self._source, self._step = label, source, self._step + 1

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """The steps begun within this are parts of the current one, and go by its name."""
        before, self._within_step = self._within_step, True
        try:
            yield
        finally:
            self._within_step = before

    def begin_again(self) -> None:
        """Start another result of the current step, such as the next part of a split."""
        self.begin(self._label, self._source)

    def input(self, name: str, shape: Shape, traced_shape: Shape) -> Value:
        """An input that users pass as (batch, *shape) and the model sees as `traced_shape`."""
        self.begin(name, name)
        return Value(self, self._append(INPUT, tuple(shape), ()), tuple(traced_shape))

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Sequence[int],
        weights: Mapping[str, Constant | None] | None = None,
        /,
        **options: Any,
    ) -> Value:
        """A node of `op` with the traced output shape `shape`. Its options may have any name."""
        if 0 in shape:
            raise UnsupportedError(
                f"{self._source} gives an empty tensor; remove it from the model"
            )
        sources = tuple(self._in_shape(value) for value in inputs)
        present = {key: w for key, w in (weights or {}).items() if w is not None}
        index = self._append(op, per_example(tuple(shape)), sources, present, options)
        return Value(self, index, tuple(shape))

    def name_result(self, value: Value, label: str) -> None:
        """`value` is what the module `label` returns. If that module made it, name it so."""
        self.begin(label, self._source)
        result = self.drafts[self._in_shape(value)]
        if result.node.name.startswith(f"{label}."):
            self._renamed[result.step] = label

    def value_at(self, index: int) -> Value:
        return Value(self, index, (1, *self.drafts[index].node.shape))

    def rewritten(self, output: Value, rules: Mapping[str, Sequence[Rule]]) -> Value:
        """`output` in a new builder, to which each node is copied, or else what a rule makes of it.

        A rule sees the nodes before as they were rewritten. Its nodes belong to the same step.
        """
        last, live = self._leading_to(output)
        new, copies = Builder(), dict[int, Value]()
        new._renamed = self._renamed
        for index in live:
            draft = self.drafts[index]
            node, sources = draft.node, [copies[source] for source in draft.inputs]
            new._label, new._source, new._step = node.name, node.source, draft.step
            if node.op == "reshape":
                place = new._in_shape(replace(sources[0], shape=(1, *node.shape)))
            else:
                places = tuple(map(new._in_shape, sources))
                place = new._append(node.op, node.shape, places, node.weights, node.options)
            copy = new.value_at(place)
            results = (rule(copy) for op in rules if copy.is_op(op) for rule in rules[op])
            copies[index] = replace(next(filter(None, results), copy), shape=copy.shape)
        new._step = self._step
        return copies[last]

    def finish(self, output: Value, lookup: Lookup, original: Callable[..., Tensor]) -> Graph:
        """The graph of the inputs and of all that `output` depends on."""
        last, live = self._leading_to(output)
        names = self._names(live)
        nodes = {
            name: replace(
                self.drafts[index].node,
                name=name,
                inputs=tuple(names[source] for source in self.drafts[index].inputs),
            )
            for index, name in names.items()
        }
        inputs = tuple(name for name, node in nodes.items() if node.op == INPUT)
        return Graph(MappingProxyType(nodes), inputs, names[last], lookup, original)

    def _leading_to(self, output: Value) -> tuple[int, list[int]]:
        """The output's node, and in order the inputs and all that the output depends on."""
        self.begin("output", "output")
        last = self._in_shape(output)
        inputs = [i for i, draft in enumerate(self.drafts) if draft.node.op == INPUT]
        return last, sorted(reachable([last, *inputs], lambda i: self.drafts[i].inputs))

    def _names(self, live: list[int]) -> dict[int, str]:
        """`fc` for a step's result, `fc/reshape` for a part of it, `fc#2` for a second call."""
        results = {self.drafts[index].step: index for index in live}
        names: dict[int, str] = {}
        uses: Counter[str] = Counter()
        for index in live:
            draft = self.drafts[index]
            name = self._renamed.get(draft.step, draft.node.name)
            if results[draft.step] != index:
                name = f"{name}/{draft.node.op}"
            while uses[name]:
                uses[name] += 1
                name = f"{name}#{uses[name]}"
            uses[name] = 1
            names[index] = name
        return names

    def _in_shape(self, value: Value) -> int:
        shape = per_example(value.shape)
        draft = self.drafts[value.index]
        if draft.node.shape == shape:
            return value.index
        if (value.index, shape) not in self._reshaped:
            if draft.node.op == "permute":  # it can give any shape itself
                index = self._append("permute", shape, draft.inputs, None, draft.node.options)
            else:
                index = self._append("reshape", shape, (value.index,))
            self._reshaped[value.index, shape] = index
        return self._reshaped[value.index, shape]

    def _append(
        self,
        op: str,
        shape: Shape,
        sources: tuple[int, ...],
        weights: Mapping[str, Constant] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> int:
        node = Node(
            name=self._label,
            op=op,
            shape=shape,
            input_shapes=tuple(self.drafts[source].node.shape for source in sources),
            options=MappingProxyType(dict(options or {})),
            weights=MappingProxyType(dict(weights or {})),
            source=self._source,
        )
        self.drafts.append(_Draft(node, sources, self._step))
        return len(self.drafts) - 1
