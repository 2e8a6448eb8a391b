"""The arguments of `dualcheck audit`."""

from pathlib import Path
from typing import Annotated

import typer

from crosscheck.cli.options import (
    ChannelsLast,
    Classes,
    Clip,
    Columns,
    Data,
    Device,
    Encoding,
    Eps,
    Html,
    Json,
    Label,
    Layers,
    Network,
    Norm,
    NormOption,
    Outputs,
    PixelScale,
    Select,
    Split,
    SplitOption,
)
from crosscheck.cli.status import FAILED, exit_status
from crosscheck.commands.request import Request
from crosscheck.common.layer_files import layers_from
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.data.reading import Reading


def audit(
    network: Network,
    data: Data,
    eps: Eps,
    claims: Annotated[
        Path, typer.Option(metavar="FILE.npz", help="What the tool claims for the chosen examples.")
    ],
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Select = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The error that a claim may have.  [default: its dtype's rounding]"),
    ] = None,
    seconds: Annotated[float, typer.Option(help="What is undecided by then is open.")] = TIME_LIMIT,
    html: Html = None,
    split: SplitOption = Split.TEST,
    pixel_scale: PixelScale = None,
    label: Label = None,
    classes: Classes = None,
    columns: Columns = None,
    encoding: Encoding = None,
    channels_last: ChannelsLast = False,
    outputs: Outputs = None,
    layers: Layers = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Prove or refute another tool's bounds, boxes and lines. Exits with 1 if one is false."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    options = float(norm), clip, select, split, pixel_scale, device, outputs, reading
    request = Request(network, data, eps, *options)
    with exit_status(), layers_from(layers):
        from crosscheck.commands.audit import run_audit

        status = run_audit(request, claims, tolerance, seconds, html, as_json)
    if status == "refuted":
        raise typer.Exit(FAILED)
