"""Follows the complex values of `torch.fft` until `.real` or `.imag` makes them one real node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, lowering, reductions
from fastdual.importers.lower.fourier import Spectrum, resized

# The default axes of each transform. None stands for all.
TRANSFORMS = {
    f"fft_{kind}{rank}": axes
    for kind in ("fft", "ifft", "rfft")
    for rank, axes in (("", (-1,)), ("2", (-2, -1)), ("n", None))
}
REMEDY = "take .real, .imag or .abs() right after the Fourier transform"


@dataclass(frozen=True)
class Complex:
    """A complex tensor of the program."""

    spectrum: Spectrum
    halved: int | None = None  # the axis of which `rfft` keeps the first half
    paired: bool = False  # after `view_as_real`, through which `.real` and `.imag` go

    def changed(self, **fields: Any) -> "Complex":
        return replace(self, spectrum=replace(self.spectrum, **fields))

    def part(self, index: int) -> Value:
        y, axis = self.spectrum.part(index), self.halved
        return y if axis is None else resized(y, {axis: y.shape[axis] // 2 + 1})


def lower(op: str, x: Any, *args: Any, **kwargs: Any) -> Complex | Value:
    """An op that takes or gives a complex value."""
    if isinstance(x, Value) and (op in TRANSFORMS or op == "_to_copy"):
        x = Complex(Spectrum(x))
    if isinstance(x, Value) and op == "stft":
        return _short_time(x, *args, **kwargs)
    if not isinstance(x, Complex):
        raise UnsupportedError("on complex values")
    scale = x.spectrum.scale
    if op in ("alias", "clone", "detach", "resolve_conj", "resolve_neg"):
        return x
    if op in ("neg", "_neg_view"):
        return x.changed(scale=-scale)
    if x.paired:
        if op == "select" and args[0] in (-1, len(x.spectrum.signal.shape)):
            return x.part(args[1])
    elif op in TRANSFORMS:
        return _transform(op, x, *args, **kwargs)
    elif op in ("conj", "_conj", "conj_physical"):
        return x.changed(conjugate=not x.spectrum.conjugate)
    elif op == "abs":
        return reductions.norm_over(2, lowering.stack([x.part(0), x.part(1)], -1), [-1], False)
    elif op == "view_as_real":
        return replace(x, paired=True)
    elif op == "_to_copy" and kwargs.get("dtype") in (None, torch.complex64, torch.complex128):
        return x
    elif op in ("mul", "div") and isinstance(args[0], int | float) and args[0] != 0:
        return x.changed(scale=scale * args[0] if op == "mul" else scale / args[0])
    raise UnsupportedError("on complex values")


def _transform(
    op: str,
    x: Complex,
    lengths: int | Sequence[int] | None = None,
    axes: int | Sequence[int] | None = None,
    norm: str | None = None,
) -> Complex:
    shape, inverse = x.spectrum.signal.shape, "ifft" in op
    lengths = [lengths] if isinstance(lengths, int) else lengths
    axes = [axes] if isinstance(axes, int) else axes or TRANSFORMS[op]
    axes = [axis % len(shape) for axis in axes or range(-len(lengths or shape), 0)]
    wanted = {axis: shape[axis] for axis in axes}
    wanted |= {axis: n for axis, n in zip(axes, lengths or (), strict=False) if n > 0}
    size = math.prod(wanted.values())
    divisor = math.sqrt(size) if norm == "ortho" else size if (norm == "forward") != inverse else 1
    spectrum = x.spectrum.transformed(wanted, inverse, divisor)
    if spectrum is None:
        raise UnsupportedError("a second transform along the same axis, or in the other direction")
    return Complex(spectrum, axes[-1] if "rfft" in op else x.halved)


def _short_time(
    x: Value,
    n_fft: int,
    hop: int | None = None,
    width: int | None = None,
    window: Constant | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    *_: Any,
) -> Complex:
    """`torch.stft`, which has padded x already. A short window lies in the middle of its frame."""
    if isinstance(window, Value) or (window and window.example.is_complex()):
        raise UnsupportedError("its window is complex, or depends on the input")
    window = window or literal(torch.ones(width or n_fft, device="cpu"))
    spare = n_fft - window.shape[0]
    frames = lowering.rearrange(x, lambda z: z.unfold(-1, n_fft, hop or n_fft // 4).mT)
    padded = derive(lambda w: F.pad(w, (spare // 2, spare - spare // 2))[:, None], window)
    signal = Complex(Spectrum(lowering.scale_shift(frames, padded)))
    op = "fft_fft" if onesided is False else "fft_rfft"
    return _transform(op, signal, None, -2, "ortho" if normalized else None)
