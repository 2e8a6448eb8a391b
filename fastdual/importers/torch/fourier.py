"""Follows the complex values of `torch.fft` until `.real` or `.imag` makes them one real node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import lowering, nonlinear, spatial
from fastdual.importers.lower.builder import Value

# The default axes of each transform. None stands for all.
TRANSFORMS = {
    f"fft_{kind}{rank}": axes
    for kind in ("fft", "ifft", "rfft")
    for rank, axes in (("", (-1,)), ("2", (-2, -1)), ("n", None))
}
REMEDY = "take .real or .imag right after the Fourier transform"


@dataclass(frozen=True)
class Spectrum:
    """`scale` times the plain DFT of x over `axes`, or its conjugate."""

    x: Value
    axes: tuple[int, ...] = ()
    scale: float = 1.0
    inverse: bool = False
    halved: int | None = None  # the axis of which `rfft` keeps the first half
    paired: bool = False  # after `view_as_real`, through which `.real` and `.imag` go


def lower(op: str, x: Any, *args: Any, **kwargs: Any) -> Spectrum | Value:
    """An op that takes or gives a complex value."""
    if isinstance(x, Value) and (op in TRANSFORMS or op == "_to_copy"):
        x = Spectrum(x)
    if not isinstance(x, Spectrum):
        raise UnsupportedError("on complex values")
    if op in ("alias", "clone", "detach", "resolve_conj", "resolve_neg"):
        return x
    if op in ("neg", "_neg_view"):
        return replace(x, scale=-x.scale)
    if x.paired:
        if op == "select" and args[0] in (-1, len(x.x.shape)):
            return _part(x, ("real", "imag")[args[1]])
    elif op in TRANSFORMS:
        return _transform(op, x, *args, **kwargs)
    elif op in ("conj", "_conj", "conj_physical"):
        return replace(x, inverse=not x.inverse)
    elif op == "view_as_real":
        return replace(x, paired=True)
    elif op == "_to_copy" and kwargs.get("dtype") in (None, torch.complex64, torch.complex128):
        return x
    elif op in ("mul", "div") and isinstance(args[0], int | float) and args[0] != 0:
        return replace(x, scale=x.scale * args[0] if op == "mul" else x.scale / args[0])
    raise UnsupportedError("on complex values")


def _transform(
    op: str,
    spectrum: Spectrum,
    lengths: int | Sequence[int] | None = None,
    axes: int | Sequence[int] | None = None,
    norm: str | None = None,
) -> Spectrum:
    x, rank, inverse = spectrum.x, len(spectrum.x.shape), "ifft" in op
    lengths = [lengths] if isinstance(lengths, int) else lengths
    axes = [axes] if isinstance(axes, int) else axes or TRANSFORMS[op]
    axes = [axis % rank for axis in axes or range(rank - len(lengths or x.shape), rank)]
    if set(axes) & set(spectrum.axes) or (spectrum.axes and inverse != spectrum.inverse):
        raise UnsupportedError("a second transform along the same axis, or in the other direction")
    extra = {axis: n - x.shape[axis] for axis, n in zip(axes, lengths or (), strict=False) if n > 0}
    if any(extra.values()):
        x = spatial.pad(x, [(0, extra.get(axis, 0)) for axis in range(rank)])
    size = math.prod(x.shape[axis] for axis in axes)
    divisor = math.sqrt(size) if norm == "ortho" else size if (norm == "forward") != inverse else 1
    halved = axes[-1] if "rfft" in op else spectrum.halved
    return Spectrum(x, (*spectrum.axes, *axes), spectrum.scale / divisor, inverse, halved)


def _part(spectrum: Spectrum, part: str) -> Value:
    scale = -spectrum.scale if spectrum.inverse and part == "imag" else spectrum.scale
    y, axis = nonlinear.fourier(spectrum.x, spectrum.axes, part, scale), spectrum.halved
    if axis is None:
        return y
    return lowering.rearrange(y, lambda z: z.narrow(axis, 0, z.shape[axis] // 2 + 1))
