"""A graph's values over the reals, each op written from its definition and without torch.

Sums and products keep more bits than lie between the least and the greatest float64, so no
cancellation fools them. Other functions are right to `FUNCTION_BITS` bits of their own size.
"""

import itertools
import math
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
    return mp.exp(max(-FARTHEST_EXPONENT, min(z, FARTHEST_EXPONENT)))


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
    return mp.tanh(max(-FARTHEST_EXPONENT, min(z, FARTHEST_EXPONENT)))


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


def concat(node, *parts):
    return np.concatenate([z.reshape(node.options["outer"], -1) for z in parts], 1)


def viewed(node, z):
    return z.reshape(node.options["view"])


DEFINITIONS = {
    "abs": lambda node, z: abs(z),
    "add": lambda node, a, b: a + b,
    "batched_matmul": lambda node, z, weight: z @ weight,
    "centre": lambda node, z: z - z.sum(-1, keepdims=True) / z.shape[-1],
    "clamp": clamp,
    "concat": concat,
    "conv": conv,
    "conv_transpose": conv_transpose,
    "differences": differences,
    "exp": lambda node, z: exp(z),
    "fourier": fourier,
    "gather": lambda node, z, index: np.append(zeros(1), z)[index],
    "gelu": gelu,
    "leaky_relu": lambda node, z, slope: np.where(z > 0, z, z * slope),
    "linear": linear,
    "matmul": lambda node, a, b: a @ b,
    "max": lambda node, z: z.max(-1),
    "normalise": lambda node, a, b: a * b,
    "permute": lambda node, z: viewed(node, z).transpose(node.options["order"]),
    "product": lambda node, a, b: a * b,
    "reciprocal": lambda node, z: reciprocal(z),
    "relu": lambda node, z: np.maximum(z, ZERO),
    "reshape": lambda node, z: z,
    "rsqrt": lambda node, z: reciprocal(sqrt(z)),
    "scale_shift": lambda node, z, scale=1, shift=0: z * scale + shift,
    "sigmoid": lambda node, z: sigmoid(z),
    "softmax": softmax,
    "sqrt": lambda node, z: sqrt(z),
    "square": lambda node, z: z * z,
    "sum": lambda node, z: viewed(node, z).sum(tuple(node.options["axes"])),
    "tanh": lambda node, z: tanh(z),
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
