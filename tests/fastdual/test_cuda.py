"""A card gives the CPU's results. DUALCHECK_DEVICE names another device to try, such as cpu."""

import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastdual
from tests.fastdual import device_jobs as jobs
from tests.fastdual.device_jobs import ends, examples
from tests.networks import Lambda

FIXED = jobs.BY_OP | jobs.BY_REGION | jobs.BY_RULE | jobs.BY_LOSS | jobs.SCREENED
OPTIMISED = jobs.SPLITTING | jobs.GRADIENT
CARD = os.environ.get("DUALCHECK_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    CARD == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA card"
)


def assert_same(on_card, on_cpu, tolerance=1e-8):
    assert {tensor.device.type for tensor in on_card} == {torch.device(CARD).type}
    assert all(tensor.isfinite().all() for tensor in on_cpu)
    assert_close([t.cpu().double() for t in on_card], on_cpu, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FIXED)
def test_ops_regions_policies_and_losses(name):
    assert_same(FIXED[name](CARD)(), FIXED[name]("cpu")())


@pytest.mark.parametrize("name", OPTIMISED)
def test_the_optimiser(name):
    """Rounding changes the path of its steps, but hardly where they end."""
    assert_same(OPTIMISED[name](CARD)(), OPTIMISED[name]("cpu")(), tolerance=2e-3)


def normalised_block():
    parts = nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.Linear(12, 3)
    return Lambda(lambda x, conv, norm, head: head((norm(conv(x)).relu() + x).flatten(1)), *parts)


def encoder_layer():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize(
    ("make", "masks"),
    [
        (normalised_block, []),
        (encoder_layer, []),
        (lambda: fastdual.models.Transformer(3, 4, 3), [[[False] * 3, [False, False, True]]]),
        (lambda: fastdual.models.FourierEncoderDecoder(3, 4, 3, activation="gelu"), []),
    ],
    ids=["batch norm", "torch's encoder", "padding", "fourier"],
)
def test_a_module_is_exported_and_trained_on_the_card(make, masks):
    def train(model, device):
        ball = fastdual.Ball(examples((3, 4), device), 0.01)
        region = (ball, *(torch.tensor(mask, device=device) for mask in masks))
        loss = fastdual.robust_loss(model, region, torch.tensor([0, 2], device=device))
        return [loss, *torch.autograd.grad(loss, [*model.parameters()])]

    torch.manual_seed(0)
    model = make().double().eval()
    assert_same(train(copy.deepcopy(model).to(CARD), CARD), train(model, "cpu"))


def test_a_module_that_moves_after_it_was_traced():
    torch.manual_seed(0)
    model, x = normalised_block().double().eval(), examples((3, 4), "cpu")
    graph = fastdual.trace(model, x)
    on_cpu = ends(fastdual.bound(graph, fastdual.Ball(x, 0.1)))
    model.to(CARD)
    for moved in (graph, model):
        assert_same(ends(fastdual.bound(moved, fastdual.Ball(x.to(CARD), 0.1))), on_cpu)


def test_an_onnx_file_in_float32():
    pytest.importorskip("onnx")
    graph = fastdual.load_onnx(Path(__file__).parents[2] / "crosscheck/demo_data/mnist-small.onnx")
    x = examples((1, 28, 28), "cpu")
    on_card, on_cpu = (
        ends(fastdual.bound(graph, fastdual.Ball(z, 0.01), alpha="wong-kolter"))
        for z in (x.to(CARD, torch.float32), x)
    )
    assert_same(on_card, on_cpu, tolerance=1e-4)
