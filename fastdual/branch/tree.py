"""The record of a search, as plain data from which a certificate can be written.

Layers go by their names in the graph, and neurons by their flat indices. The signs are those of
`DualNetwork`: v_out = −c, β is added to its layer's dual, and min(βl, βu) to J.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Multipliers:
    """Those of some backward passes. Each array has a line for each pass.

    neurons: by layer, the flat indices that the columns of its α or β stand for.
    alpha: by nonlinear layer. A layer or a neuron that is left out takes CROWN's α over its box.
        A layer that is not in `neurons`, such as a max-pool, has its whole α, flattened.
    beta: by the layer whose box it acts on. What is left out is 0.
    """

    neurons: Mapping[str, NDArray]
    alpha: Mapping[str, NDArray]
    beta: Mapping[str, NDArray]


@dataclass(frozen=True, eq=False)
class Ends:
    """Ends of one layer's root box that were optimised, each by a pass over the earlier boxes."""

    layer: str
    index: NDArray  # (passes,)
    sign: NDArray  # 1 for a lower end, where c is the unit vector, and −1 for an upper end
    multipliers: Multipliers


@dataclass(frozen=True, eq=False)
class Refinement:
    """Ends of one layer's root box that were each proved by a tree: sign·z > least.

    Each tree's leaves have c = sign times the unit vector, on the network cut at that layer.
    """

    layer: str
    index: NDArray  # (trees,)
    sign: NDArray
    least: NDArray
    trees: tuple[Tree, ...]


@dataclass(frozen=True, eq=False)
class Leaves:
    """Passes that each rule out one case in all of one tree node, over that node's boxes.

    The pass has c = Σ weight·row over the case's terms, and J + Σ weight·offset > 0.
    """

    node: NDArray  # (passes,)
    case: NDArray
    weights: NDArray  # (passes, terms), at least 0
    multipliers: Multipliers


@dataclass(frozen=True, eq=False)
class Tree:
    """A binary tree over one region. Node 0 is the root, and a parent comes before its children.

    Node i has its parent's boxes, with one end moved: entry `index[i]` of the box of
    `layers[layer[i]]` is at least `point[i]` if `above[i]`, and at most that otherwise. Its sibling
    has the other side. The root's entries in these arrays mean nothing. A split of the region is
    one of the input layer.

    Where `swept[i]`, all other boxes are then found afresh from the input's, under CROWN's α.
    Each of `cases` has, on every path from the root to a childless node, one of the `leaves`.
    """

    region: int
    cases: NDArray
    boxes: Mapping[str, tuple[NDArray, NDArray]]  # the root's. It has none if it is swept.
    # In the order of their proofs. Every other end is CROWN's, or an interval's.
    ends: tuple[Ends | Refinement, ...]
    layers: tuple[str, ...]
    parent: NDArray  # (nodes,)
    layer: NDArray
    index: NDArray
    point: NDArray
    above: NDArray
    swept: NDArray
    leaves: tuple[Leaves, ...]
