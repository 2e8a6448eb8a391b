"""Train the network of `dualcheck demo`: python examples/train_demo_network.py MNIST_FOLDER"""

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crosscheck.data.datasets import load_dataset

DEMO_DATA = Path(__file__).resolve().parents[1] / "crosscheck" / "demo_data"
SHAPE, CLASSES = (1, 28, 28), 10
EPOCHS, BATCH = 3, 100
# Attacks alone leave the relaxation loose. Sparse weights tighten it, so that most digits certify.
ATTACK_EPS, L1_PENALTY = 0.05, 1e-4


def network() -> nn.Module:
    layers = OrderedDict(
        conv=nn.Conv2d(1, 4, kernel_size=4, stride=2),
        relu1=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(4 * 13 * 13, 32),
        relu2=nn.ReLU(),
        fc2=nn.Linear(32, 24),
        relu3=nn.ReLU(),
        fc3=nn.Linear(24, CLASSES),
    )
    return nn.Sequential(layers)


def tensors(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    data = load_dataset(folder, SHAPE, CLASSES, split=split)
    return torch.from_numpy(data.x).float(), torch.from_numpy(data.y)


def fgsm(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
    return (x.detach() + ATTACK_EPS * gradient.sign()).clamp(0, 1)


def train(model: nn.Module, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    steps = EPOCHS * len(x) // BATCH
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            loss = F.cross_entropy(model(fgsm(model, x[batch], y[batch])), y[batch])
            loss += L1_PENALTY * sum(weight.abs().sum() for weight in model.parameters())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()


def export(model: nn.Module, path: Path) -> None:
    torch.onnx.export(
        model,
        (torch.zeros(1, *SHAPE),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,  # This exporter keeps the modules' names and writes no stack traces.
    )
    exported = onnx.load(path)
    for node in exported.graph.node:
        node.name = node.name.split("/")[1]  # "/fc1/Gemm" becomes "fc1"
    onnx.save(exported, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    folder = parser.parse_args().mnist
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = network()
    train(model, *tensors(folder, "train"))
    x, y = tensors(folder, "test")
    print(f"test accuracy: {(model.eval()(x).argmax(1) == y).float().mean():.2%}")
    export(model, DEMO_DATA / "mnist-small.onnx")
    digits = load_dataset(folder, SHAPE, CLASSES, pixel_scale=1, select="0:8")
    np.savez_compressed(DEMO_DATA / "digits.npz", x=digits.x.astype(np.uint8), y=digits.y)


if __name__ == "__main__":
    main()
