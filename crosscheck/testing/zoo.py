"""Small, ordinary torch models, each with a region and objectives to bound it on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastdual

Activation = Callable[[], nn.Module]
TOKENS, WIDTH, CLASSES, EXAMPLES = 3, 4, 3, 2


class SmallNetwork(NamedTuple):
    """The first arguments of `fastdual.bound` and of `crosscheck.check`."""

    model: nn.Module
    region: fastdual.Ball
    C: Tensor


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class SelfAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.MultiheadAttention(WIDTH, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.heads(x, x, x, need_weights=False)[0]


class FourierMixing(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.fft.fft2(x, norm="ortho").real


def _mlp(activation: Activation) -> list[nn.Module]:
    return [nn.Linear(WIDTH, 6), activation(), nn.Linear(6, WIDTH), activation()]


def _cnn(activation: Activation) -> list[nn.Module]:
    return [nn.Conv2d(1, 2, 2), activation(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, WIDTH)]


def _residual(activation: Activation) -> list[nn.Module]:
    return [Residual(*_mlp(activation)[:3]), activation()]


def _transformer(mixing: Callable[[], nn.Module]) -> Callable[[Activation], list[nn.Module]]:
    return lambda activation: [
        Residual(mixing()),
        nn.LayerNorm(WIDTH),
        Residual(nn.Linear(WIDTH, WIDTH), activation()),
        nn.Flatten(),
        nn.Linear(TOKENS * WIDTH, WIDTH),
    ]


# The layers, the input's shape, and a radius at which some neurons are unstable.
_ZOO = {
    "mlp": (_mlp, (WIDTH,), 0.3),
    "cnn": (_cnn, (1, 3, 5), 0.3),
    "residual": (_residual, (WIDTH,), 0.3),
    "attention": (_transformer(SelfAttention), (TOKENS, WIDTH), 0.05),
    "fourier": (_transformer(FourierMixing), (TOKENS, WIDTH), 0.05),
}


def small_network(name: str, activation: Activation = nn.ReLU, seed: int = 0) -> SmallNetwork:
    """One of "mlp", "cnn", "residual", "attention" and "fourier", in float64 and in eval mode.

    `activation` makes the module that stands between its layers.
    """
    if name not in _ZOO:
        raise ValueError(f"there is no network '{name}'; choose from {', '.join(_ZOO)}")
    layers, shape, eps = _ZOO[name]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = nn.Sequential(*layers(activation), nn.Linear(WIDTH, CLASSES)).double().eval()
        for module in model.modules():
            if type(module) in (nn.Linear, nn.Conv2d):
                # Under torch's default the biases dominate, and whole layers this small are off.
                nn.init.kaiming_normal_(module.get_parameter("weight"))
        x = torch.randn(EXAMPLES, *shape, dtype=torch.float64)
        margins = fastdual.margins(model(x).argmax(1), CLASSES).double()
    return SmallNetwork(model, fastdual.Ball(x, eps), margins)
