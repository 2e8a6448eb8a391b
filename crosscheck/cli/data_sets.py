"""The arguments of the commands that bound a network over a data set."""

from pathlib import Path
from typing import Annotated

import typer

from crosscheck.cli.options import (
    AsReal,
    BoxMethod,
    Certificates,
    ChannelsLast,
    ChunkSize,
    Classes,
    Clip,
    Columns,
    Counterexamples,
    Data,
    DataOrQuery,
    Device,
    Encoding,
    Eps,
    FigureFormat,
    Html,
    Jobs,
    Json,
    Label,
    Layers,
    Method,
    MethodOption,
    Network,
    Norm,
    NormOption,
    Outputs,
    PixelScale,
    RangeMethod,
    Recovery,
    Scheduler,
    Select,
    Split,
    SplitOption,
    TimeLimit,
)
from crosscheck.cli.status import FAILED, exit_status
from crosscheck.commands.request import Request, Workers, request_of
from crosscheck.common.layer_files import layers_from
from crosscheck.common.limits import TIME_LIMIT
from crosscheck.common.outputs import Evidence
from crosscheck.data.reading import Reading


def demo(device: Device = "cpu", as_json: Json = False) -> None:
    """Cross-check a small MNIST network that comes with the package."""
    folder = Path(__file__).parents[1] / "demo_data"
    network, data = folder / "mnist-small.onnx", folder / "digits.npz"
    check(network, data, eps=0.05, clip=(0, 1), select="0:5", device=device, as_json=as_json)


def check(
    network: Network,
    data: DataOrQuery,
    eps: Annotated[
        float | None, typer.Option(help="The radius of each ball. A query has none.")
    ] = None,
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Select = None,
    intermediate: Annotated[
        BoxMethod, typer.Option(help="How the boxes of both sides are found.")
    ] = BoxMethod.WONG_KOLTER,
    recovery: Annotated[
        Recovery, typer.Option(help="How alpha is read from the LP's multipliers.")
    ] = Recovery.A,
    milp: Annotated[bool, typer.Option("--milp", help="Also find the true minimum.")] = False,
    time_limit: TimeLimit = TIME_LIMIT,
    counterexamples: Counterexamples = None,
    certificates: Certificates = None,
    as_real: AsReal = False,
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
    """Check the dual's bounds on the margins, or on a query's conditions, against the LP."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    with exit_status(), layers_from(layers):
        options = float(norm), clip, select, split, pixel_scale, device
        request = request_of(network, data, eps, *options, as_real, outputs, reading)
        from crosscheck.commands.check import run_check

        limit, evidence = time_limit if milp else None, Evidence(counterexamples, certificates)
        passed = run_check(
            request, intermediate.value, recovery.value, html, as_json, limit, evidence
        )
    if not passed:
        raise typer.Exit(FAILED)


def bound(
    network: Network,
    data: Data,
    eps: Eps,
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Select = None,
    method: Annotated[
        RangeMethod, typer.Option(help="A policy for alpha, intervals, or optimised alpha.")
    ] = RangeMethod.CROWN,
    split: SplitOption = Split.TEST,
    pixel_scale: PixelScale = None,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="A table's column to leave out.")
    ] = None,
    columns: Columns = None,
    encoding: Encoding = None,
    channels_last: ChannelsLast = False,
    outputs: Outputs = None,
    layers: Layers = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Bound each output of any network, over the ball around each example."""
    reading = Reading.of(label, None, columns, encoding, channels_last)
    options = float(norm), clip, select, split, pixel_scale, device, outputs, reading
    with exit_status(), layers_from(layers):
        from crosscheck.commands.bound import run_bound

        run_bound(Request(network, data, eps, *options), method.value, as_json)


def certify(
    network: Network,
    data: Data,
    eps: Eps,
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Select = None,
    method: MethodOption = Method.CROWN,
    records: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a line for each example here, and resume from it."
        ),
    ] = None,
    time_limit: TimeLimit = TIME_LIMIT,
    counterexamples: Counterexamples = None,
    certificates: Certificates = None,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
    chunk_size: ChunkSize = None,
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
    """Count the examples of a data set that a method proves robust."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    options = float(norm), clip, select, split, pixel_scale, device, outputs, reading
    request = Request(network, data, eps, *options)
    resuming = (
        "with --records FILE, a run can be resumed"
        if records is None
        else f"run the same command again to resume from {records}"
    )
    with exit_status(f"interrupted; {resuming}"), layers_from(layers):
        from crosscheck.commands.certify import run_certify

        workers = Workers(jobs, scheduler, chunk_size)
        evidence = Evidence(counterexamples, certificates)
        run_certify(request, method.value, workers, records, as_json, time_limit, evidence)


def radius(
    network: Network,
    data: Data,
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Select = None,
    method: MethodOption = Method.CROWN,
    tolerance: Annotated[float, typer.Option(help="Bisect until this close.")] = 1e-5,
    max_eps: Annotated[float, typer.Option(help="The largest radius to try.")] = 100.0,
    time_limit: TimeLimit = TIME_LIMIT,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
    chunk_size: ChunkSize = None,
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
    """Find a certified radius for each example, by bisection."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    options = float(norm), clip, select, split, pixel_scale, device, outputs, reading
    request = Request(network, data, 0.0, *options)
    with exit_status(), layers_from(layers):
        from crosscheck.commands.radius import run_radius

        workers = Workers(jobs, scheduler, chunk_size)
        run_radius(request, method.value, tolerance, max_eps, workers, as_json, time_limit)


def alpha(
    network: Network,
    data: DataOrQuery,
    eps: Annotated[
        list[float] | None, typer.Option(help="A radius of the balls. Repeat it for several.")
    ] = None,
    norm: NormOption = Norm.INF,
    clip: Clip = None,
    select: Annotated[
        str | None,
        typer.Option(metavar="A:B", help="Examples A to B - 1.  [default: up to 10]"),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="POLICY",
            help="A built-in name, or a rule as module:name or file.py:name. "
            "Repeat it for several. If no built-in policy is named, all of them run.",
        ),
    ] = None,
    intermediate: Annotated[
        BoxMethod, typer.Option(help="How the boxes of the policies and the LP are found.")
    ] = BoxMethod.WONG_KOLTER,
    tighter: Annotated[
        BoxMethod | None,
        typer.Option(help="Also solve the LP over these boxes, to see their gain."),
    ] = None,
    as_real: AsReal = False,
    html: Html = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write every bound as a table.")
    ] = None,
    parts_csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each gap's parts as a table.")
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also save each figure here.")
    ] = None,
    figure_format: Annotated[
        FigureFormat, typer.Option(help="The figures' format.")
    ] = FigureFormat.PDF,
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
    """Compare policies for alpha by their gap to the LP."""
    reading = Reading.of(label, classes, columns, encoding, channels_last)
    with exit_status(), layers_from(layers):
        options = float(norm), clip, select, split, pixel_scale, device
        request = request_of(
            network, data, max(eps) if eps else None, *options, as_real, outputs, reading
        )
        from crosscheck.commands.alpha import StudyFiles, run_alpha

        files = StudyFiles(html, csv, parts_csv, figures, figure_format.value)
        boxes = tighter.value if tighter else None
        run_alpha(request, eps, policy or [], intermediate.value, files, as_json, boxes)
