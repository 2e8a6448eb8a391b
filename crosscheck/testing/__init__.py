"""A test kit for dual layers: what `gradcheck` is to the author of a gradient.

Names are loaded on first use, since pytest imports this package's plugin in every run.
"""

from typing import TYPE_CHECKING

from crosscheck.common.lazy import loader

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

__getattr__ = loader(__name__, _HOMES)
