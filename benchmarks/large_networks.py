"""Seeded networks for `large.py`, in plain torch so that any checkout can read them."""

import torch
from torch import Tensor, nn


def normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None))


def calibrated(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """With the statistics of random images in each batch normalisation."""
    with torch.no_grad():
        model.train()(torch.rand(32, *shape))
    return model.eval()


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = normed(inputs, outputs, 3, stride), normed(outputs, outputs, 3)
        self.skip = normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def resnet18() -> nn.Module:
    """The layers of timm's and torchvision's ResNet-18 (He et al. 2016)."""
    layers = [normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in (64, 64), (64, 128), (128, 256), (256, 512):
        layers += [Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return calibrated(nn.Sequential(*layers, *head), (3, 32, 32))


def pooled() -> nn.Module:
    """Three small convolutions around a max-pool, for an image of any size."""
    convs = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1)
    for conv, deviation in zip(convs, (1 / 4, 1 / 6, 1 / 8), strict=True):
        nn.init.normal_(conv.weight, std=deviation)
    return nn.Sequential(
        *(convs[0], nn.ReLU(), convs[1], nn.ReLU(), nn.MaxPool2d(2), convs[2], nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )


class Attention(nn.Module):
    """One head of width 8, and a linear layer on the mean of the tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(8, 1, batch_first=True), nn.Linear(8, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.attention(x, x, x, need_weights=False)[0].mean(1))


class Encoder(nn.Module):
    """The same with two heads in a whole block, whose norms and ReLUs need rows of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.block(x).mean(1))
