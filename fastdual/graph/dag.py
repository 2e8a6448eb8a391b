"""The graph: what a network computes, and nothing about how it is bounded."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastdual.graph.constants import Evaluator, Lookup, RoundedOnce
from fastdual.graph.node import INPUT, Layer, Node, check_overrides, layer_type
from fastdual.graph.tensors import Shape

T = TypeVar("T")


@dataclass(eq=False)
class _Plans:
    """What has been worked out for one structure: its nodes, inputs and output."""

    structure: tuple[object, ...] = (None, None, None)
    known: dict[Hashable, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts afresh, since a plan may hold addresses."""
        return _Plans, ()


@dataclass(frozen=True)
class Output:
    """One of a model's outputs. It is `graph(x).flatten(1)[:, place]`, as (batch, *shape)."""

    shape: Shape
    place: slice


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An immutable DAG, made by `trace` or `load_onnx`. Call it like the model.

    `nodes` is in topological order. `original` runs the module or ONNX file itself, not the graph,
    on a batch: it takes tensors of any float dtype and answers in the model's own.
    `dtype` is that of an ONNX file's first input, and `precisions` are all those in which the
    original rounds. `outputs` has the model's outputs by name: several are flattened and joined
    in the one node `output`. `notes` says which were left out. `classes` has the labels of the
    outputs, if a file gives them. A graph from `logits_of` keeps the `whole` one that it was cut
    from, and its `original` is still the whole model.
    """

    nodes: Mapping[str, Node]
    inputs: tuple[str, ...]
    output: str
    lookup: Lookup
    original: Callable[..., Tensor]
    dtype: torch.dtype = torch.float32
    precisions: frozenset[torch.dtype] = frozenset()
    outputs: Mapping[str, Output] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    classes: tuple[int | str, ...] = ()
    whole: Graph | None = None
    _plans: _Plans = field(default_factory=_Plans)

    def __post_init__(self) -> None:
        # `replace` hands the plans on, which is right only while the structure stays.
        nodes, *ends = self._plans.structure
        if nodes is not self.nodes or ends != [self.inputs, self.output]:
            object.__setattr__(self, "_plans", _Plans((self.nodes, self.inputs, self.output)))

    def planned(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, worked out once for this structure and key.

        It outlives the call and is shared by threads, so it must hold no weight and never change.
        """
        known = self._plans.known
        if key not in known:
            # A tensor made in inference mode could never be used in training.
            with torch.inference_mode(False):
                known[key] = make()
        return known[key]

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.nodes[name].shape for name in self.inputs)

    @property
    def output_size(self) -> int:
        return self.nodes[self.output].size

    @cached_property
    def consumers(self) -> Mapping[str, list[str]]:
        """For each node the nodes that read it, once for each time that they do."""
        return self.planned("consumers", self._consumers)

    def _consumers(self) -> Mapping[str, list[str]]:
        consumers: dict[str, list[str]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for source in node.inputs:
                consumers[source].append(node.name)
        return consumers

    def ancestors(self, target: str, passes: Callable[[str], bool] | None = None) -> list[str]:
        """`target` and what it depends on, last to first, through nodes that `passes` allows."""
        reached, names = {target}, list(reversed(list(self.nodes)))
        for name in names:
            if name in reached and (passes is None or passes(name)):
                reached.update(self.nodes[name].inputs)
        return [name for name in names if name in reached]

    def bind(
        self,
        like: Tensor,
        overrides: Mapping[str, type[Layer]] | None = None,
        outward: bool = False,
    ) -> dict[str, Layer]:
        """A layer for each node but the inputs, with today's weights in `like`'s dtype.

        If `outward`, each weight is computed in float64 and rounded once.
        """
        check_overrides(overrides)
        evaluator = Evaluator(self.lookup, like.dtype, like.device)
        evaluate = RoundedOnce(evaluator) if outward else evaluator
        layers = {
            name: layer_type(node.op, overrides)(
                node, {key: evaluate(c) for key, c in node.weights.items()}
            )
            for name, node in self.nodes.items()
            if node.op != INPUT
        }
        return {k: j.overridden(overrides) for k, j in layers.items()} if overrides else layers

    def check_inputs(self, *inputs: Tensor) -> None:
        """Raise ValueError unless there is one (batch, *shape) tensor for each input."""
        if len(inputs) != len(self.inputs):
            raise ValueError(f"the model takes {len(self.inputs)} input(s), not {len(inputs)}")
        for name, shape, x in zip(self.inputs, self.input_shapes, inputs, strict=True):
            if not isinstance(x, Tensor):
                raise ValueError(f"input '{name}' is a {type(x).__name__}; give a torch tensor")
            if x.dim() == 0 or x.shape[1:] != shape or len(x) != len(inputs[0]):
                expected = ", ".join(map(str, ("batch", *shape)))
                raise ValueError(
                    f"input '{name}' has shape {tuple(x.shape)}; reshape it to ({expected})"
                )

    def activations(self, *inputs: Tensor) -> dict[str, Tensor]:
        """The value of every node, each (batch, *node.shape)."""
        self.check_inputs(*inputs)
        return values_at(dict(zip(self.inputs, inputs, strict=True)), self.bind(inputs[0]))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.activations(*inputs)[self.output].contiguous()

    def __repr__(self) -> str:
        lines = (
            f"  {node.name} = {node.op}({', '.join(node.inputs)}): {list(node.shape)}\n"
            for node in self.nodes.values()
        )
        notes = (f"  # {note}\n" for note in self.notes)
        return f"Graph(\n{''.join(lines)}{''.join(notes)})"


def values_at(inputs: Mapping[str, Tensor], layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    values = dict(inputs)
    for name, layer in layers.items():
        values[name] = layer.forward(*(values[source] for source in layer.node.inputs))
    return values
