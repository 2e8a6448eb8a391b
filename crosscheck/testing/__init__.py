"""A test kit for dual layers: what `gradcheck` is to the author of a gradient.

Names are loaded on first use, since pytest imports this package's plugin in every run.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crosscheck.testing.failure import DualLayerError, Failure
    from crosscheck.testing.kit import LayerResult, assert_dual_layer, replay
    from crosscheck.testing.zoo import small_network

__all__ = [
    "DualLayerError",
    "Failure",
    "LayerResult",
    "assert_dual_layer",
    "replay",
    "small_network",
]

_HOMES = {
    "DualLayerError": "failure",
    "Failure": "failure",
    "LayerResult": "kit",
    "assert_dual_layer": "kit",
    "replay": "kit",
    "small_network": "zoo",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crosscheck.testing' has no attribute {name!r}")
    return getattr(import_module(f"crosscheck.testing.{_HOMES[name]}"), name)
