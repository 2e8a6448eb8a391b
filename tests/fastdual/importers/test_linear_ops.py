"""Resampling, scatters, reductions and recurrences from torch, against the modules themselves."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import crosscheck
import fastdual
from crosscheck.bridge.import_check import compare
from fastdual.graph.logits import logits_of
from tests.fastdual.importers.module_cases import Function, assert_follows, side_by_side, weight
from tests.sweep import some

PADDINGS = ("zeros", "border", "reflection")
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")


def like(index, x):
    return index.expand(len(x), *index.shape[1:])


def resized(**options):
    return lambda m, x: F.interpolate(x, **options)


def on_grid(mode, padding, aligned):
    return lambda m, x: F.grid_sample(x, like(m.grid, x), mode, padding, aligned)


def scattered(reduction, own):
    return lambda m, x: x.scatter_reduce(
        2, like(m.index, x), x.flip(3), reduction, include_self=own
    )


def short_time(m, x):
    return torch.stft(x.flatten(1), 8, 3, 5, m.w[0, 0, 0], normalized=True, return_complex=True)


LINEAR = [
    resized(scale_factor=(1.7, 0.6), mode="bicubic"),
    resized(size=(7, 3), mode="bilinear", align_corners=True),
    resized(size=(3, 2), mode="bicubic", antialias=True),
    resized(scale_factor=1.1, mode="bilinear"),
    lambda m, x: F.interpolate(x[:, None], (3, 2, 7), mode="trilinear"),
    lambda m, x: F.interpolate(x[:, 0], scale_factor=2.5, mode="linear"),
    *(
        on_grid(*form)
        for form in product(("bilinear", "bicubic", "nearest"), PADDINGS, (True, False))
    ),
    lambda m, x: F.fold(F.unfold(x, (2, 3), (2, 1), 1, (1, 2)), (4, 5), (2, 3), (2, 1), 1, (1, 2)),
    lambda m, x: x.cumsum(2),
    lambda m, x: x.scatter(3, like(m.index[..., :1], x), x),
    lambda m, x: x.scatter(2, like(m.index, x), 2.0),
    lambda m, x: x.scatter_add(2, like(m.index, x), x),
    lambda m, x: x.scatter_reduce(2, like(m.index, x), like(m.w, x), "prod"),
    lambda m, x: x.index_add(2, m.index[0, 0, 0, :3], x[:, :, 1:], alpha=2),
    lambda m, x: x.index_reduce(3, m.index[0, 0, 0], x, "mean", include_self=False),
    lambda m, x: x[:, m.mask] * 2,
    lambda m, x: short_time(m, x).imag,
]
NONLINEAR = [
    lambda m, x: x.log_softmax(3),
    lambda m, x: x.logsumexp((1, 2)),
    lambda m, x: x.prod(3),
    lambda m, x: x.norm(3, 2),
    lambda m, x: x.sort(3, descending=True).values,
    lambda m, x: F.cosine_similarity(x, m.w, 3),
    lambda m, x: F.instance_norm(x),
    lambda m, x: F.smooth_l1_loss(x, like(m.w, x), reduction="none", beta=0.7),
    lambda m, x: F.cross_entropy(
        x, like(m.mask[:1].long(), x), reduction="none", label_smoothing=0.1
    ),
    lambda m, x: x.cumprod(2),
    lambda m, x: x.logcumsumexp(3),
    lambda m, x: x.cummin(3).values,
    lambda m, x: x.topk(2, 2, largest=False).values,
    lambda m, x: x.flatten(1, 2).median(1).values,
    lambda m, x: x.norm(-torch.inf, 2),
    lambda m, x: sum(torch.var_mean(x, 2, keepdim=True)),
    lambda m, x: torch.cdist(x, m.w, 1),
    lambda m, x: F.local_response_norm(x, 2),
    lambda m, x: F.huber_loss(x, like(m.w, x), "none", 0.7),
    lambda m, x: m.bilinear(x, x.flip(2)),
    lambda m, x: short_time(m, x).abs(),
    *(scattered(*form) for form in product(REDUCTIONS, (True, False))),
]


def with_members(functions):
    torch.manual_seed(0)
    buffers = {"index": torch.randint(4, (1, 2, 3, 5)), "mask": torch.rand(2, 4, 5) > 0.5}
    members = {
        "w": weight(1, 2, 4, 5),
        "grid": weight(1, 2, 3, 2),
        "bilinear": nn.Bilinear(5, 5, 2),
    }
    return side_by_side(functions, buffers=buffers, **members).double()


def test_linear_ops_follow_their_weights_and_indices_and_are_exact():
    module, x = with_members(some(LINEAR, 3)), torch.randn(2, 2, 4, 5).double()
    graph = assert_follows(module, x)
    module.index.copy_(3 - module.index)
    assert_close(graph(x), module(x))
    columns = module(x[:1] + torch.eye(40).reshape(40, 2, 4, 5)) - module(x[:1])
    bounds = fastdual.bound(graph, fastdual.Ball(x[:1], 1.0))
    assert_close(bounds.upper - module(x[:1]), columns.abs().sum(0, keepdim=True))


def test_reductions_follow_their_weights():
    assert_follows(with_members(some(NONLINEAR, 4)), torch.randn(2, 2, 4, 5), eps=0.01)


def test_intervals_through_a_cubic_resize_are_exact_where_its_taps_coincide():
    module, x = (
        nn.Upsample(scale_factor=2, mode="bicubic").double(),
        torch.zeros(1, 1, 2, 3).double(),
    )
    radius = torch.autograd.functional.jacobian(module, x).reshape(24, 6).abs().sum(1)
    assert_close(fastdual.interval_bound(module, fastdual.Ball(x, 1.0)).upper.flatten(), radius)


def test_a_large_image_is_resized_by_one_small_matrix_for_each_axis():
    module, x = nn.Upsample(size=(150, 97), mode="bilinear"), torch.rand(1, 16, 64, 64)
    graph = fastdual.trace(module, x)
    weights = [w.example for node in graph.nodes.values() for w in node.weights.values()]
    assert sum(w.numel() for w in weights) <= 3 * 2 * (150 + 97)
    assert_close(graph(x), module(x))


def test_log_softmax_of_large_logits_is_finite_and_tight():
    x = torch.tensor([[1e4, 1e4 - 1, -1e4, 0.0, 9e3]], dtype=torch.float64)
    bounds = fastdual.bound(nn.LogSoftmax(1), fastdual.Ball(x, 0.1), outward=True)
    step = 0.1 * (2 * torch.eye(5) - 1).double()
    least, most = ((x + sign * step).log_softmax(1).diagonal() for sign in (-1, 1))
    for slack in (least - bounds.lower, bounds.upper - most):
        assert ((slack >= 0) & (slack < 0.01)).all()


RECURRENT = [
    lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2, dropout=0.5),
    lambda: nn.GRU(3, 2, batch_first=True, bidirectional=True),
    lambda: nn.LSTM(3, 2, bias=False, proj_size=1),
    lambda: nn.GRU(3, 2, 2, bias=False),
    lambda: nn.RNN(3, 2, 2, nonlinearity="relu", batch_first=True),
    lambda: nn.RNN(3, 2, bidirectional=True),
]


def all_of_a_recurrence(m, x, *first):
    states = [z.transpose(0, 1).contiguous() for z in first]
    given = tuple(states) if len(states) > 1 else next(iter(states), None)
    y, last = m.layer(x if m.layer.batch_first else x.transpose(0, 1), given)
    parts = [y if m.layer.batch_first else y.transpose(0, 1)]
    parts += [z.transpose(0, 1) for z in (last if isinstance(last, tuple) else [last])]
    return torch.cat([part.flatten(1) for part in parts], 1)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("make", "has_state"), some(product(RECURRENT, (True, False)), 6, 2))
def test_recurrences_follow_their_weights(make, has_state):
    torch.manual_seed(0)
    layer = make().eval()
    count = layer.num_layers * (1 + layer.bidirectional)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    first = [torch.randn(2, count, width) for width in widths if has_state]
    assert_follows(Function(all_of_a_recurrence, layer=layer), torch.randn(2, 2, 3), *first)


def test_cells_train_through_the_robust_loss():
    def cells(m, x):
        h, memory = m.lstm(x, (m.first.expand(len(x), 3), x))
        return m.rnn(m.gru(h), memory)

    torch.manual_seed(0)
    layers = {"lstm": nn.LSTMCell(3, 3), "gru": nn.GRUCell(3, 2), "rnn": nn.RNNCell(2, 3)}
    module, x = Function(cells, first=weight(3), **layers), torch.randn(4, 3)
    assert compare(fastdual.trace(module, x), (x,)).agrees.all()
    fastdual.robust_loss(module, fastdual.Ball(x, 0.1), torch.tensor([0, 1, 2, 0])).backward()
    silent = [name for name, w in module.named_parameters() if not w.grad.abs().sum() > 0]
    assert silent == ["gru.weight_hh"]  # Its state is 0.


def by_hand(m, x):
    h = memory = torch.zeros(len(x), 4)
    for step in x.unbind(1):
        fed = F.linear(step, m.lstm.weight_ih_l0, m.lstm.bias_ih_l0)
        take, keep, new, give = (fed + F.linear(h, m.lstm.weight_hh_l0, m.lstm.bias_hh_l0)).chunk(
            4, 1
        )
        memory = keep.sigmoid() * memory + take.sigmoid() * new.tanh()
        h = give.sigmoid() * memory.tanh()
    return h


def test_a_recurrent_policy_is_bounded_as_tightly_as_unrolled_by_hand():
    torch.manual_seed(0)
    lstm, x = nn.LSTM(3, 4, batch_first=True).requires_grad_(False), torch.randn(1, 3, 3)
    module = Function(lambda m, x: m.lstm(x)[0][:, -1], lstm=lstm)
    corners = torch.cartesian_prod(*[torch.tensor([-0.05, 0.05])] * 9).reshape(-1, 3, 3)
    least, most = module(x + corners).aminmax(dim=0)
    bounds = fastdual.bound(module, fastdual.Ball(x, 0.05))
    assert ((bounds.lower <= least) & (most <= bounds.upper)).all()
    assert (bounds.upper - bounds.lower).sum() <= 1.03 * (most - least).sum()
    unrolled = fastdual.bound(Function(by_hand, lstm=lstm), fastdual.Ball(x, 0.05))
    assert_close((bounds.lower, bounds.upper), (unrolled.lower, unrolled.upper))


def test_margins_skip_a_final_log_softmax():
    torch.manual_seed(0)
    logits, region = nn.Linear(3, 5), fastdual.Ball(torch.randn(2, 3), 0.5)
    losses = (
        fastdual.robust_loss(model, region, torch.tensor([0, 3]))
        for model in (logits, nn.Sequential(logits, nn.LogSoftmax(1)))
    )
    assert_close(*losses)
    graph = fastdual.trace(nn.Sequential(logits, nn.LogSoftmax(1)), region.x)
    assert_close(logits_of(graph)(region.x), logits(region.x))


def test_the_five_checks_pass_on_a_resize_a_recurrence_and_a_log_softmax():
    def network(m, x):
        steps = F.interpolate(x, size=(2, 3), mode="bicubic")[:, 0]
        return m.gru(steps)[0][:, -1].log_softmax(1)

    torch.manual_seed(0)
    module = Function(network, gru=nn.GRU(3, 3, batch_first=True))
    assert crosscheck.check(module, fastdual.Ball(torch.randn(1, 1, 2, 2), 0.2)).ok
