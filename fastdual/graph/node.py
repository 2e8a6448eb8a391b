"""A node, the layer that computes it, and the table that says which layer serves each op."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from fastdual.graph.constants import Constant
from fastdual.graph.tensors import Shape

INPUT = "input"


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `shape` is per example; tensors carry a batch axis in front of it."""

    name: str
    op: str
    shape: Shape
    inputs: tuple[str, ...] = ()
    input_shapes: tuple[Shape, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Constant] = field(default_factory=dict)
    source: str = ""  # the module or ONNX node that it came from, for messages

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


class Layer(ABC):
    """A node together with its weights for one call."""

    # Whether the class is one of the kinds in `fastdual.layers`, which can pass a dual back.
    has_dual: ClassVar[bool] = False
    # Whether ±∞ is a meaningful weight, as it is for a limit. Otherwise it is the user's mistake.
    takes_infinite_weights: ClassVar[bool] = False

    def __init__(self, node: Node, weights: Mapping[str, Tensor]) -> None:
        self.node = node
        self.weights = weights

    @property
    def workspace(self) -> int:
        """The entries in one example's temporaries, if they are far more than the node has."""
        return 0

    @property
    def is_built_in(self) -> bool:
        """A user's subclass may compute in its own way, so it inherits no promise of accuracy."""
        return type(self).__module__.startswith("fastdual.")

    @property
    def fan(self) -> tuple[int, int]:
        """The most terms in one sum of the forward function, and in one of the backward step."""
        return sum(map(math.prod, self.node.input_shapes)), self.node.size

    def overridden(self, overrides: Mapping[str, type[Layer]]) -> Layer:
        """Itself, unless it stands in for an op that the caller has given a layer of their own."""
        return self

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor:
        """(batch, *input shape) for each input to (batch, *node.shape)."""


L = TypeVar("L", bound=type[Layer])

# `fastdual.layers` fills the first, and `register` the second.
BUILT_IN_TYPES: dict[str, type[Layer]] = {}
USERS_TYPES: dict[str, type[Layer]] = {}
LAYER_TYPES = ChainMap(USERS_TYPES, BUILT_IN_TYPES)


class UsersOp(str):
    """The name of a registered op. A later release may have a built-in op of the same name, with
    other options, and one graph may then hold both. So a node's op knows whose it is.
    """


def layer_type(op: str, overrides: Mapping[str, type[Layer]] | None = None) -> type[Layer]:
    """The class that serves a node. In `overrides`, a name that both have means the user's op."""
    is_users = isinstance(op, UsersOp) or op not in BUILT_IN_TYPES
    if overrides and op in overrides and is_users == (op in USERS_TYPES):
        return overrides[op]
    return USERS_TYPES[op] if is_users else BUILT_IN_TYPES[op]


def check_overrides(overrides: Mapping[str, type[Layer]] | None) -> None:
    for op, layer in (overrides or {}).items():
        if op not in LAYER_TYPES:
            raise ValueError(
                f"there is no op '{op}' to override; the ops are {', '.join(LAYER_TYPES)}"
            )
        checked_layer(op, layer)


def checked_layer(op: str, layer: L) -> L:
    if not (isinstance(layer, type) and issubclass(layer, Layer) and layer.has_dual):
        raise ValueError(
            f"the layer for '{op}' must be a subclass of one of fastdual.layers' kinds, "
            "such as Affine, Curve or Smooth"
        )
    return layer
