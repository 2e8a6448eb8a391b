"""Tiny modules for every supported operation. `CASES[name]()` gives (module, input shape)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import fastdual
from crosscheck.bridge.import_check import compare

VECTOR, SERIES, IMAGE = (4,), (2, 5), (2, 4, 3)


class Function(nn.Module):
    """`forward(x)` is `function(self, x)`. Keywords become submodules, parameters or attributes."""

    def __init__(self, function, buffers=None, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def trained(norm):
    """A BatchNorm with statistics of its own, and scales of both signs."""
    with torch.no_grad():
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
        for parameter in norm.parameters():
            parameter.normal_()
    return norm


def between_relus(shape, build):
    """Linear, ReLU, the module under test, ReLU, linear: seeded, in eval mode."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        first = nn.Linear(shape[-1], shape[-1])
        body = nn.Sequential(first, nn.ReLU(), build(), nn.Flatten()).eval()
        width = body(torch.zeros(1, *shape)).shape[1]
        # A linear layer first, since many operations give nothing negative for a ReLU to cut.
        return body.extend([nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, 3)]).eval(), shape


def calling(function, **shapes):
    """Builds a `Function` with a random parameter of each given shape."""
    return lambda: Function(function, **{name: weight(*shape) for name, shape in shapes.items()})


def write_through_view(m, x):
    y = x * m.w
    y[:, :2] += x[:, 2:]
    y[:, 3] = 0.5
    y[:, 1:3].relu_()
    return y


def write_to_base(m, x):
    y = x - 0.1
    view = y.view(-1, 2, 2).transpose(1, 2)
    y.mul_(m.w).relu_()
    return view


def fill_new_tensor(m, x):
    y = torch.empty(len(x), 6, dtype=x.dtype, device=x.device)
    y[:, :4] = x
    y[:, 4:] = m.w
    y[:, [0, 5]] = x[:, 1:3] * 2
    return y + x.new_ones(6) + torch.zeros_like(y)


def without_gradient(m, x):
    return x * m.w / m.w.detach().abs().max()


def residual(m, x):
    y = m.norm(m.conv(x))
    y += x
    return m.relu(y)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return Function(lambda m, x: m.second(m.first(x).relu()), first=first, second=second)


def repeated():
    layer, relu = nn.Linear(4, 4), nn.ReLU()
    layer.weight.detach().mul_(4)  # or the second call's ReLUs are all off
    return nn.Sequential(layer, relu, layer, relu)


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] - 1)
    layer.register_forward_hook(lambda _, inputs, output: 2 * output + inputs[0])
    return layer


# Stock layers, which a Sequential passes on without export.
STOCK = {
    "linear": (VECTOR, lambda: nn.Linear(4, 3, bias=False)),
    "conv1d": (SERIES, lambda: nn.Conv1d(2, 2, 2, stride=2, padding=1, dilation=2)),
    "conv2d": (IMAGE, lambda: nn.Conv2d(2, 4, (3, 2), stride=2, padding=(1, 0), groups=2)),
    "conv3d": ((1, 2, 3, 2), lambda: nn.Conv3d(1, 2, 2)),
    "conv_same": (IMAGE, lambda: nn.Conv2d(2, 1, (2, 3), padding="same")),
    "conv_reflect": (IMAGE, lambda: nn.Conv2d(2, 1, 2, padding="same", padding_mode="reflect")),
    "conv_replicate": (SERIES, lambda: nn.Conv1d(2, 1, 3, padding=2, padding_mode="replicate")),
    "conv_circular": (IMAGE, lambda: nn.Conv2d(2, 1, 3, padding=1, padding_mode="circular")),
    "conv_transpose1d": (SERIES, lambda: nn.ConvTranspose1d(2, 2, 2, 2, 0, 1, 2, dilation=2)),
    "conv_transpose2d": (IMAGE, lambda: nn.ConvTranspose2d(2, 1, 2, (1, 2), 1, (0, 1))),
    "batch_norm1d": (VECTOR, lambda: trained(nn.BatchNorm1d(4, affine=False))),
    "batch_norm2d": (IMAGE, lambda: trained(nn.BatchNorm2d(2, eps=0.1))),
    "avg_pool1d": (SERIES, lambda: nn.AvgPool1d(2, ceil_mode=True)),
    "avg_pool2d": (IMAGE, lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "avg_pool_divisor": (IMAGE, lambda: nn.AvgPool2d(2, divisor_override=3)),
    "adaptive_pool": (IMAGE, lambda: nn.AdaptiveAvgPool2d((3, None))),
    "global_pool": (IMAGE, lambda: nn.AdaptiveAvgPool2d(1)),
    "identities": (VECTOR, lambda: nn.Sequential(nn.Identity(), nn.Dropout(), nn.Sequential())),
    "relu_in_place": (
        VECTOR,
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2)), nn.ReLU(inplace=True)),
    ),
    "repeated": (VECTOR, repeated),
}

EXPORTED = {
    "matmul": (SERIES, calling(lambda m, x: m.a @ x @ m.b, a=(3, 2), b=(5, 2))),
    "matmul_vector": (SERIES, calling(lambda m, x: (m.a @ x) + (x @ m.b)[:, :1], a=(2,), b=(5,))),
    "matmul_stack": (IMAGE, calling(lambda m, x: m.a @ x @ m.b, a=(2, 2, 4), b=(2, 3, 2))),
    "addmm": (
        VECTOR,
        calling(lambda m, x: torch.addmm(m.b, x, m.w, beta=0.5, alpha=2), b=(3,), w=(4, 3)),
    ),
    "bmm": (SERIES, calling(lambda m, x: x.bmm(m.w.expand(len(x), 5, 2)), w=(5, 2))),
    "einsum": (IMAGE, calling(lambda m, x: torch.einsum("bchw,cwk->bkc", x, m.w), w=(2, 3, 2))),
    "functional_conv": (
        IMAGE,
        calling(lambda m, x: F.avg_pool2d(F.conv2d(x, m.w.tanh(), padding=1), 2), w=(1, 2, 2, 2)),
    ),
    "arithmetic": (
        VECTOR,
        calling(lambda m, x: torch.add(1 - x / m.w, -x, alpha=3).sub(m.w, alpha=0.3) * 2, w=(4,)),
    ),
    "broadcast": (SERIES, calling(lambda m, x: x[:, :1] * m.w + x[..., :1], w=(2, 1))),
    "normalise": (
        IMAGE,
        lambda: Function(
            lambda m, x: (x - m.mean.data[:, None, None]) / m.std.to(x).view(1, 2, 1, 1),
            buffers={"mean": torch.rand(2)},
            std=torch.tensor([0.5, 2.0]),
        ),
    ),
    "made_constants": (
        VECTOR,
        calling(lambda m, x: x * torch.arange(4).to(x) - torch.tensor([1.0, 0, 2, 0.5]).type_as(x)),
    ),
    "without_gradient": (VECTOR, calling(without_gradient, w=(4,))),
    "residual": (
        IMAGE,
        lambda: Function(
            residual,
            conv=nn.Conv2d(2, 2, 3, padding=1),
            norm=trained(nn.BatchNorm2d(2)),
            relu=nn.ReLU(inplace=True),
        ),
    ),
    "same_operand_twice": (VECTOR, calling(lambda m, x: torch.cat([x + x, x, x], 1))),
    "cat_constant": (
        SERIES,
        calling(lambda m, x: torch.cat([m.w.expand(len(x), 2, 1), x], -1), w=(2, 1)),
    ),
    "stack": (VECTOR, calling(lambda m, x: torch.stack([x, (0.2 - x).relu()], -1))),
    "split": (SERIES, calling(lambda m, x: torch.cat(x.split([2, 3], 2)[::-1], 2))),
    "chunk": (VECTOR, calling(lambda m, x: torch.sub(*x.chunk(2, 1)))),
    "unbind": (SERIES, calling(lambda m, x: torch.sub(*x.unbind(1)))),
    "reshape": (IMAGE, calling(lambda m, x: x.reshape(-1, 3, 8).unsqueeze(1).squeeze(1)[:, 1])),
    "permute": (IMAGE, calling(lambda m, x: x.permute(0, 3, 1, 2).transpose(1, 2).mT)),
    "batch_axis_moved": (
        SERIES,
        calling(lambda m, x: F.linear(x.transpose(0, 1), m.w).relu().transpose(0, 1), w=(3, 5)),
    ),
    "batch_axis_merged": (
        SERIES,
        calling(lambda m, x: (x.reshape(-1, 5) @ m.w).relu().view(-1, 6), w=(5, 3)),
    ),
    "slice": (IMAGE, calling(lambda m, x: x[:, -1, ::2, 1:].narrow(1, 0, 2))),
    "index": (
        SERIES,
        lambda: Function(
            lambda m, x: x[:, [1, 0, 1]].index_select(2, m.order),
            buffers={"order": torch.tensor([4, 0, 0])},
        ),
    ),
    "mask": (
        VECTOR,
        lambda: Function(
            lambda m, x: torch.where(m.mask, x, -x).masked_fill(m.mask.roll(1), 0.5) + x * m.mask,
            buffers={"mask": torch.tensor([True, False, False, True])},
        ),
    ),
    "flip_roll": (SERIES, calling(lambda m, x: x.flip(1).roll(2, 2))),
    "expand_repeat": (
        VECTOR,
        calling(lambda m, x: x[:, None].expand(-1, 2, -1) - x.repeat(1, 2).view(-1, 4, 2).mT),
    ),
    "pad": (IMAGE, calling(lambda m, x: F.pad(F.pad(x, (1, -1)), (0, 1, -2, 0), value=0.5))),
    "upsample": (SERIES, lambda: nn.Upsample(scale_factor=1.5)),
    # Its weights are those of the traced dtype, and only quarters are the same in every dtype.
    "linear upsample": (SERIES, lambda: nn.Upsample(scale_factor=2, mode="linear")),
    "pixel_shuffle": ((4, 1, 2), lambda: nn.PixelShuffle(2)),
    "sum_mean": (IMAGE, calling(lambda m, x: x.sum((1, 3)) - x.mean(-1, keepdim=True)[:, 0, :, 0])),
    "clamp": (VECTOR, calling(lambda m, x: (x - 0.2).clamp(min=0) - (0.1 - x).clamp_min(0))),
    "copies": (
        VECTOR,
        calling(lambda m, x: F.dropout(x.clone().double().to(x.dtype), 0.5, m.training)),
    ),
    "write_through_view": (VECTOR, calling(write_through_view, w=(4,))),
    "write_to_base": (VECTOR, calling(write_to_base, w=(4,))),
    "fill_new_tensor": (VECTOR, calling(fill_new_tensor, w=(2,))),
    "tied": (VECTOR, tied),
    "weight_norm": (VECTOR, lambda: parametrizations.weight_norm(nn.Linear(4, 3))),
    "spectral_norm": (SERIES, lambda: parametrizations.spectral_norm(nn.Conv1d(2, 2, 2))),
    "hooked": (VECTOR, hooked),
    "one_example_only": (SERIES, calling(lambda m, x: x.view(1, -1))),
}

CASES = {name: partial(between_relus, *case) for name, case in (STOCK | EXPORTED).items()}


def side_by_side(functions, **members):
    """One module whose output joins those of all `functions`, which saves exports."""

    def joined(m, x, *more):
        return torch.cat([f(m, x, *more).reshape(len(x), -1) for f in functions], 1)

    return Function(joined, **members)


def assert_follows(module, *inputs, eps=0.05):
    """After its weights move, the graph equals the module, and finite bounds hold on samples."""
    graph = fastdual.trace(module, inputs)
    assert compare(graph, inputs).agrees.all()
    module.double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    inputs = [x.double() for x in inputs]
    assert_close(graph(*inputs), module(*inputs), rtol=1e-9, atol=1e-9)
    with torch.device("meta"):
        assert graph(*inputs).device == inputs[0].device
    with torch.no_grad():
        steps = [torch.randn(30, *x.shape, dtype=x.dtype).clamp(-1, 1) for x in inputs]
        moved = [(x + eps * step).flatten(0, 1) for x, step in zip(inputs, steps, strict=True)]
        samples = module(*moved).reshape(30, len(inputs[0]), -1)
        for method in (fastdual.bound, fastdual.interval_bound):
            bounds = method(graph, tuple(fastdual.Ball(x, eps) for x in inputs))
            assert (bounds.upper - bounds.lower).isfinite().all()
            assert (bounds.lower - 1e-9 <= samples).all()
            assert (samples <= bounds.upper + 1e-9).all()
    return graph
