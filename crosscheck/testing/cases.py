"""The table of cases: at least one for each built-in op. A subclass borrows its parent's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crosscheck.testing.subject import EVERYWHERE, LayerCase, Range
from fastdual.graph import Shape

GRID: Shape = (3, 2)
POSITIVE, NEGATIVE = (1e-5, math.inf), (-math.inf, -1e-5)
WHOLE, HALVES = (-2.0, -1.0, 1.0, 2.0), (-1.5, -0.5, 0.5, 1.5)


def _numbers(*shape: int) -> Tensor:
    """Irregular, of both signs, and the same everywhere."""
    return (torch.arange(1, math.prod(shape) + 1, dtype=torch.float64) ** 2).sin().reshape(shape)


def _entrywise(reference: Callable[[Tensor], Tensor], **rest: Any) -> LayerCase:
    return LayerCase((GRID,), reference=reference, **rest)


def _restricted(reference: Callable[[Tensor], Tensor], domain: Range, **rest: Any) -> LayerCase:
    return _entrywise(reference, domain=domain, guards_domain=True, **rest)


def _leaky(*slopes: float) -> LayerCase:
    slope = torch.tensor(slopes, dtype=torch.float64).reshape(GRID)
    return _entrywise(lambda z: z.relu() - slope * (-z).relu(), weights={"slope": slope})


def _with_options(reference: Callable[..., Tensor], *kinks: float, **options: float) -> LayerCase:
    return _entrywise(lambda z: reference(z, *options.values()), options=options, kinks=kinks)


def _power(domain: tuple[float, float], *exponents: float) -> LayerCase:
    exponent = torch.tensor(exponents, dtype=torch.float64).reshape(GRID)
    return _entrywise(
        lambda z: z**exponent,
        weights={"exponent": exponent},
        domain=domain,
        guards_domain=domain != EVERYWHERE,
    )


def _shrink(z: Tensor, threshold: float, bias: float) -> Tensor:
    return (z + bias) * (z < -threshold) + (z - bias) * (z > threshold)


def _clamp(**limits: list[float]) -> LayerCase:
    weights = {key: torch.tensor(limit, dtype=torch.float64) for key, limit in limits.items()}
    reference = partial(torch.clamp, min=weights.get("low"), max=weights.get("high"))
    return _entrywise(reference, weights=weights)


def _convolution(
    shape: Shape, output_shape: Shape, kernel: Shape, function: Callable[..., Tensor], **given: Any
) -> LayerCase:
    weights = {"weight": _numbers(*kernel), "bias": _numbers(output_shape[0])}
    options = {"dilation": (1,) * len(shape[1:]), "groups": 1, **given}
    padding = tuple((amount, amount) for amount in given["padding"])
    reference = partial(function, **weights, **options)
    options["padding"] = padding
    return LayerCase((shape,), output_shape, weights, options, reference=reference)


def _fourier(shape: Shape, axes: tuple[int, ...], part: str, norm: str) -> LayerCase:
    count = math.prod(shape[axis] for axis in axes)
    scale = {"backward": 1.0, "ortho": count**-0.5, "forward": 1 / count}[norm]
    return LayerCase(
        (shape,),
        options={"axes": axes, "part": part, "scale": scale},
        reference=lambda z: getattr(torch.fft.fftn(z, dim=axes, norm=norm), part),
    )


def _softmax_of_differences(d: Tensor, keep: Tensor) -> Tensor:
    """p_i is entry i of the softmax of row i, whose own d_ii is 0."""
    scores = (d * (1 - torch.eye(d.shape[-1]))).masked_fill(~keep[..., None, :], -math.inf)
    return scores.softmax(-1).diagonal(dim1=-2, dim2=-1)


_W, _B, _STACK = _numbers(2, 3), _numbers(2), _numbers(2, 3, 2)
_SPARSE = _numbers(4, 3) * torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 0, 1]])
_PLACES = _SPARSE.nonzero().T
_ALL, _KEEP = torch.ones(3, dtype=torch.bool), torch.tensor([[1, 0, 0], [1, 0, 1]]).bool()

CASES: Mapping[str, tuple[LayerCase, ...]] = {
    "abs": (_entrywise(torch.abs),),
    "acosh": (_restricted(torch.acosh, (1.0, math.inf), kinks=(1.0,)),),
    "add": (LayerCase((GRID, GRID), reference=torch.add),),
    "asin": (_restricted(torch.asin, (-1.0, 1.0)),),
    "asinh": (_entrywise(torch.asinh),),
    "atan": (_entrywise(torch.atan),),
    "atanh": (_restricted(torch.atanh, (-0.99999, 0.99999)),),
    "batched_matmul": (
        LayerCase(((2, 2, 3),), weights={"weight": _STACK}, reference=lambda z: z @ _STACK),
    ),
    "ceil": (_entrywise(torch.ceil, kinks=WHOLE),),
    "centre": (
        LayerCase(((2, 3),), reference=lambda z: z - z.sum(-1, keepdim=True) / z.shape[-1]),
    ),
    "clamp": (
        _clamp(low=[-1.0, 0.5], high=[2.0, 0.5]),
        _clamp(high=[1.0]),
        _clamp(low=[1.0, -math.inf], high=[-1.0, math.inf]),
    ),
    "concat": (
        LayerCase(
            ((2, 1), (2, 2)), (2, 3), options={"outer": 2}, reference=lambda *z: torch.cat(z, 2)
        ),
    ),
    "conv": (
        _convolution((2, 4, 3), (2, 2, 1), (2, 2, 2, 3), F.conv2d, stride=(2, 3), padding=(0, 0)),
        _convolution((2, 3, 4), (2, 2, 2), (2, 2, 3, 3), F.conv2d, stride=(2, 2), padding=(1, 1)),
        _convolution(
            (2, 5), (2, 3), (2, 1, 2), F.conv1d, stride=(1,), padding=(0,), dilation=(2,), groups=2
        ),
        # The transpose has a path of its own for windows that tile the image, and for wide maps.
        _convolution((2, 4, 6), (3, 2, 2), (3, 2, 2, 3), F.conv2d, stride=(2, 3), padding=(0, 0)),
        _convolution((2, 4, 61), (2, 2, 21), (2, 2, 4, 3), F.conv2d, stride=(2, 3), padding=(1, 2)),
    ),
    "conv_transpose": (
        _convolution(
            (2, 2, 2), (1, 3, 3), (2, 1, 3, 2), F.conv_transpose2d, stride=(2, 1), padding=(1, 0)
        ),
    ),
    "cos": (_entrywise(torch.cos, kinks=(math.pi / 2, math.pi)),),
    "cosh": (_entrywise(torch.cosh),),
    "differences": (
        LayerCase(((2, 3),), (2, 3, 3), reference=lambda s: s[..., None, :] - s[..., None]),
        LayerCase(((2, 3),), (2, 3, 3), {"keep": _KEEP}),
    ),
    "elu": tuple(_with_options(F.elu, alpha=alpha) for alpha in (1.0, 1.67, -0.5)),
    "erf": (_entrywise(torch.erf),),
    "exp": (_entrywise(torch.exp),),
    "floor": (_entrywise(torch.floor, kinks=WHOLE),),
    "fourier": (
        _fourier((3, 4), (-2, -1), "real", "ortho"),
        _fourier((5, 2), (-2,), "real", "backward"),
        _fourier((4, 3), (-2, -1), "imag", "forward"),
    ),
    "gather": (
        LayerCase(
            ((4,),),
            (5,),
            {"index": torch.tensor([3, 0, 1, 3, 4])},
            reference=lambda z: z[:, [2, 0, 0, 2, 3]] * z.new_tensor([1, 0, 1, 1, 1]),
        ),
    ),
    "gelu": tuple(
        _entrywise(partial(F.gelu, approximate=form), options={"approximate": form})
        for form in ("none", "tanh")
    ),
    "hardswish": (_entrywise(F.hardswish, kinks=(-3.0, 3.0)),),
    "leaky_relu": (_leaky(0.01, 0.3, 0.0, 1.0, 2.5, -0.5),),
    "linear": tuple(
        LayerCase((shape,), weights={"weight": _W, "bias": _B}, reference=lambda z: z @ _W.T + _B)
        for shape in ((3,), (2, 3))
    ),
    "log": (_restricted(torch.log, POSITIVE),),
    "log_shares": (
        LayerCase(((2, 3), (2,)), reference=lambda s, total: (s - total[..., None])[..., None]),
        LayerCase(((2, 3), (2,)), (2, 3, 1), {"keep": _KEEP}),
    ),
    "log_sum_exp": (
        LayerCase(((2, 3),), reference=lambda s: s.logsumexp(-1)),
        LayerCase(
            ((2, 3),),
            weights={"keep": _KEEP},
            reference=lambda s: s.masked_fill(~_KEEP, -math.inf).logsumexp(-1),
        ),
    ),
    "logit": (_restricted(torch.logit, (1e-5, 0.99999), kinks=(0.5,)),),
    "matmul": (LayerCase(((2, 3), (3, 2)), reference=torch.matmul),),
    "max": (LayerCase(((2, 3),), reference=lambda z: z.max(-1).values),),
    "mish": (_entrywise(F.mish),),
    "normalise": (
        LayerCase(
            ((2, 3), (2, 1)), options={"limit": 2.0}, reference=torch.mul, output_range=(-2.0, 2.0)
        ),
    ),
    "permute": (
        LayerCase(
            ((2, 3, 2),),
            (3, 2, 2),
            options={"view": (2, 3, 2), "order": (1, 2, 0)},
            reference=lambda z: z.permute(0, 2, 3, 1),
        ),
    ),
    "power": (
        _power(EVERYWHERE, 0, 1, 3, 4, 5, 2),
        _power((0.0, math.inf), 0.3, 0.7, 1.5, 2.5, 1, 3),
        _power(POSITIVE, -0.3, -1, -1.5, -2, 0.1, 0),
        _power(NEGATIVE, -1, -2, -1, -2, 3, 4),
    ),
    "product": (
        LayerCase(((3,), (3,)), reference=torch.mul),
        LayerCase(((2, 1), (1, 3)), reference=torch.mul),
    ),
    "reciprocal": tuple(_restricted(lambda z: 1 / z, side) for side in (POSITIVE, NEGATIVE)),
    "relu": (_entrywise(torch.relu),),
    "reshape": (LayerCase((GRID,), (6,), reference=lambda z: z.flatten(1)),),
    "round": (_entrywise(torch.round, kinks=HALVES),),
    "rsqrt": (_restricted(lambda z: z**-0.5, POSITIVE),),
    "scale_shift": (
        LayerCase((GRID,), weights={"scale": _B, "shift": _W.T}, reference=lambda z: _B * z + _W.T),
    ),
    "shares": (
        LayerCase(((3, 1),), reference=lambda t: t[..., 0].exp().clamp(max=1)),
        LayerCase(
            ((2, 3, 1),),
            weights={"keep": _KEEP},
            reference=lambda t: t[..., 0].exp().clamp(max=1) * _KEEP,
        ),
    ),
    "shrink": tuple(
        _with_options(_shrink, -0.3, 0.3, threshold=0.3, bias=bias) for bias in (0.0, 1.1)
    ),
    "sigmoid": (_entrywise(torch.sigmoid),),
    "sign": (_entrywise(torch.sign),),
    "silu": (_entrywise(F.silu),),
    "sin": (_entrywise(torch.sin, kinks=(math.pi / 2, math.pi)),),
    "sinh": (_entrywise(torch.sinh),),
    "softmax": (
        LayerCase(((3, 3),), (3,), reference=partial(_softmax_of_differences, keep=_ALL)),
        LayerCase(
            ((2, 3, 3),),
            (2, 3),
            {"keep": _KEEP},
            reference=partial(_softmax_of_differences, keep=_KEEP),
        ),
    ),
    "softplus": tuple(
        _with_options(lambda z, at: F.softplus(z, 1, at), at, threshold=at) for at in (20.0, 0.7)
    ),
    "softshrink": (_with_options(F.softshrink, threshold=0.3),),
    "softsign": (_entrywise(F.softsign),),
    "sparse": (
        LayerCase(
            ((2, 3, 2),),
            (2, 4, 2),
            {"row": _PLACES[0], "column": _PLACES[1], "weight": _SPARSE[*_PLACES]},
            {"outer": 2, "inner": 2},
            reference=lambda z: _SPARSE @ z,
        ),
        LayerCase(
            ((2, 3),),
            (2, 4),
            {"row": _PLACES[0], "column": _PLACES[1], "weight": _SPARSE[*_PLACES]}
            | {"bias": _numbers(4)},
            {"outer": 2, "inner": 1},
            reference=lambda z: z @ _SPARSE.T + _numbers(4),
        ),
    ),
    "sqrt": (_restricted(torch.sqrt, (0.0, math.inf)),),
    "square": (_entrywise(lambda z: z * z),),
    "step": (_entrywise(lambda z: z.heaviside(z.new_zeros(()))),),
    "sum": (
        LayerCase(
            ((2, 3, 2),),
            (3,),
            options={"view": (2, 3, 2), "axes": (0, 2)},
            reference=lambda z: z.sum((1, 3)),
        ),
    ),
    "tan": tuple(_restricted(torch.tan, branch) for branch in ((-1.57, 1.57), (7.86, 10.99))),
    "tanh": (_entrywise(torch.tanh),),
    "threshold": tuple(
        _with_options(F.threshold, 0.1, threshold=0.1, value=value) for value in (0.0, 2.0)
    ),
    "trunc": (_entrywise(torch.trunc, kinks=WHOLE),),
}
