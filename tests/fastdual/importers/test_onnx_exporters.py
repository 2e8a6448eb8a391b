"""What torch's two exporters write, and the real networks."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdual.importers.onnx_file import load_onnx
from tests.onnx_models import assert_matches_runtime

pytestmark = pytest.mark.filterwarnings("ignore")


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5]).view(1, 2, 1, 1))
        self.conv = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.same = nn.Conv2d(4, 4, 2, padding="same", groups=2, bias=False)
        self.circular = nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular")
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2)
        self.drop = nn.Dropout()
        self.fc = nn.Linear(4 + 2 * 6 * 6, 3)

    def forward(self, x):
        h = self.norm(F.relu(self.conv((x - self.mean) / 0.25)))
        h = F.relu(h + self.same(h) - self.circular(h))
        pooled = F.adaptive_avg_pool2d(h, 1).squeeze(-1).squeeze(-1)
        h = self.up(F.avg_pool2d(h, 3, 2, ceil_mode=True))
        return self.fc(self.drop(torch.cat([pooled, h.view(h.size(0), -1)], 1)))


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 4, 3, dilation=2))
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.fc = nn.Linear(4, 6)

    def forward(self, x):
        h = F.relu(self.conv(F.pad(x.flatten(2), (2, 1), value=0.5))).permute(0, 2, 1)
        h = self.fc(torch.cat([self.token.expand(h.shape[0], -1, -1), h], 1))
        a, b = h.chunk(2, -1)
        h = torch.stack([a.relu(), -b.flip(1)], 1)[:, :, 1::2].roll(1, 2)
        first, second = h.unbind(1)
        h = first.mean(1) + 2 * second.sum(1)[:, [2, 0, 0]] + second[:, -1]
        return 1 - h.double().float().unsqueeze(1).repeat(1, 2, 1).flatten(1)


def export(module, path, batch, **options):
    torch.manual_seed(0)
    model = module().eval()
    if batch == "dynamic" and options["dynamo"]:
        options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    elif batch == "dynamic":
        options |= {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    example = torch.randn(2 if batch == "dynamic" else batch, 2, 6, 6)
    torch.onnx.export(model, (example,), path, verbose=False, **options)
    return model


@pytest.mark.parametrize("module", [Images, Series])
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ("dynamic", {"dynamo": True}),
        ("dynamic", {"dynamo": False}),
        ("dynamic", {"dynamo": False, "opset_version": 11, "do_constant_folding": False}),
        (1, {"dynamo": False, "opset_version": 13}),
    ],
    ids=str,
)
def test_exported_module(module, batch, options, tmp_path):
    model = export(module, tmp_path / "model.onnx", batch, **options)
    graph = assert_matches_runtime(tmp_path / "model.onnx")
    x = torch.randn(5, 2, 6, 6)
    torch.testing.assert_close(graph(x), model(x), atol=1e-4, rtol=1e-4)


def test_module_exported_with_a_fixed_batch(tmp_path):
    model = export(Images, tmp_path / "model.onnx", 4, dynamo=False)
    graph = load_onnx(tmp_path / "model.onnx")
    x = torch.randn(5, 2, 6, 6)
    torch.testing.assert_close(graph(x), model(x))
    torch.testing.assert_close(graph.original(x), model(x))


class Transformer(nn.Module):
    """Post-norm and pre-norm, self- and cross-attention, and each way of writing a mask."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(6, 2, 4, activation="gelu", batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(6, 2, 4, norm_first=True, batch_first=True)
        self.attention = nn.MultiheadAttention(6, 3, batch_first=True)
        self.register_buffer("padding", torch.tensor([[False, False, False, True]]))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(4))

    def forward(self, x):
        x, padding = x[:, 0, :4], self.padding.expand(x.shape[0], -1)
        memory = self.encoder(x, src_key_padding_mask=padding)
        h = self.decoder(x, memory, self.causal, tgt_is_causal=True)
        h = self.attention(h, x, x, padding, attn_mask=self.causal < 0)[0].unsqueeze(1)
        return F.scaled_dot_product_attention(h, h, h, ~self.padding)


class WithFourier(Transformer):
    def forward(self, x):
        h = torch.fft.fft2(super().forward(x)[..., :5], norm="ortho").real
        return torch.fft.fft(h, dim=2, norm="forward").real + torch.fft.fft(h).imag


@pytest.mark.parametrize(
    ("module", "batch", "options"),
    [
        (WithFourier, 2, {"dynamo": True}),
        (Transformer, "dynamic", {"dynamo": False}),
        (Transformer, 2, {"dynamo": False, "opset_version": 14}),
    ],
    ids=["default-fixed-batch", "legacy", "legacy-fixed-batch"],
)
def test_exported_transformer(module, batch, options, tmp_path):
    path = tmp_path / "model.onnx"
    model = export(module, path, batch, **options)
    graph = assert_matches_runtime(path) if batch == "dynamic" else load_onnx(path)
    x = torch.randn(5, 2, 6, 6)
    torch.testing.assert_close(graph(x), model(x))
    torch.testing.assert_close(graph.original(x), model(x))
    layers = Counter(node.op for node in graph.nodes.values())
    assert (layers["softmax"], layers["centre"], layers["gelu"]) == (5, 5, 1)
    assert layers["fourier"] == (3 if module is WithFourier else 0)


def test_real_networks(data):
    paths = sorted(data.rglob("*.onnx"))
    assert {"ffnnSIGMOID__Point_6x200", "Convnet_maxpool", "ibp_3_3_8"} <= {p.stem for p in paths}
    for path in paths:
        assert_matches_runtime(path)
