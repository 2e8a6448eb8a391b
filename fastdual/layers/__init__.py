"""Dual layers: the kinds that an author builds on, and the table of ops."""

from fastdual.graph.node import Layer
from fastdual.layers.base import Affine
from fastdual.layers.bilinear import Normalise as Normalise
from fastdual.layers.bilinear import Product as Product
from fastdual.layers.convolution import Conv as Conv
from fastdual.layers.convolution import ConvTranspose as ConvTranspose
from fastdual.layers.dense import BatchedMatmul as BatchedMatmul
from fastdual.layers.dense import Linear as Linear
from fastdual.layers.dense import ScaleShift as ScaleShift
from fastdual.layers.elementwise import Elementwise, Lines
from fastdual.layers.elementwise import Entrywise as Entrywise
from fastdual.layers.free_lines import FreeLines as FreeLines
from fastdual.layers.jumps import Jumps as Jumps
from fastdual.layers.long_softmax import LogShares as LogShares
from fastdual.layers.long_softmax import Shares as Shares
from fastdual.layers.matmul import Matmul as Matmul
from fastdual.layers.maximum import Max as Max
from fastdual.layers.nonlinear import Family as Family
from fastdual.layers.nonlinear import Fused
from fastdual.layers.nonlinear import Nonlinear as Nonlinear
from fastdual.layers.nonlinear import Planes as Planes
from fastdual.layers.planar import Curve, Vector
from fastdual.layers.planar import Planar as Planar
from fastdual.layers.registry import BUILT_IN as BUILT_IN
from fastdual.layers.registry import LAYERS, register, unregister
from fastdual.layers.registry import REGISTERED as REGISTERED
from fastdual.layers.sampled import PiecewiseLinear, Smooth
from fastdual.layers.softmax import Differences as Differences
from fastdual.layers.softmax import Softmax as Softmax
from fastdual.layers.sparse import Sparse as Sparse
from fastdual.layers.structure import Add as Add
from fastdual.layers.structure import Concat as Concat
from fastdual.layers.structure import Gather as Gather
from fastdual.layers.structure import Permute as Permute
from fastdual.layers.structure import Reshape as Reshape
from fastdual.layers.structure import Sum as Sum

# The public names. The others above are for `crosscheck`, and may change.
__all__ = [
    "LAYERS",
    "Affine",
    "Curve",
    "Elementwise",
    "Fused",
    "Layer",
    "Lines",
    "PiecewiseLinear",
    "Smooth",
    "Vector",
    "register",
    "unregister",
]
