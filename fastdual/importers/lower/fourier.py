"""Complex values that come from a discrete Fourier transform (DFT) of a real signal.

The graph is real, so transforms along different axes are collected until a part is asked for.
"""

from __future__ import annotations

from dataclasses import dataclass

from fastdual.graph.constants import literal
from fastdual.importers.lower import lowering, spatial
from fastdual.importers.lower.builder import Value


@dataclass(frozen=True)
class Spectrum:
    """`scale` times the plain DFT of a real `signal` over `axes`, or the conjugate of that."""

    signal: Value
    axes: tuple[int, ...] = ()
    scale: float = 1.0
    conjugate: bool = False

    def transformed(
        self, lengths: dict[int, int], inverse: bool, divisor: float
    ) -> Spectrum | None:
        """One more DFT, with these lengths along its axes. None if the whole is no single DFT."""
        if set(lengths) & set(self.axes) or (self.axes and inverse != self.conjugate):
            return None
        signal = resized(self.signal, lengths)
        return Spectrum(signal, (*self.axes, *lengths), self.scale / divisor, inverse)

    def part(self, index: int) -> Value:
        """The real part for 0, and the imaginary part for 1."""
        x, part = self.signal, ("real", "imag")[index]
        scale = -self.scale if self.conjugate and part == "imag" else self.scale
        axes = tuple(sorted(axis - len(x.shape) for axis in self.axes if x.shape[axis] > 1))
        if not axes:
            return lowering.scale_shift(x, literal(scale if part == "real" else 0.0))
        return x.builder.add("fourier", [x], x.shape, axes=axes, part=part, scale=scale)


def resized(x: Value, lengths: dict[int, int]) -> Value:
    """With these axes cut off, or filled up with zeros."""
    padding = [(0, lengths.get(axis, n) - n) for axis, n in enumerate(x.shape)]
    return spatial.pad(x, padding) if any(after for _, after in padding) else x
