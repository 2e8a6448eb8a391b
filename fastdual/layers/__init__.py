"""Dual layers, and the table that says which one serves each op."""

from collections.abc import Mapping
from types import MappingProxyType

from fastdual.layers.base import Affine, Elementwise, Layer, Lines
from fastdual.layers.convolution import Conv, ConvTranspose
from fastdual.layers.dense import BatchedMatmul, Linear, ScaleShift
from fastdual.layers.relu import Relu
from fastdual.layers.structure import Add, Concat, Gather, Permute, Reshape, Sum

__all__ = ["LAYERS", "Affine", "Elementwise", "Layer", "Lines"]

LAYERS: Mapping[str, type[Layer]] = MappingProxyType(
    {
        "add": Add,
        "batched_matmul": BatchedMatmul,
        "concat": Concat,
        "conv": Conv,
        "conv_transpose": ConvTranspose,
        "gather": Gather,
        "linear": Linear,
        "permute": Permute,
        "relu": Relu,
        "reshape": Reshape,
        "scale_shift": ScaleShift,
        "sum": Sum,
    }
)


def layer_types(overrides: Mapping[str, type[Layer]] | None) -> Mapping[str, type[Layer]]:
    """The built-in table, with the caller's own classes in place of some."""
    for op in overrides or ():
        if op not in LAYERS:
            raise ValueError(f"there is no op '{op}' to override; the ops are {', '.join(LAYERS)}")
    return {**LAYERS, **(overrides or {})}
