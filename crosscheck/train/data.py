"""The examples to train on and to evaluate, and how an epoch's batches are drawn from them."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from crosscheck.common.limits import MAX_CLASSES
from crosscheck.data.datasets import load_dataset, read_stored
from crosscheck.data.labels import require_numbers
from crosscheck.train.recipe import Job, Recipe
from fastdual.graph import Shape


@dataclass(frozen=True, eq=False)
class Examples:
    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, chosen: slice | Tensor) -> Examples:
        return Examples(self.x[chosen], self.y[chosen])

    def digest(self) -> str:
        digest = hashlib.sha256(self.x.numpy().data)
        digest.update(self.y.numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Splits:
    training: Examples
    evaluation: Examples
    evaluated: str  # "test", "validation" or "training"
    notes: tuple[str, ...]


def layout(job: Job) -> tuple[Shape, int]:
    """The shape of one example as the network gets it, and how many classes the labels show."""
    try:
        stored = read_stored(job.data, "train", job.reading)
        x, y = stored.x, stored.y
        assert y is not None
        if x.ndim < 2 or not x.size or not y.size:
            raise ValueError(f"x has shape {x.shape}; save examples as (n, *shape), with labels")
        if job.reading.channels_last:
            if x.ndim != 4:
                raise ValueError(
                    f"x has shape {x.shape}; --channels-last needs (n, height, width, channels)"
                )
            x = x.transpose(0, 3, 1, 2)
        classes: float = len(job.reading.classes)
        if not classes:
            require_numbers(stored)
            one_hot = y.ndim == 2 and y.shape[1] > 1
            classes = y.shape[1] if one_hot else float(y.max()) + 1
        if not 2 <= classes <= MAX_CLASSES:
            raise ValueError(
                f"the labels show {classes:g} class(es); number 2 to {MAX_CLASSES} classes from 0"
            )
    except ValueError as error:
        raise ValueError(f"{job.data}: {error}") from None
    return (1, *x.shape[1:]) if job.data.is_dir() else x.shape[1:], int(classes)


def load_splits(job: Job, shape: Shape, outputs: int) -> Splits:
    def load(split: str, select: str | None) -> tuple[Examples, tuple[str, ...]]:
        data = load_dataset(
            job.data,
            shape,
            outputs,
            pixel_scale=job.pixel_scale,
            split=split,
            select=select,
            reading=job.reading,
        )
        return Examples(torch.from_numpy(data.x).float(), torch.from_numpy(data.y)), data.notes

    # A single file has only the default split.
    examples, notes = load("train" if job.data.is_dir() else "test", job.select)
    held_out = job.recipe.validation
    if held_out >= len(examples):
        raise ValueError(
            f"--validation is {held_out}; give fewer than the {len(examples)} examples"
        )
    if job.recipe.shift and len(shape) != 3:
        raise ValueError(f"--shift needs images (channels, height, width), not the shape {shape}")
    if job.recipe.random_validation:
        # Every --seed holds out the same examples, so that runs can be compared and continued.
        draws = torch.Generator().manual_seed(0)
        examples = examples[torch.randperm(len(examples), generator=draws)]
    if held_out:
        return Splits(examples[:-held_out], examples[-held_out:], "validation", notes)
    if job.data.is_dir():
        return Splits(examples, load("test", None)[0], "test", notes)
    note = "the errors are those of the training examples; --validation N holds some out"
    return Splits(examples, examples, "training", (*notes, note))


def steps_per_epoch(recipe: Recipe, examples: int) -> int:
    """Left-over examples join the batches, since a tiny one would upset BatchNorm."""
    return max(1, (recipe.epoch_size or examples) // recipe.batch_size)


def draw_epoch(recipe: Recipe, difficulty: Tensor, draws: torch.Generator) -> tuple[Tensor, Tensor]:
    """The examples of an epoch, and the weights that make their mean loss an unbiased estimate.

    With `focus` this is importance sampling (Katharopoulos & Fleuret 2018), by `difficulty`.
    """
    count = len(difficulty)
    size = recipe.epoch_size or count
    if not recipe.focus:
        passes = [torch.randperm(count, generator=draws) for _ in range(math.ceil(size / count))]
        return torch.cat(passes)[:size], torch.ones(size)
    difficulty = difficulty.double() + torch.finfo(torch.float32).tiny
    chances = (1 - recipe.focus) / count + recipe.focus * difficulty / difficulty.sum()
    order = torch.multinomial(chances, size, replacement=True, generator=draws)
    return order, (1 / (count * chances[order])).float()


def shifted(images: Tensor, pixels: float, draws: torch.Generator) -> Tensor:
    """Each image moved by up to `pixels` along each axis, with its edge repeated.

    Moves are rounded to whole pixels. Interpolation would add greys that real images do not have.
    """
    count, _, height, width = images.shape
    moves = (2 * torch.rand(count, 2, generator=draws) - 1) * pixels
    transforms = torch.eye(2, 3).repeat(count, 1, 1)
    transforms[:, :, 2] = 2 * moves / torch.tensor([width, height])
    grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "nearest", padding_mode="border", align_corners=False)
