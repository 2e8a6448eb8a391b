"""Writes docs/ops.md from the registry and the importers' tables: python docs/make_ops.py"""

import inspect
import textwrap
from collections.abc import Iterable
from pathlib import Path

from fastdual import layers
from fastdual.importers.onnx import ops as onnx_ops
from fastdual.importers.onnx.folding import FOLDED
from fastdual.importers.onnx.loops import LOOPS
from fastdual.importers.torch import aten, export, fourier, linear, moves
from fastdual.importers.torch.sequential import STOCK_MODULES
from fastdual.layers.bilinear import Product

PAGE = Path(__file__).with_name("ops.md")
TEMPLATE = """\
<!-- Written by make_ops.py. Edit that file or the layers' docstrings, and run it again. -->
# Supported ops

Any other op raises `UnsupportedError`, until you
[register it](layers.md#registering-and-overriding). Some ops have conditions: see
[models.md](models.md#conditions) for torch, and [onnx.md](onnx.md#conditions) for ONNX.

## Dual layers

Every model becomes a graph of these ops. They are the keys of `fastdual.layers.LAYERS` and of
`layers=`. [layers.md](layers.md#kinds-of-layer) describes the kinds; a bilinear op multiplies two
activations.

| Op | Kind | Relaxation |
|---|---|---|
{layers}

## torch

A module is supported if the functions that it calls are, so `nn.MultiheadAttention`, `nn.GroupNorm`
and the `nn.Transformer` layers and stacks are. The names are aten's. Functions that torch itself
rewrites into these, such as `flatten`, `lerp`, `diff` and `cross_entropy`, work too, and so do
in-place forms.

| Functions | Names |
|---|---|
{functions}

An `nn.Sequential` of these modules is read directly, without `torch.export`:

{modules}.

## ONNX

{onnx}.

Ops that the standard defines by these, such as `Swish` and `ReduceL2`, work too. So do
[scikit-learn's scalers and linear models](onnx.md#scikit-learn-keras-and-tensorflow).

Where all their inputs are [constants](onnx.md#constants), these too:

{folded}.
"""


def page() -> str:
    first_only = aten.FIRST_ONLY.keys()
    any_operand = [*aten.ON_ARGUMENTS.keys() - first_only, *export.DECOMPOSED]
    functions = {
        "Of one activation, with constant weights": first_only,
        "Of activations and constants in any mix": any_operand,
        "That only move or fill in entries": moves.MOVES,
        "That resample or scatter, at constant places": linear.LOWERINGS,
        "Fourier transforms": [*fourier.TRANSFORMS, "stft"],
    }
    return TEMPLATE.format(
        layers="\n".join(_layer_rows()),
        functions="\n".join(f"| {k} | {_listed(_public(ops))} |" for k, ops in functions.items()),
        modules=textwrap.fill(_listed(module.__name__ for module in STOCK_MODULES), 100),
        onnx=textwrap.fill(_listed(LOOPS | onnx_ops.LOWERINGS), 100),
        folded=textwrap.fill(_listed(FOLDED - onnx_ops.LOWERINGS.keys()), 100),
    )


def _layer_rows() -> list[str]:
    built_in = layers.BUILT_IN
    affine = [op for op, layer in built_in.items() if issubclass(layer, layers.Affine)]
    rows = sorted(
        (_kind(layer), op, _summary(layer)) for op, layer in built_in.items() if op not in affine
    )
    alike: dict[tuple[str, str], list[str]] = {}
    for kind, op, summary in rows:
        alike.setdefault((kind, summary), []).append(op)
    return [
        f"| {_listed(affine)} | `Affine` | None: these are exact. |",
        *(f"| {_listed(ops)} | {kind} | {summary} |" for (kind, summary), ops in alike.items()),
    ]


def _kind(layer: type) -> str:
    if issubclass(layer, Product):
        return "Bilinear"
    return next(f"`{base.__name__}`" for base in layer.__mro__ if base.__name__ in layers.__all__)


def _summary(layer: type) -> str:
    if not layer.__doc__:
        raise ValueError(f"{layer.__name__} needs a docstring that starts with its relaxation")
    paragraph = inspect.cleandoc(layer.__doc__).partition("\n\n")[0]
    return paragraph.replace("\n", " ").replace("|", r"\|")


def _public(ops: Iterable[str]) -> set[str]:
    """Under the names that users write. Export makes the others by itself."""
    names = (aten.PUBLIC_NAMES.get(op, op) if op[0] == "_" else op for op in ops)
    return {name for name in names if name[0] != "_"}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
