"""Questions about how a constant is made.

A constant of a module follows its weights, so only a fixed one may decide the shape of the graph.
"""

from collections.abc import Iterable

from fastdual.graph.constants import Constant


def parts(constants: Iterable[Constant]) -> set[Constant]:
    """These constants and all that they are made from."""
    found, waiting = set(), list(constants)
    while waiting:
        if (constant := waiting.pop()) not in found:
            found.add(constant)
            waiting += constant.arguments
    return found


def is_fixed(constant: Constant) -> bool:
    """Whether it is made of literals alone, and so has the same value in every call."""
    leaves = (part for part in parts([constant]) if not part.arguments)
    return all(leaf.parameter is None and leaf.function is None for leaf in leaves)


def is_always(constant: Constant, value: float) -> bool:
    return bool((constant.example == value).all()) and is_fixed(constant)
