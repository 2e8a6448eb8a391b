"""Lowers ONNX's DFT, whose tensors end in an axis that holds a real and an imaginary part.

A chain of DFTs of a real signal, along different axes, is one "fourier" node for each part.
"""

from dataclasses import replace
from operator import itemgetter

import torch

from fastdual.graph.constants import Constant, literal
from fastdual.importers.lower import Operand, Value, lowering
from fastdual.importers.lower.fourier import Spectrum, resized
from fastdual.importers.onnx import ops_layout as layout
from fastdual.importers.onnx.call import Call, axis_of
from fastdual.importers.passes.fusion import last_step


def dft(call: Call) -> Value:
    axis, length = _axis_and_length(call)
    inverse, onesided = bool(call.attributes.get("inverse")), call.attributes.get("onesided")
    whole = _extended(call)
    parts = [whole.part(0), whole.part(1)] if whole else _part_by_part(call, axis, length, inverse)
    if onesided and inverse:
        parts = parts[:1]
    elif onesided:
        parts = [resized(part, {axis: length // 2 + 1}) for part in parts]
    return lowering.concat([lowering.reshape(part, (*part.shape, 1)) for part in parts], -1)


def stft(call: Call) -> Value:
    """The DFT of each frame, under the window."""
    (step,), window = call.integers("frame_step", 1), call.optional(2)
    (length,) = call.integers("frame_length", 3) or call.constant(2).shape
    frames = lowering.rearrange(call.x, lambda z: z.unfold(1, length, step).mT)
    if window:
        frames = lowering.scale_shift(frames, lowering.reshape(window, (length, 1)))
    return dft(replace(call, operands={0: frames}))


def gather(call: Call) -> Operand:
    """Exporters write `.real` and `.imag` as a Gather."""
    x, indices = call.x, call.constant(1)
    on_last_axis = call.attributes["axis"] in (-1, len(x.shape) - 1)
    if on_last_axis and x.shape[-1] == 2 and not indices.shape:
        spectrum = _spectrum(call, x)
        if spectrum and spectrum.axes:
            return spectrum.part(int(indices.example))
    return layout.gather(call)


def _axis_and_length(call: Call) -> tuple[int, int]:
    shape = call.x.shape
    axis = int(call.constant(2).example) if 2 in call.operands else call.attributes.get("axis", -2)
    axis = axis_of(axis, len(shape))
    if shape[-1] > 2 or axis == len(shape) - 1:
        raise ValueError("its last axis must hold the real part, or the real and imaginary parts")
    halved = call.attributes.get("inverse") and call.attributes.get("onesided")
    (length,) = call.integers("dft_length", 1) or [2 * shape[axis] - 2 if halved else shape[axis]]
    if length < 1:
        raise ValueError(f"its length is {length}")
    return axis, length


def _spectrum(call: Call, z: Value) -> Spectrum | None:
    """What the operand z of `call` holds, if that is a real signal or a whole transform of one."""
    if call.maker(z, "Mul", "Div") and (step := last_step(z)) and not step.offset:
        found = _spectrum(call, lowering.reshape(step.x, z.shape))
        return found and replace(found, scale=found.scale * float(step.slope))
    if z.shape[-1] == 1:
        return Spectrum(lowering.reshape(z, z.shape[:-1]))
    if earlier := call.maker(z, "DFT"):
        return None if earlier.attributes.get("onesided") else _extended(earlier)
    if (earlier := call.maker(z, "Concat")) and len(earlier.operands) == 2:
        real, imaginary = earlier.operands.values()
        is_zero = isinstance(imaginary, Constant) and not imaginary.example.any()
        if is_zero and isinstance(real, Value) and real.shape[-1] == 1:
            return _spectrum(call, real)
    return None


def _extended(call: Call) -> Spectrum | None:
    """The spectrum that this DFT reads, over one more axis."""
    axis, length = _axis_and_length(call)
    inverse = bool(call.attributes.get("inverse"))
    before = _spectrum(call, call.x)
    if not before or (inverse and call.attributes.get("onesided")):
        return None
    return before.transformed({axis: length}, inverse, length if inverse else 1)


def _part_by_part(call: Call, axis: int, length: int, inverse: bool) -> list[Value]:
    """The transform of a + ib is that of a, plus i times that of b."""
    z = resized(call.x, {axis: length, len(call.x.shape) - 1: 2})
    if inverse and call.attributes.get("onesided"):
        # Each frequency also stands for its mirror image, unless it is its own.
        twice = 2 * torch.arange(length).reshape(-1, *[1] * (len(z.shape) - axis - 1))
        copies = (twice <= length) * (1 + (twice % length != 0))
        z = lowering.scale_shift(z, literal(copies.double()))
    scale = 1 / length if inverse else 1.0
    parts = (lowering.rearrange(z, itemgetter((..., index))) for index in (0, 1))
    a, b = (Spectrum(part, (axis,), scale, inverse) for part in parts)
    return [lowering.subtract(a.part(0), b.part(1)), lowering.add(a.part(1), b.part(0))]
