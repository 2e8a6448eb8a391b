"""The arguments of `dualcheck train`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from crosscheck.cli.options import (
    ChannelsLast,
    Classes,
    Clip,
    Columns,
    Data,
    Device,
    Encoding,
    Eps,
    Json,
    Label,
    Layers,
    Norm,
    NormOption,
    PixelScale,
)
from crosscheck.cli.status import exit_status
from crosscheck.common.layer_files import layers_from
from crosscheck.data.reading import Reading
from crosscheck.train.download import MIRROR
from crosscheck.train.recipe import Job, Recipe

RAMP_SHARE = 0.4


class Method(StrEnum):
    DUAL = "dual"
    CROWN_IBP = "crown-ibp"
    IBP = "ibp"
    STANDARD = "standard"


class Policy(StrEnum):
    CROWN = "crown"
    WONG_KOLTER = "wong-kolter"
    ZERO = "zero"
    ONE = "one"
    OPTIMIZED = "optimized"


class Certifier(StrEnum):
    CROWN = "crown"
    WONG_KOLTER = "wong-kolter"
    INTERVAL = "interval"


class Combine(StrEnum):
    MARGINS = "margins"
    LOSSES = "losses"


class Init(StrEnum):
    BOUNDS = "bounds"
    KEEP = "keep"


def train(
    architecture: Annotated[
        str,
        typer.Argument(
            metavar="ARCHITECTURE",
            help="mlp, cnn, transformer, fourier-transformer, module:function or file.py:function.",
        ),
    ],
    data: Data,
    eps: Eps,
    out: Annotated[Path, Option(help="The folder to write to, and to resume from.")],
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    method: Annotated[Method, Option(help="The bound to train on, if any.")] = Method.DUAL,
    alpha: Annotated[Policy, Option(help="The policy of dual and crown-ibp.")] = Policy.CROWN,
    epochs: Annotated[int, Option(help="Each ends with a checkpoint.")] = Recipe.epochs,
    ibp_epochs: Annotated[
        int, Option(help="Train this many of the first epochs on intervals alone.")
    ] = Recipe.ibp_epochs,
    train_eps: Annotated[
        float | None, Option(help="The radius to train with.  [default: --eps]")
    ] = None,
    ramp: Annotated[
        tuple[float, float] | None,
        Option(metavar="START END", help="The radius grows between these epochs.  [default: 40%]"),
    ] = None,
    clean_weight: Annotated[
        float, Option(help="The clean loss's share of the loss.")
    ] = Recipe.clean_weight,
    attack_weight: Annotated[
        float, Option(help="An attack's share of the robust loss, beside the bound.")
    ] = Recipe.attack_weight,
    combine: Annotated[
        Combine,
        Option(help="What the attack and the bound mix: CC-IBP's margins, or MTL-IBP's losses."),
    ] = Combine.MARGINS,
    attack_steps: Annotated[int, Option(help="The steps of that attack.")] = Recipe.attack_steps,
    batch_size: Annotated[
        int, Option(help="Examples in a step, over all processes.")
    ] = Recipe.batch_size,
    rate: Annotated[float, Option(help="AdamW's highest learning rate.")] = Recipe.rate,
    cool_down: Annotated[
        float, Option(help="The last share of the run, over which the rate falls to 0.")
    ] = Recipe.cool_down,
    l1: Annotated[
        float, Option("--l1", help="The weight of an l1 penalty on the weights.")
    ] = Recipe.l1,
    weight_decay: Annotated[float, Option(help="AdamW's weight decay.")] = Recipe.weight_decay,
    max_gradient: Annotated[
        float, Option(help="Clip the gradient to this norm.")
    ] = Recipe.max_gradient,
    init: Annotated[
        Init | None,
        Option(
            help="Draw weights that suit bounds, or keep the architecture's own.  "
            "[default: bounds for a built-in architecture in robust training]"
        ),
    ] = None,
    start_from: Annotated[
        Path | None, Option(metavar="FOLDER", help="Start from the weights of an earlier run.")
    ] = None,
    batch_norm: Annotated[
        bool,
        Option("--batch-norm", help="Train mlp or cnn with a BatchNorm before each ReLU."),
    ] = False,
    freeze_batch_norm: Annotated[
        bool, Option("--freeze-batch-norm", help="Keep BatchNorm's statistics as they are.")
    ] = False,
    epoch_size: Annotated[
        int | None, Option(metavar="N", help="Examples drawn for an epoch.  [default: all]")
    ] = None,
    focus: Annotated[
        float, Option(help="The share of draws that favours examples with a high loss.")
    ] = Recipe.focus,
    shift: Annotated[
        float, Option(help="Move each image at random by up to this many pixels.")
    ] = Recipe.shift,
    seed: Annotated[int, Option(help="Of the weights and of every draw.")] = Recipe.seed,
    select: Annotated[
        str | None, Option(metavar="A:B", help="Training examples A to B - 1.  [default: all]")
    ] = None,
    validation: Annotated[
        int, Option(metavar="N", help="Evaluate on the last N training examples, held out.")
    ] = Recipe.validation,
    random_validation: Annotated[
        bool, Option("--random-validation", help="Hold out random examples, and not the last.")
    ] = False,
    evaluate: Annotated[
        int, Option(metavar="N", help="Examples to evaluate after each epoch.")
    ] = Job.evaluate,
    evaluate_last: Annotated[
        int | None, Option(metavar="N", help="Examples to evaluate at the end.  [default: all]")
    ] = None,
    certify_by: Annotated[Certifier, Option(help="The bound to evaluate.")] = Certifier.CROWN,
    pixel_scale: PixelScale = None,
    label: Label = None,
    classes: Classes = None,
    columns: Columns = None,
    encoding: Encoding = None,
    channels_last: ChannelsLast = False,
    download: Annotated[
        bool, Option("--download", help="Fetch the MNIST files that the --data folder lacks.")
    ] = False,
    mirror: Annotated[str, Option(metavar="URL", help="Where --download fetches from.")] = MIRROR,
    layers: Layers = None,
    device: Device = Job.device,
    as_json: Json = False,
) -> None:
    """Train a classifier, normally or on a bound of its worst loss."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    with exit_status("interrupted; run the same command again to resume"), layers_from(layers):
        suits_bounds = method != Method.STANDARD and ":" not in architecture
        recipe = Recipe(
            architecture=architecture,
            eps=eps,
            train_eps=eps if train_eps is None else train_eps,
            norm=norm.value,
            clip=clip,
            method=method.value,
            alpha=alpha.value,
            epochs=epochs,
            ibp_epochs=ibp_epochs,
            ramp=ramp or (0, RAMP_SHARE * epochs),
            clean_weight=clean_weight,
            batch_size=batch_size,
            rate=rate,
            weight_decay=weight_decay,
            max_gradient=max_gradient,
            init=(init or (Init.BOUNDS if suits_bounds else Init.KEEP)).value,
            epoch_size=epoch_size,
            focus=focus,
            shift=shift,
            validation=validation,
            seed=seed,
            start_from=None if start_from is None else str(start_from),
            batch_norm=batch_norm,
            freeze_batch_norm=freeze_batch_norm,
            attack_weight=attack_weight,
            combine=combine.value,
            attack_steps=attack_steps,
            l1=l1,
            cool_down=cool_down,
            random_validation=random_validation,
        )
        job = Job(
            recipe,
            data,
            out,
            select=select,
            pixel_scale=pixel_scale,
            reading=reading,
            mirror=mirror if download else None,
            certify_by=certify_by.value,
            evaluate=evaluate,
            evaluate_last=evaluate_last,
            device=device,
        )
        from crosscheck.train.command import run_train

        run_train(job, as_json)
