"""Screening, windows, ragged rows and chunks change nothing but the time."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fastdual
from fastdual.boxes import screen
from fastdual.boxes.rows import dense, windows
from fastdual.boxes.rows import in_torch as torch_rows
from fastdual.boxes.rows.ragged import map_rows
from fastdual.dual.budget import Budget
from fastdual.layers import spreading
from tests.fastdual.importers.module_cases import CASES
from tests.fastdual.plain_dual import plain_boxes
from tests.networks import FAMILIES, Lambda, mlp, random_network, random_region
from tests.sweep import some

pytestmark = pytest.mark.usefixtures("without_the_kernel")


def assert_equals_plain_dual(model, shape, policy, batch=2, eps=0.15):
    x = torch.rand(batch, *shape, dtype=torch.float64)
    region, graph = fastdual.Ball(x, eps, clip=(0, 1)), fastdual.trace(model, x)
    fast = fastdual.bound(graph, region, alpha=policy)
    full = fastdual.bound(graph, region, alpha=policy, all_boxes=True)
    plain = plain_boxes(graph, *(end[-1:] for end in region.hull()), policy)
    for bounds in (fast, full):
        assert_close((bounds.lower[-1], bounds.upper[-1]), plain[graph.output], atol=1e-10, rtol=0)
    for name, box in fast.intermediate.items():
        l, u = plain[name]
        assert_close(
            [end[-1].flatten() for end in full.intermediate[name]], [l, u], atol=1e-10, rtol=0
        )
        lower, upper = (end[-1].flatten() for end in box)
        unstable = (l < -1e-10) & (u > 1e-10)
        assert_close((lower[unstable], upper[unstable]), (l[unstable], u[unstable]))
        assert ((lower <= l + 1e-10) & (upper >= u - 1e-10)).all()
    return graph, region, fast


@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_networks(family, policy):
    for depth in some(range(1, 6), 3, first=1):
        assert_equals_plain_dual(*random_network(family, depth, seed=depth), policy)


@pytest.mark.parametrize("name", some(CASES, 4))
def test_every_layer_under_every_policy_at_batch_1_and_3(name):
    torch.manual_seed(0)
    model, shape = CASES[name]()
    model = model.double().eval()
    for policy in fastdual.POLICIES:
        graph, region, together = assert_equals_plain_dual(model, shape, policy, batch=3)
        alone = fastdual.bound(graph, region[-1:], alpha=policy)
        assert_close((alone.lower, alone.upper), (together.lower[-1:], together.upper[-1:]))


@st.composite
def convolution_stacks(draw):
    rank = draw(st.integers(1, 2))
    lengths = lambda low, high: draw(st.tuples(*[st.integers(low, high)] * rank))  # noqa: E731
    conv, norm = ((nn.Conv1d, nn.BatchNorm1d), (nn.Conv2d, nn.BatchNorm2d))[rank - 1]
    torch.manual_seed(draw(st.integers(0, 99)))
    layers = []
    for _ in range(draw(st.integers(2, 3))):
        geometry = lengths(1, 3), lengths(1, 2), lengths(0, 2), lengths(1, 2)
        layers.append(conv(2, 2, *geometry, groups=draw(st.integers(1, 2))))
        if draw(st.booleans()):
            layers.append(norm(2))
            nn.init.normal_(layers[-1].weight)
        if draw(st.integers(0, 3)):
            layers.append(nn.ReLU())
    return nn.Sequential(*layers, nn.ReLU()).double().eval(), (2, *lengths(7, 10))


@given(convolution_stacks(), st.sampled_from(["wong-kolter", "crown"]), st.booleans())
def test_windows_of_any_geometry(stack, policy, as_matrix):
    model, shape = stack
    try:
        model(torch.zeros(1, *shape, dtype=torch.float64))
    except RuntimeError:
        assume(False)  # the map has shrunk below a kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "MATRIX_LIMIT", 10**9 if as_matrix else 0)
        assert_equals_plain_dual(model, shape, policy)


def conv(kernel=3, stride=1, padding=1):
    return nn.Conv2d(2, 2, kernel, stride, padding)


BRANCHING = {
    "identity skip": lambda: Lambda(
        lambda x, a, b, c, d: d((c(b(h := a(x).relu()).relu()) + h).relu()).relu(),
        *(conv() for _ in range(4)),
    ),
    "strided skip": lambda: Lambda(
        lambda x, a, b, c, d: (c(b(h := a(x).relu()).relu()) + d(h)).relu(),
        *(conv(), conv(3, 2), conv(), conv(1, 2, 0)),
    ),
    "branches with different strides": lambda: Lambda(
        lambda x, a, b, c: (b(h := a(x).relu()) + c(h)).relu(), conv(), conv(3, 2), conv(6, 1, 0)
    ),
    "a dense layer first": lambda: Lambda(
        lambda x, a, b, c: c(b(a(x).relu()).relu()).relu(), nn.Linear(10, 10), conv(), conv()
    ),
    "a tensor added to itself": lambda: Lambda(
        lambda x, a, b: ((h := b(a(x).relu())) + h).relu(), conv(), conv()
    ),
    "a ReLU on a ReLU": lambda: nn.Sequential(conv(), nn.ReLU(), conv(), nn.ReLU(), nn.ReLU()),
    "pooling": lambda: nn.Sequential(conv(), nn.ReLU(), nn.AvgPool2d(3, 2, 1), conv(), nn.ReLU()),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_windows_through_branches(name, monkeypatch):
    torch.manual_seed(0)
    model, calls, deviation = BRANCHING[name]().double(), [], windows.WindowRows.deviation
    monkeypatch.setattr(
        windows.WindowRows, "deviation", lambda *a: calls.append(a) or deviation(*a)
    )
    for policy in ("wong-kolter", "crown"):
        assert_equals_plain_dual(model, (2, 10, 10), policy)
    assert calls


@pytest.mark.parametrize("kind", ["l1", "l2", "clipped l1", "clipped l2"])
def test_windows_over_balls_equal_full_rows(kind, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(conv(), nn.ReLU(), conv(3, 2), nn.ReLU()).double()
    region = random_region((2, 8, 8), 0, batch=2, kinds=[kind])
    windowed = fastdual.bound(model, region, all_boxes=True)
    monkeypatch.setattr(windows.WindowPlan, "of", lambda network, target: None)
    assert_close(windowed.intermediate, fastdual.bound(model, region, all_boxes=True).intermediate)


@given(
    *[
        st.tuples(st.integers(low, high), st.integers(low, high))
        for low, high in [(1, 4), (1, 4), (0, 3), (4, 9)]
    ],
    st.sampled_from([1, 8]),
    st.sampled_from([0, 10**9]),
)
def test_both_fast_transposes_equal_autograd(kernel, stride, padding, size, channels, limit):
    torch.manual_seed(0)
    x = torch.randn(2, channels, *size, requires_grad=True)
    model = nn.Conv2d(channels, 3, kernel, stride, padding)
    (layer,) = fastdual.trace(nn.Sequential(model), x).bind(x).values()
    v = torch.randn_like(model(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spreading, "LINE_LIMIT", limit)
        patch.setattr(spreading, "BLOCK_OUTPUTS", 3 * channels)
        assert_close(layer.transpose(v), torch.autograd.grad(model(x), x, v))


@pytest.mark.parametrize("policy", fastdual.POLICIES)
def test_dropping_inactive_neurons(policy, monkeypatch):
    monkeypatch.setattr(dense, "PRUNE_FROM_WIDTH", 0)
    monkeypatch.setattr(dense, "PRUNE_OVERHEAD", 0)
    torch.manual_seed(0)
    model = mlp(6, 12, 12, 12, 12, 2).double()
    assert_equals_plain_dual(model, (6,), policy, batch=3)
    model[2].bias.data -= 100  # no neuron of this layer is left
    assert_equals_plain_dual(model, (6,), policy, batch=3)


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
@pytest.mark.parametrize("name", ["identity skip", "strided skip", "chain"])
def test_dropping_dead_channels(name, policy, monkeypatch):
    torch.manual_seed(0)
    if name == "chain":
        hidden = (conv(), conv(3, 2), conv(), nn.Sequential(nn.Flatten(), nn.Linear(18, 4)))
        model = nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())))
    else:
        model = BRANCHING[name]()
    for i, layer in enumerate([m for m in model.modules() if isinstance(m, nn.Conv2d)][:2]):
        layer.bias.data[i] = -100
    narrowed, prune = [], torch_rows.without_dead_channels

    def spy(network, target):
        narrowed.append((narrow := prune(network, target)) is not network)
        return narrow

    monkeypatch.setattr(torch_rows, "without_dead_channels", spy)
    graph, region, pruned = assert_equals_plain_dual(model.double(), (2, 6, 6), policy, eps=0.5)
    assert any(narrowed)
    monkeypatch.setattr(torch_rows, "without_dead_channels", lambda network, target: network)
    results = pruned, fastdual.bound(graph, region, alpha=policy)
    assert_close(*(torch.autograd.grad(b.lower.sum(), [*model.parameters()]) for b in results))


def test_only_neurons_that_the_screen_leaves_open_get_rows(monkeypatch):
    torch.manual_seed(0)
    rows = count_rows(monkeypatch)
    b = fastdual.bound(mlp(10, 50, 50, 2), fastdual.Ball(torch.rand(1, 10), 0.01))
    lower, upper = b.intermediate["2"]
    assert 0 < ((lower < 0) & (upper > 0)).sum() <= sum(rows) < 25


def count_rows(monkeypatch):
    rows, deviation = [], dense.DenseRows.deviation
    monkeypatch.setattr(
        dense.DenseRows, "deviation", lambda *a: rows.append(a[2].numel()) or deviation(*a)
    )
    return rows


@pytest.mark.parametrize("policy", fastdual.POLICIES)
@pytest.mark.parametrize("eps", [0.01, 0.1])
def test_the_second_screen_encloses_the_duals_boxes(policy, eps):
    torch.manual_seed(0)
    model = mlp(48, 16, 24, 16, 16, 16, 2).double().requires_grad_(False)
    model[0].weight[1], model[0].weight[2] = model[0].weight[0], 0  # a singular first layer
    graph, region, together = assert_equals_plain_dual(model, (48,), policy, batch=3, eps=eps)
    assert (
        len(screen.dense_chain(graph, graph.bind(region.x), {graph.inputs[0]: region.support()}))
        == 5
    )
    alone = fastdual.bound(graph, region[-1:], alpha=policy).intermediate
    assert_close(alone, {k: (l[-1:], u[-1:]) for k, (l, u) in together.intermediate.items()})


def test_the_second_screen_saves_most_rows(monkeypatch):
    torch.manual_seed(0)
    model, rows = mlp(150, 40, 40, 40, 40, 2).requires_grad_(False), count_rows(monkeypatch)
    region = fastdual.Ball(torch.rand(1, 150), 0.01)
    fastdual.bound(model, region, alpha="wong-kolter")
    screened = sum(rows)
    monkeypatch.setattr(screen.DenseScreen, "cut", lambda self, name, box, boxes: box)
    fastdual.bound(model, region, alpha="wong-kolter")
    assert 0 < 2 * screened < sum(rows) - screened


@pytest.mark.parametrize(
    ("inputs", "weights"), [(1e-25, 1e25), (1e25, 1e-25), (1e-25, 1), (1e20, 1)]
)
def test_the_second_screen_survives_squares_that_leave_float32(inputs, weights):
    torch.manual_seed(0)
    model, x = mlp(48, 16, 16, 16, 2).requires_grad_(False), torch.rand(3, 48) * inputs
    model[0].weight *= weights
    for layer in model[::2]:
        layer.bias *= inputs * weights
    region = fastdual.Ball(x, 0.05 * inputs)
    exact = fastdual.bound(model, region.to(torch.float64), all_boxes=True).lower
    unit = inputs * weights
    assert_close(
        fastdual.bound(model, region).lower.double() / unit, exact / unit, atol=1e-5, rtol=0
    )


def test_only_an_unstable_neuron_gets_a_row_for_its_far_end(monkeypatch):
    torch.manual_seed(0)
    model, rows = mlp(10, 50, 50, 2), count_rows(monkeypatch)
    lower, upper = fastdual.bound(model, fastdual.Ball(torch.rand(1, 10), 0.1)).intermediate["2"]
    assert rows[0] > rows[1] == ((lower < 0) & (upper > 0)).sum() > 0


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_has_its_whole_gradient_without_the_stable_neurons_rows(family, policy):
    model, shape = random_network(family, 4, seed=4)
    region = fastdual.Ball(torch.rand(3, *shape, dtype=torch.float64), 0.05)
    labels, weights = torch.arange(3), list(model.double().parameters())
    full = fastdual.bound(model, region, fastdual.margins(labels, 3), policy, all_boxes=True)
    plain = torch.log1p((-full.lower).exp().sum(1)).mean()
    loss = fastdual.robust_loss(model, region, labels, policy)
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(plain, weights))


@pytest.mark.parametrize("memory", [1, 20_000, 300_000])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_memory_budget_gives_the_same_result(family, memory):
    model, shape = random_network(family, 3, seed=3)
    region, c = random_region(shape, 2, batch=5), torch.randn(5, 4, 3)
    whole = fastdual.bound(model, region, c)
    assert_close(vars(fastdual.bound(model, region, c, memory=memory)), vars(whole))
    alpha = {name: torch.rand(5, 4, *a.shape[1:]) for name, a in whole.alpha.items()}
    beta = {
        name: torch.randn(5, 4, *box.lower.shape[1:]) for name, box in whole.intermediate.items()
    }
    options = {"alpha": alpha, "beta": beta, "intermediate": whole.intermediate}
    assert_close(
        vars(fastdual.bound(model, region, c, memory=memory, **options)),
        vars(fastdual.bound(model, region, c, **options)),
    )


@given(st.integers(0, 999), st.integers(1, 30), st.floats(0.05, 1))
def test_ragged_rows_are_each_computed_once(seed, capacity, density):
    torch.manual_seed(seed)
    wanted, table = torch.rand(7, 9) < density, torch.randn(7, 9, requires_grad=True)
    assume(wanted.any())

    def look_up(groups, columns):
        assert columns.numel() <= capacity
        return table[groups[:, None], columns]

    groups, columns, values = map_rows(wanted, capacity, look_up)
    assert torch.equal(values, table[groups, columns])
    assert sorted(zip(groups.tolist(), columns.tolist(), strict=True)) == [
        *map(tuple, wanted.nonzero().tolist())
    ]
    assert torch.equal(torch.autograd.grad(values.sum(), table)[0], wanted.float())


def test_a_card_gets_larger_chunks_by_default(monkeypatch):
    card = SimpleNamespace(
        is_cpu=False, is_cuda=True, device=torch.device("cuda"), element_size=lambda: 4
    )
    properties = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert Budget.of(None, card).memory == 10 << 30
    assert Budget.of(None, card).rows(1000) > 100 * Budget.of(None, torch.zeros(1)).rows(1000)
    assert Budget.of(12345, card).memory == 12345


WIDE_CONVOLUTIONS = """
import resource, sys, torch, fastdual
from torch import nn
if sys.argv[1] == "torch":
    fastdual.boxes.kernel.native.library = None
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(),
    nn.Flatten(), nn.Linear(64 * 32 * 32, 10),
).requires_grad_(False)
x = torch.rand(1, 3, 32, 32)
fastdual.bound(model, fastdual.Ball(x, 0.0))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
b = fastdual.bound(model, fastdual.Ball(x, 0.03), all_boxes=True, memory=64 << 20)
assert (b.lower < model(x)).all() and (model(x) < b.upper).all()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
@pytest.mark.parametrize("rows", ["torch", "kernel"])
def test_wide_convolutions_stay_within_the_budget(rows):
    """A dense identity on one of these layers would take 16 GiB."""
    assert int(subprocess.check_output([sys.executable, "-c", WIDE_CONVOLUTIONS, rows])) <= 64


@pytest.mark.parametrize("policy", ["wong-kolter", "crown"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_path_of_a_card_gives_the_same_bounds(monkeypatch, family, policy):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    for eps in 0.15, 1e-9:  # at the second, no neuron needs a row
        assert_equals_plain_dual(*random_network(family, 3, seed=3), policy, eps=eps)


def test_a_card_finds_an_objective_that_is_not_finite(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with pytest.raises(ValueError, match="C is NaN or infinite"):
        fastdual.bound(
            mlp(2, 3, 1), fastdual.Ball(torch.ones(1, 2), 1), torch.full((1, 1), torch.nan)
        )
