"""Training with masks, unusual modules and the built-in Transformers."""

import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import fastdual
from crosscheck import cli
from crosscheck.train import command
from crosscheck.train.architectures import ARCHITECTURES
from crosscheck.train.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from crosscheck.train.data import Examples
from crosscheck.train.distributed import World
from crosscheck.train.recipe import Recipe
from crosscheck.train.trainer import Trainer

LABELS = torch.tensor([0, 1, 2, 1])
PADDING = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 0, 1], [0, 0, 0]]).bool()


class Masked(nn.Module):
    """Torch's own encoder layer, with a mask that may be left out."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x, padding=None):
        return self.head(self.norm(self.layer(x, src_key_padding_mask=padding)[:, 0]))


class Unusual(nn.Module):
    """It answers with a dictionary, and never uses one of its layers."""

    def __init__(self):
        super().__init__()
        self.used, self.idle = nn.Linear(2, 3), nn.Linear(2, 3)

    def forward(self, x):
        return {"logits": self.used(x)}


@pytest.fixture(scope="module")
def masked():
    torch.manual_seed(0)
    return Masked().double(), torch.randn(4, 3, 4, dtype=torch.float64)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("padding", [PADDING, PADDING[:1].expand(4, 3)], ids=["own", "shared"])
def test_both_terms_see_each_examples_mask(masked, padding, training):
    model, x = masked
    model.train(training).layer.eval()
    region = fastdual.Ball(x, 0.0), padding
    for method, clean_weight in ("dual", 0), ("crown-ibp", 0.5), ("ibp", 0), ("dual", 1):
        losses = fastdual.robust_loss(
            model, region, LABELS, method=method, clean_weight=clean_weight, reduction="none"
        )
        wanted = F.cross_entropy(model(x, padding), LABELS, reduction="none")
        torch.testing.assert_close(losses, wanted)


@pytest.mark.parametrize("alpha", ["crown", fastdual.Optimizer(steps=2)])
def test_a_masked_encoder_with_dropout_trains_on_an_upper_bound(masked, alpha):
    model, x = masked
    model.train().norm.eval()
    loss = fastdual.robust_loss(model, (fastdual.Ball(x, 0.02, 2), PADDING), LABELS, alpha)
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, list(model.parameters())))
    start = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model.eval()(start, PADDING), LABELS), start)
    worst = x + 0.02 * F.normalize(slope.flatten(1)).view_as(x)
    assert F.cross_entropy(model(worst, PADDING), LABELS) < loss < 5


def test_the_centre_of_a_box_near_the_lowest_float_is_finite():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1, 2)), torch.full((1, 1), -2e38)
    loss = fastdual.robust_loss(model, fastdual.Box(x, x), LABELS[:1], clean_weight=1)
    torch.testing.assert_close(loss, F.cross_entropy(model(x), LABELS[:1]))


def test_a_dictionary_of_logits_and_an_idle_layer_train_in_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    model, examples = Unusual(), Examples(torch.eye(2).repeat(2, 1), LABELS)
    used, idle = model.used.weight.clone(), model.idle.weight.clone()
    recipe = Recipe("own", 0, 0, method="standard", batch_size=2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        Trainer(model, recipe, examples, World(torch.device("cpu"), size=2)).run_epoch(1, int)
    finally:
        dist.destroy_process_group()
    assert not model.used.weight.equal(used)
    assert model.idle.weight.equal(idle)


@pytest.mark.parametrize(("old", "new"), [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]")])
def test_a_checkpoint_with_a_damaged_header_is_refused(tmp_path, old, new):
    path = tmp_path / "checkpoint.safetensors"
    save_checkpoint(path, Checkpoint({}, [], {"weight": torch.ones(2, 3)}))
    assert load_checkpoint(path, {}).tensors["weight"].equal(torch.ones(2, 3))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="damaged"):
        load_checkpoint(path, {})


@pytest.mark.parametrize("architecture", ["transformer", "fourier-transformer"])
def test_a_transformer_trains_a_step_and_exports(architecture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "curves_png", lambda logs: b"")
    export = command.onnx_bytes
    trial = iter([lambda model, x: b"", export])  # the export before training takes seconds
    monkeypatch.setattr(command, "onnx_bytes", lambda model, x: next(trial)(model, x))
    x = np.random.default_rng(0).random((4, 1, 8, 8), np.float32)
    np.savez("data.npz", x=x, y=LABELS.numpy())
    words = f"train {architecture} --data data.npz --eps 0.01 --out run --epochs 1 --init keep"
    words += " --method ibp --certify-by interval --validation 1"
    result = CliRunner().invoke(cli.app, words.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output

    torch.manual_seed(0)
    model, x = ARCHITECTURES[architecture]((1, 8, 8), 3), torch.from_numpy(x)
    before = F.cross_entropy(model(x[:3]), LABELS[:3])
    saved = safetensors.torch.load(Path("run/checkpoint.safetensors").read_bytes())
    model.load_state_dict({name: saved[f"model.{name}"] for name in model.state_dict()})
    assert F.cross_entropy(model(x[:3]), LABELS[:3]) < before
    torch.testing.assert_close(fastdual.load_onnx("run/model.onnx")(x), model(x))
    assert b"parts.py" not in Path("run/model.onnx").read_bytes()
