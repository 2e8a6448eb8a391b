"""A graph's values over the reals, each op written from its definition and without torch.

Sums and products keep more bits than lie between the least and the greatest float64, so no
cancellation fools them. Other functions are right to `FUNCTION_BITS` bits of their own size.
"""

import itertools
import math
import sys
from functools import cache

import mpmath
import numpy as np
import torch

from fastdual.graph.constants import Evaluator

SUM_BITS = 3000
FUNCTION_BITS = 320
# e to this power is 400,000 decades beyond any float, so no bound can tell it from a greater one.
FARTHEST_EXPONENT = 10**6

mp = mpmath.MPContext()
mp.prec = SUM_BITS
ZERO, ONE = mp.mpf(0), mp.mpf(1)


class UndefinedError(ArithmeticError):
    """A root of a negative number, or a division by zero."""


def real(value):
    """A float or a tensor of floats as an array of the same real numbers."""
    floats = torch.as_tensor(value, dtype=torch.float64).detach()
    return np.array([mp.mpf(x) for x in floats.flatten().tolist()]).reshape(floats.shape)


def zeros(*shape):
    return np.full(shape, ZERO, dtype=object)


def entrywise(function):
    """Lifts a function of one number to arrays."""

    def rounded(z):
        with mp.workprec(FUNCTION_BITS):
            return function(z)

    return np.frompyfunc(rounded, 1, 1)


@entrywise
def exp(z):
    return mp.exp(near(z))


@entrywise
def sqrt(z):
    if z < 0:
        raise UndefinedError
    return mp.sqrt(z)


@entrywise
def reciprocal(z):
    if z == 0:
        raise UndefinedError
    return 1 / z


@entrywise
def tanh(z):
    return mp.tanh(near(z))


@entrywise
def normal_share_below(z):
    farthest = math.isqrt(FARTHEST_EXPONENT)
    return mp.erfc(-max(-farthest, min(z, farthest)) / mp.sqrt(2)) / 2


def sigmoid(z):
    return reciprocal(1 + exp(-z))


def gelu(node, z):
    if node.options["approximate"] == "none":
        return z * normal_share_below(z)
    # This is (1 + tanh t)/2, without its cancellation.
    return z * sigmoid((z + z**3 * mp.mpf("0.044715")) * (2 * sqrt(2 / mp.pi)))


def curve(function, defined=lambda z: True):
    """An entrywise op without options. No float follows what goes beyond the greatest float."""

    def guarded(z):
        if abs(z) > sys.float_info.max or not defined(z):
            raise UndefinedError
        return function(z)

    return lambda node, z: entrywise(guarded)(z)


def near(z):
    return max(-FARTHEST_EXPONENT, min(z, FARTHEST_EXPONENT))


def smooth_softplus(z):
    return np.maximum(z, ZERO) + entrywise(mp.log1p)(exp(-abs(z)))


def softplus(node, z):
    return np.where(z > node.options["threshold"], z, smooth_softplus(z))


def elu(node, z):
    below = entrywise(lambda z: mp.expm1(near(min(z, ZERO))))(z)
    return np.where(z > 0, z, below * mp.mpf(node.options["alpha"]))


def power(node, z, exponent):
    def one(z, exponent):
        if (z < 0 and not mp.isint(exponent)) or (z == 0 and exponent < 0):
            raise UndefinedError
        return z**exponent

    with mp.workprec(FUNCTION_BITS):
        return np.frompyfunc(one, 2, 1)(z, exponent)


def shrink(z, threshold, bias):
    return np.where(z > threshold, z - bias, np.where(z < -threshold, z + bias, ZERO))


def clamp(node, z, low=None, high=None):
    z = z if low is None else np.maximum(z, low)
    return z if high is None else np.minimum(z, high)


def linear(node, z, weight, bias=0):
    return z @ weight.T + bias


def taps(node, kernel, positions, lengths):
    """Each (tap, position, place) with place = position·stride − padding + tap·dilation."""
    geometry = [node.options[key] for key in ("stride", "padding", "dilation")]
    for tap, position in itertools.product(np.ndindex(kernel), np.ndindex(positions)):
        place = tuple(
            i * step - before + k * gap
            for i, k, step, (before, _), gap in zip(position, tap, *geometry, strict=True)
        )
        if all(0 <= j < length for j, length in zip(place, lengths, strict=True)):
            yield tap, position, place


def channel_pairs(node, weight):
    """Each (first axis of the weight, second axis, the second's channel among all groups)."""
    per_group = len(weight) // node.options["groups"]
    for first, second in np.ndindex(weight.shape[:2]):
        yield first, second, first // per_group * weight.shape[1] + second


def with_channel_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 1))


def conv(node, z, weight, bias=None):
    y = zeros(*node.shape)
    for tap, position, place in taps(node, weight.shape[2:], y.shape[1:], z.shape[1:]):
        for output, column, source in channel_pairs(node, weight):
            y[output, *position] += weight[output, column, *tap] * z[source, *place]
    return with_channel_bias(y, bias)


def conv_transpose(node, z, weight, bias=None):
    y = zeros(*node.shape)
    for tap, position, place in taps(node, weight.shape[2:], z.shape[1:], y.shape[1:]):
        for source, column, output in channel_pairs(node, weight):
            y[output, *place] += weight[source, column, *tap] * z[source, *position]
    return with_channel_bias(y, bias)


@cache
def wave(part, turns, period):
    angle = mp.mpf(2 * turns) / period
    with mp.workprec(FUNCTION_BITS):
        return mp.cospi(angle) if part == "real" else -mp.sinpi(angle)


def fourier(node, z):
    axes = [axis % z.ndim for axis in node.options["axes"]]
    period = math.prod(z.shape[axis] for axis in axes)
    y = zeros(*z.shape)
    for j, k in itertools.product(np.ndindex(z.shape), repeat=2):
        if all(j[axis] == k[axis] for axis in range(z.ndim) if axis not in axes):
            turns = sum(j[axis] * k[axis] * period // z.shape[axis] for axis in axes)
            y[j] += wave(node.options["part"], turns % period, period) * z[k]
    return y * mp.mpf(node.options["scale"])


def counted_pairs(size, keep):
    return ~np.eye(size, dtype=bool) & keep[..., :, None] & keep[..., None, :]


def differences(node, s, keep=True):
    pairs = counted_pairs(s.shape[-1], np.broadcast_to(keep, s.shape))
    return np.where(pairs, s[..., None, :] - s[..., :, None], ZERO)


def softmax(node, d, keep=True):
    keep = np.broadcast_to(keep, node.shape)
    others = np.where(counted_pairs(d.shape[-1], keep), exp(d), ZERO).sum(-1)
    return np.where(keep, reciprocal(1 + others), ZERO)


def log_sum_exp(node, s, keep=True):
    def of_row(scores):
        *others, top = sorted(scores)
        return top + entrywise(mp.log1p)(sum((exp(z - top) for z in others), ZERO))

    return [of_row(row[kept]) for row, kept in zip(s, np.broadcast_to(keep, s.shape), strict=True)]


def concat(node, *parts):
    return np.concatenate([z.reshape(node.options["outer"], -1) for z in parts], 1)


def sparse(node, z, row, column, weight):
    y = zeros(node.size).reshape(node.shape)
    for i, j, w in zip(row, column, weight, strict=True):
        y[i] = y[i] + z[j] * w
    return y


def viewed(node, z):
    return z.reshape(node.options["view"])


DEFINITIONS = {
    "abs": lambda node, z: abs(z),
    "acosh": curve(mp.acosh, lambda z: z >= 1),
    "add": lambda node, a, b: a + b,
    "asin": curve(mp.asin, lambda z: abs(z) <= 1),
    "asinh": curve(mp.asinh),
    "atan": curve(mp.atan),
    "atanh": curve(mp.atanh, lambda z: abs(z) < 1),
    "batched_matmul": lambda node, z, weight: z @ weight,
    "ceil": curve(mp.ceil),
    "centre": lambda node, z: z - z.sum(-1, keepdims=True) / z.shape[-1],
    "clamp": clamp,
    "concat": concat,
    "conv": conv,
    "conv_transpose": conv_transpose,
    "cos": curve(mp.cos),
    "cosh": curve(lambda z: mp.cosh(near(z))),
    "differences": differences,
    "elu": elu,
    "erf": curve(lambda z: mp.erf(near(z))),
    "exp": lambda node, z: exp(z),
    "floor": curve(mp.floor),
    "fourier": fourier,
    "gather": lambda node, z, index: np.append(zeros(1), z)[index],
    "gelu": gelu,
    "hardswish": lambda node, z: z * clamp(node, z + 3, ZERO, 6 * ONE) / 6,
    "leaky_relu": lambda node, z, slope: np.where(z > 0, z, z * slope),
    "linear": linear,
    "log": curve(mp.log, lambda z: z > 0),
    "log_shares": lambda node, s, total, keep=True: np.where(keep, s - total[:, None], ZERO),
    "log_sum_exp": log_sum_exp,
    "logit": curve(lambda z: mp.log(z / (1 - z)), lambda z: 0 < z < 1),
    "matmul": lambda node, a, b: a @ b,
    "max": lambda node, z: z.max(-1),
    "mish": lambda node, z: z * tanh(smooth_softplus(z)),
    "normalise": lambda node, a, b: a * b,
    "permute": lambda node, z: viewed(node, z).transpose(node.options["order"]),
    "power": power,
    "product": lambda node, a, b: a * b,
    "reciprocal": lambda node, z: reciprocal(z),
    "relu": lambda node, z: np.maximum(z, ZERO),
    "reshape": lambda node, z: z,
    "round": curve(mp.nint),
    "rsqrt": lambda node, z: reciprocal(sqrt(z)),
    "scale_shift": lambda node, z, scale=1, shift=0: z * scale + shift,
    "shares": lambda node, t, keep=True: np.where(keep, exp(np.minimum(t[..., 0], ZERO)), ZERO),
    "shrink": lambda node, z: shrink(z, **node.options),
    "sigmoid": lambda node, z: sigmoid(z),
    "sign": curve(mp.sign),
    "silu": lambda node, z: z * sigmoid(z),
    "sin": curve(mp.sin),
    "sinh": curve(lambda z: mp.sinh(near(z))),
    "softmax": softmax,
    "softplus": softplus,
    "softshrink": lambda node, z: shrink(z, node.options["threshold"], node.options["threshold"]),
    "softsign": lambda node, z: z / (1 + abs(z)),
    "sparse": sparse,
    "sqrt": lambda node, z: sqrt(z),
    "square": lambda node, z: z * z,
    "step": lambda node, z: np.where(z > 0, ONE, ZERO),
    "sum": lambda node, z: viewed(node, z).sum(tuple(node.options["axes"])),
    "tan": curve(mp.tan),
    "tanh": lambda node, z: tanh(z),
    "threshold": lambda node, z: np.where(
        z > node.options["threshold"], z, mp.mpf(node.options["value"])
    ),
    "trunc": curve(lambda z: mp.floor(z) if z > 0 else mp.ceil(z)),
    "user_affine": lambda node, z, scale, shift: (z * scale).cumsum(-1) + shift,
    "user_curve": lambda node, z: (exp(z) + exp(-z)) / 2,
    "user_elementwise": lambda node, z: np.maximum(z, z / 4),
    "user_fused": lambda node, a, b: abs(a) - b,
    "user_piecewise": lambda node, z: z - clamp(node, z, -ONE / 2, ONE / 2),
    "user_smooth": lambda node, z: z * sigmoid(z),
    "user_vector": lambda node, z: (z * z).sum(-1),
}


def batch_norm_weights(norm, rank):
    """The scale and shift that a BatchNorm's own parameters stand for."""
    scale = real(norm.weight) / sqrt(real(norm.running_var) + mp.mpf(norm.eps))
    shift = real(norm.bias) - real(norm.running_mean) * scale
    per_channel = (-1, *[1] * (rank - 1))
    return {"scale": scale.reshape(per_channel), "shift": shift.reshape(per_channel)}


class Oracle:
    """`norms` holds, by node, the BatchNorm modules whose folded weights are not to be trusted."""

    def __init__(self, graph, norms):
        self.graph = graph
        evaluate = Evaluator(graph.lookup, torch.float64, torch.device("cpu"))

        def stored(constant):
            tensor = evaluate(constant)
            return real(tensor) if tensor.is_floating_point() else tensor.numpy()

        self.weights = {
            name: {key: stored(constant) for key, constant in node.weights.items()}
            for name, node in graph.nodes.items()
        }
        for name, norm in norms.items():
            self.weights[name] = batch_norm_weights(norm, len(graph.nodes[name].shape))

    def values(self, point):
        """Each node's value at one array for each input, up to the first that is undefined."""
        values = dict(zip(self.graph.inputs, point, strict=True))
        for name, node in self.graph.nodes.items():
            if name not in values:
                inputs = [values[source] for source in node.inputs]
                try:
                    value = DEFINITIONS[node.op](node, *inputs, **self.weights[name])
                except UndefinedError:
                    break
                values[name] = np.asarray(value, dtype=object).reshape(node.shape)
        return values
