"""Seeded tiny networks. Most are written node by node, which is far quicker than an export."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

import fastdual
from fastdual import Box, Graph
from fastdual.graph.constants import literal
from fastdual.graph.node import INPUT, Node
from fastdual.layers import LAYERS

PROBES = 17  # the centre, and all the corners of up to four entries


@dataclass(frozen=True)
class Network:
    """`norms` holds the BatchNorm modules of a traced graph, by the name of their node."""

    graph: Graph
    regions: tuple
    norms: dict = field(default_factory=dict)


def hull(region):
    if isinstance(region, torch.Tensor):
        return region, region
    return region.hull()


def probes_of(region):
    """Corners around the first example. They let a bias put the end of a range at a kink."""
    lower, upper = (end[0].double() for end in hull(region))
    bits = torch.arange(lower.numel()).reshape(lower.shape) % 4
    counts = torch.arange(PROBES - 1).reshape(-1, *[1] * lower.dim())
    corners = torch.where((counts >> bits) % 2 == 1, upper, lower)
    return torch.cat([(lower + upper)[None] / 2, corners])


def storable(draws, values):
    largest = torch.finfo(draws.dtype).max
    return values.nan_to_num(0.0).clamp(-largest, largest).to(draws.stored)


def weight_for(draws, shape, probes):
    """Some weights undo their input's scale, so that a curve after them is not always flat."""
    size, scale = probes.abs().max().item(), None
    if draws.scales != "ordinary" and 0 < size < math.inf and draws.chance(0.4):
        scale = min(1 / size, torch.finfo(draws.dtype).max)
    return storable(draws, draws.numbers(shape, scale))


def bias_for(draws, probes):
    """For (probes, neurons): any bias, or one that cancels the centre or an end of the range."""
    if draws.chance(0.5):
        return storable(draws, draws.numbers(probes.shape[1:]))
    cancelled = draws.choice([probes[0], probes.amin(0), probes.amax(0)])
    left = draws.choice([0.0, 0.0, 1.0]) * draws.normals(cancelled.shape)
    return storable(draws, left - cancelled * draws.nearly_one())


class Writer:
    """Appends nodes to a graph. Each method takes the latest node and returns a later one."""

    def __init__(self, draws):
        self.draws, self.batch = draws, draws.choice([1, 1, 1, 2, 3])
        self.nodes, self.probes, self.regions = {}, {}, []

    def finish(self, output):
        inputs = tuple(name for name, node in self.nodes.items() if node.op == INPUT)
        graph = Graph(self.nodes, inputs, output.name, lookup=None, original=None)
        return Network(graph, tuple(self.regions))

    def input(self, *shape, region=None):
        region = region or self.draws.region((self.batch, *shape))
        if self.regions and self.draws.chance(0.2):
            region = hull(region)[0]
        node = Node(f"x{len(self.nodes)}", INPUT, shape)
        self.nodes[node.name], self.probes[node.name] = node, probes_of(region)
        self.regions.append(region)
        return node

    def node(self, op, inputs, shape=None, weights=None, **options):
        node, probes = self._try(op, inputs, shape, weights or {}, options)
        self.nodes[node.name], self.probes[node.name] = node, probes
        return node

    def _try(self, op, inputs, shape, weights, options):
        node = Node(
            name=f"{op}{len(self.nodes)}",
            op=op,
            shape=tuple(shape or inputs[0].shape),
            inputs=tuple(z.name for z in inputs),
            input_shapes=tuple(z.shape for z in inputs),
            options=options,
            weights={key: literal(weight) for key, weight in weights.items()},
        )
        doubles = {key: w.double() if w.is_floating_point() else w for key, w in weights.items()}
        return node, LAYERS[op](node, doubles).forward(*(self.probes[z.name] for z in inputs))

    def _weight(self, z, *shape):
        return weight_for(self.draws, shape, self.probes[z.name])

    def _with_bias(self, op, z, shape, weights, axis, key="bias", **options):
        """The bias has one entry for each place along `axis` of the output."""
        if self.draws.chance(0.85):
            probes = self._try(op, [z], shape, weights, options)[1]
            first = probes.movedim(axis % len(shape) + 1, 1).reshape(PROBES, shape[axis], -1)
            weights = {**weights, key: bias_for(self.draws, first[..., 0])}
        return self.node(op, [z], shape, weights, **options)

    def shaped(self, z, *shape):
        if z.size != math.prod(shape):
            z = self.linear(self.shaped(z, z.size), math.prod(shape))
        return z if z.shape == shape else self.node("reshape", [z], shape)

    def matrix(self, z):
        shapes = [(1, 2), (1, 3), (2, 2), (1, 4), (2, 3), (3, 2), (1, 5)]
        fitting = [shape for shape in shapes if math.prod(shape) == z.size]
        return self.shaped(z, *self.draws.choice(fitting or shapes))

    def partner(self, z, *shape):
        """A second operand: z itself, another input, an earlier node, or a function of z."""
        match self.draws.randrange(5):
            case 0:
                other = z
            case 1:
                other = self.input(*shape)
            case 2:
                other = self.draws.choice(list(self.nodes.values()))
            case 3:
                other = self.scale_shift(z)
            case _:
                other = self.node("relu", [self.scale_shift(z)])
        return self.shaped(other, *shape)

    def linear(self, z, width=None):
        width = width or self.draws.randint(1, 4 if len(z.shape) == 1 else 2)
        weights = {"weight": self._weight(z, width, z.shape[-1])}
        return self._with_bias("linear", z, (*z.shape[:-1], width), weights, -1)

    def scale_shift(self, z):
        shape = self.draws.choice([(), z.shape[-1:], z.shape])
        weights = {"scale": self._weight(z, *shape)} if self.draws.chance(0.8) else {}
        return self._with_bias("scale_shift", z, z.shape, weights, -1, "shift")

    def batched_matmul(self, z):
        z, columns = self.matrix(z), self.draws.randint(1, 2)
        stack, length = z.shape
        weights = {"weight": self._weight(z, stack, length, columns)}
        stacked = self.shaped(z, stack, 1, length)
        return self.node("batched_matmul", [stacked], (stack, 1, columns), weights)

    def convolution(self, z, transposed=False, plain=False):
        """A `plain` one is of the kind that the kernel and the windowed rows take."""
        draws = self.draws
        if not plain:
            z = self.shaped(z, *draws.choice([(1, 4), (2, 3), (1, 2, 3), (2, 2, 2), (1, 1, 2, 2)]))
        groups = 1 if plain else draws.choice([1, z.shape[0]])
        channels, axes = groups * draws.randint(1, 2 // groups), []
        for length in z.shape[1:]:
            before, after = draws.choice([(0, 0), (0, 0), (1, 1), (0, 1), (1, 0)])
            kernel, step = draws.choice([1, 2, 2, 3]), draws.choice([1, 1, 1, 2])
            gap = 1 if plain else draws.choice([1, 1, 2])
            reach = gap * (kernel - 1) + 1
            if transposed:
                size = (length - 1) * step + reach - before - after
            else:
                size = (length + before + after - reach) // step + 1
            fits = 1 <= size <= length + 1
            axes.append((size, kernel, step, (before, after), gap) if fits else unit_axis(length))
        sizes, kernel, stride, padding, dilation = zip(*axes, strict=True)
        first, second = (z.shape[0], channels) if transposed else (channels, z.shape[0])
        weights = {"weight": self._weight(z, first, second // groups, *kernel)}
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        op = "conv_transpose" if transposed else "conv"
        return self._with_bias(op, z, (channels, *sizes), weights, 0, **options)

    def centre(self, z):
        return self.node("centre", [self.matrix(z)])

    def fourier(self, z):
        z, part = self.matrix(z), self.draws.choice(["real", "imag"])
        axes = (-2, -1) if z.shape[0] > 1 and self.draws.chance(0.5) else (-1,)
        scale = self.draws.choice([1.0, 1 / z.size, -(z.size**-0.5)])
        return self.node("fourier", [z], axes=axes, part=part, scale=scale)

    def gather(self, z):
        index = [self.draws.randint(0, z.size) for _ in range(self.draws.randint(1, 5))]
        return self.node("gather", [z], (len(index),), {"index": torch.tensor(index)})

    def sparse(self, z):
        z, rows = self.matrix(z), self.draws.randint(1, 2)
        length, inner = z.shape
        places = {self.draws.randint(0, rows * length - 1) for _ in range(4)}
        places = torch.tensor(sorted(places))
        weights = {"row": places // length, "column": places % length}
        weights["weight"] = self._weight(z, rows, length).flatten()[places]
        return self.node("sparse", [z], (rows, inner), weights, outer=1, inner=inner)

    def concat(self, z):
        z = self.matrix(z)
        rows, length = z.shape
        other = self.partner(z, rows, 1)
        return self.node("concat", [z, other], (rows, length + 1), outer=rows)

    def permute(self, z):
        z = self.matrix(z)
        return self.node("permute", [z], z.shape[::-1], view=z.shape, order=(1, 0))

    def sum(self, z):
        z, axis = self.matrix(z), self.draws.choice([0, 1, 1])
        return self.node("sum", [z], (z.shape[1 - axis],), view=z.shape, axes=(axis,))

    def entrywise(self, z, op):
        return self.node(op, [z])

    def of_two(self, z, op):
        return self.node(op, [z, self.partner(z, *z.shape)])

    def of_vectors(self, z, op):
        z = self.matrix(z)
        return self.node(op, [z], z.shape[:1])

    def cancelling_residual(self, z):
        """z − z or z − relu(z), nearly: large terms whose sum is small."""
        other = self.node("relu", [z]) if self.draws.chance(0.5) else z
        scale = torch.tensor(-self.draws.nearly_one(), dtype=self.draws.stored)
        return self.node("add", [z, self.node("scale_shift", [other], None, {"scale": scale})])

    def gelu(self, z):
        return self.node("gelu", [z], approximate=self.draws.choice(["none", "tanh"]))

    def leaky_relu(self, z):
        slope = self.draws.numbers(self.draws.choice([(), z.shape]))
        return self.node("leaky_relu", [z], None, {"slope": storable(self.draws, slope)})

    def clamp(self, z):
        limits = torch.stack([-bias_for(self.draws, self.probes[z.name]) for _ in range(2)])
        weights = {"low": limits.amin(0), "high": limits.amax(0)}
        weights.pop(self.draws.choice(["low", "high", None, None]), None)
        return self.node("clamp", [z], None, weights)

    def restricted(self, z, op, weights=None):
        """Mostly inside the function's domain, and sometimes at its very edge or across it."""
        if self.draws.chance(0.9):
            z = self.node(self.draws.choice(["abs", "square", "relu", "sigmoid"]), [z])
            if self.draws.chance(0.9):
                shift = storable(self.draws, self.draws.uniforms(z.shape) * self.draws.scale())
                z = self.node("scale_shift", [z], None, {"shift": shift})
        if op == "reciprocal" and self.draws.chance(0.4):
            z = self.node("scale_shift", [z], None, {"scale": self._weight(z, *z.shape)})
        return self.node(op, [z], None, weights)

    def with_options(self, z, op, *keys):
        choices = [0.0, 0.1, 0.5, 1.0, 1.67, 20.0]
        return self.node(op, [z], **{key: self.draws.choice(choices) for key in keys})

    def squeezed(self, z, op, shift=0.0):
        """Mostly within 1 of `shift`, and often at the very edge of that."""
        if self.draws.chance(0.9):
            z = self.node(self.draws.choice(["sigmoid", "sin", "softsign"]), [z])
        scale = self.draws.choice([1.0, 0.5, self.draws.nearly_one()])
        weights = torch.tensor([scale, shift], dtype=self.draws.stored)
        weights = dict(zip(("scale", "shift"), weights, strict=True))
        return self.node(op, [self.node("scale_shift", [z], None, weights)])

    def power(self, z):
        exponent = self.draws.choice([3, 4, 7, 0, 1, -1, -2, -3, 0.1, 1 / 3, 1.5, 2.7, -0.3])
        weights = {"exponent": torch.tensor(exponent, dtype=self.draws.stored)}
        if exponent % 1 or (exponent < 0 and self.draws.chance(0.5)):
            return self.restricted(z, "power", weights)
        return self.node("power", [z], None, weights)

    def product(self, z):
        shape = self.draws.choice([z.shape, z.shape, (*z.shape[:-1], 1)])
        return self.node("product", [z, self.partner(z, *shape)])

    def matmul(self, z):
        z, columns = self.matrix(z), self.draws.randint(1, 2)
        other = self.partner(z, z.shape[1], columns)
        return self.node("matmul", [z, other], (z.shape[0], columns))

    def softmax(self, z, long=False):
        z, weights = self.matrix(z), {}
        if self.draws.chance(0.4):
            weights["keep"] = self.draws.uniforms(z.shape) < 0.6
            weights["keep"][:, self.draws.randrange(z.shape[1])] = True
        if long:
            total = self.node("log_sum_exp", [z], z.shape[:1], weights)
            logs = self.node("log_shares", [z, total], (*z.shape, 1), weights)
            return self.node("shares", [logs], z.shape, weights)
        d = self.node("differences", [z], (*z.shape, z.shape[1]), weights)
        return self.node("softmax", [d], z.shape, weights)

    def normalise(self, z):
        """LayerNorm or RMSNorm, as the importers write them."""
        z, centred = self.matrix(z), self.draws.chance(0.6)
        d = self.node("centre", [z]) if centred else z
        rows, length = d.shape
        squares = self.node("sum", [self.node("square", [d])], (rows, 1), view=d.shape, axes=(1,))
        eps = self.draws.choice([1e-12, 1e-5, 0.1])
        scale, shift = torch.tensor([1 / length, eps], dtype=torch.float64)
        variance = self.node("scale_shift", [squares], None, {"scale": scale, "shift": shift})
        inputs = [d, self.node("rsqrt", [variance])]
        return self.node("normalise", inputs, limit=math.sqrt(length - centred))

    def user_affine(self, z):
        shift = storable(self.draws, self.draws.numbers(z.shape))
        weights = {"scale": self._weight(z, *z.shape), "shift": shift}
        return self.node("user_affine", [z], None, weights)


def unit_axis(length):
    """The size, kernel, stride, padding and dilation of an axis that a convolution leaves alone."""
    return length, 1, 1, (0, 0), 1


AFFINE_BLOCKS = [
    Writer.linear,
    Writer.scale_shift,
    Writer.batched_matmul,
    Writer.convolution,
    partial(Writer.convolution, transposed=True),
    Writer.centre,
    Writer.fourier,
    Writer.gather,
    Writer.sparse,
    Writer.concat,
    Writer.permute,
    Writer.sum,
    partial(Writer.of_two, op="add"),
    Writer.cancelling_residual,
    Writer.user_affine,
]
ENTRYWISE = ["relu", "abs", "exp", "square", "sigmoid", "tanh"]
ENTRYWISE += ["user_curve", "user_elementwise", "user_piecewise", "user_smooth"]
NONLINEAR_BLOCKS = [
    *(partial(Writer.entrywise, op=op) for op in ENTRYWISE),
    *(partial(Writer.restricted, op=op) for op in ("sqrt", "rsqrt", "reciprocal")),
    *(partial(Writer.of_vectors, op=op) for op in ("max", "user_vector")),
    partial(Writer.of_two, op="user_fused"),
    Writer.gelu,
    Writer.leaky_relu,
    Writer.clamp,
    Writer.product,
    Writer.matmul,
    Writer.softmax,
    partial(Writer.softmax, long=True),
    Writer.normalise,
]
PLAIN_CURVES = ["asinh", "atan", "cos", "cosh", "erf", "hardswish", "mish", "silu", "sin", "sinh"]
PLAIN_CURVES += ["softsign", "tan", "ceil", "floor", "round", "sign", "step", "trunc"]
CURVE_BLOCKS = [
    *(partial(Writer.entrywise, op=op) for op in PLAIN_CURVES),
    *(partial(Writer.squeezed, op=op) for op in ("asin", "atanh", "logit", "tan")),
    partial(Writer.squeezed, op="acosh", shift=2.0),
    partial(Writer.restricted, op="log"),
    Writer.power,
    Writer.power,
    lambda writer, z: writer.with_options(z, "elu", "alpha"),
    lambda writer, z: writer.with_options(z, "shrink", "threshold", "bias"),
    lambda writer, z: writer.with_options(z, "softplus", "threshold"),
    lambda writer, z: writer.with_options(z, "softshrink", "threshold"),
    lambda writer, z: writer.with_options(z, "threshold", "threshold", "value"),
]


def any_layers(draws, nonlinear=NONLINEAR_BLOCKS):
    writer = Writer(draws)
    z = writer.input(draws.randint(1, 4))
    for _ in range(draws.choice([1, 1, 2, 2, 3])):
        if draws.chance(0.7):
            z = draws.choice([Writer.linear, draws.choice(AFFINE_BLOCKS)])(writer, z)
        z = draws.choice(nonlinear)(writer, z)
    if draws.chance(0.6):
        z = draws.choice([Writer.linear, draws.choice(AFFINE_BLOCKS)])(writer, z)
    if draws.chance(0.3):
        # A box whose end is rounded across this kink would lose the whole neuron.
        z = writer.linear(writer.entrywise(writer.scale_shift(z), "relu"))
    return writer.finish(z)


def only_relus(draws):
    writer = Writer(draws)
    z = writer.input(draws.randint(1, 4))
    for _ in range(draws.randint(0, 3)):
        for _ in range(draws.choice([1, 1, 2])):
            z = draws.choice([Writer.linear, draws.choice(AFFINE_BLOCKS)])(writer, z)
        z = writer.entrywise(z, "relu")
    return writer.finish(draws.choice([Writer.linear, draws.choice(AFFINE_BLOCKS)])(writer, z))


def convolutional(draws):
    """Maps that are larger than a neuron's window."""
    writer = Writer(draws)
    z = writer.input(*draws.choice([(1, 7), (2, 6), (1, 4, 4), (1, 3, 5)]))
    op = draws.choice(["relu", "relu", "relu", "tanh", "abs"])
    for _ in range(draws.randint(2, 3)):
        y = writer.convolution(z, plain=draws.chance(0.9))
        if draws.chance(0.25):
            y = writer.scale_shift(y)
        if y.shape == z.shape and draws.chance(0.6):
            y = writer.node("add", [y, z])
        z = writer.entrywise(y, op)
    return writer.finish(writer.linear(writer.shaped(z, z.size), 2))


def narrowing(draws):
    """A chain that the ellipsoid screens. Only a layer of eight gets a direction for a gap."""
    writer, first = Writer(draws), draws.randint(1, 3)
    z = writer.input(3 * first + draws.randint(0, 2))
    for width in (first, *draws.choice([(2,), (3, 2), (8, 2)])):
        z = writer.entrywise(writer.linear(z, width), "relu")
    return writer.finish(writer.linear(z, 2))


def magnifying(draws):
    """Large weights on a subnormal box, whose ends no share of their own size can move."""
    writer, number, width = Writer(draws), torch.finfo(draws.dtype), draws.randint(1, 3)
    size = number.tiny * number.eps ** draws.random()
    ends = (size * draws.normals((2, writer.batch, width))).to(draws.dtype)
    z = writer.input(width, region=Box(ends.amin(0), ends.amax(0)))
    weight = storable(draws, draws.normals((width, width)) * number.max ** draws.uniform(0.3, 1))
    z = writer.node("linear", [z], None, {"weight": weight})
    return writer.finish(draws.choice(NONLINEAR_BLOCKS + CURVE_BLOCKS)(writer, z))


def with_batch_norm(draws):
    """A module whose BatchNorm may have a large mean·scale that its bias cancels."""
    width, spatial = draws.randint(1, 3), draws.choice([(), (), (2, 2)])
    region = draws.region((draws.randint(1, 2), 2, *spatial))
    first = nn.Conv2d(2, width, 1) if spatial else nn.Linear(2, width)
    norm = (nn.BatchNorm2d if spatial else nn.BatchNorm1d)(width, eps=draws.choice([1e-5, 1e-3]))
    last = nn.Linear(width * math.prod(spatial), 2)
    activation = draws.choice([nn.ReLU, nn.ReLU, nn.Tanh, nn.Identity])()
    model = nn.Sequential(first, norm, activation, nn.Flatten(), last).to(draws.stored).eval()
    # A graph follows its module's parameters. The import check needs them still tame.
    graph = fastdual.trace(model.requires_grad_(False), torch.ones_like(hull(region)[0]))
    for tensor in (*model.parameters(), norm.running_mean):
        tensor.copy_(storable(draws, draws.numbers(tensor.shape)))
    norm.running_var.copy_(draws.uniforms([width]) * draws.scale())
    cancels = draws.chance(0.7)
    if cancels and draws.scales != "ordinary":
        norm.running_mean.copy_(draws.normals([width]) * 10 ** draws.uniform(0, 20))
    # A folded weight that overflows is refused, like any other infinite weight.
    root = math.sqrt(torch.finfo(draws.dtype).max)
    norm.running_mean.clamp_(-root / 10, root / 10)
    norm.weight.clamp_(-root / 1000, root / 1000)
    if cancels:
        scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        norm.bias.copy_(storable(draws, norm.running_mean * scale))
    (name,) = (name for name, node in graph.nodes.items() if node.op == "scale_shift")
    return Network(graph, (region,), {name: norm})


FAMILIES = (any_layers,) * 7 + (only_relus,) * 2 + (convolutional, narrowing, with_batch_norm)
FAMILIES += (partial(any_layers, nonlinear=CURVE_BLOCKS),) * 4


def random_network(draws):
    if draws.scales == "underflowing" and draws.chance(0.2):
        return magnifying(draws)
    return draws.choice(FAMILIES)(draws)
