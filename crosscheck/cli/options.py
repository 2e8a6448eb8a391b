"""The arguments and options that the commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from crosscheck.data.reading import KINDS


class Norm(StrEnum):
    INF = "inf"
    TWO = "2"
    ONE = "1"
    ZERO = "0"


class Split(StrEnum):
    TEST = "test"
    TRAIN = "train"


class Method(StrEnum):
    WONG_KOLTER = "wong-kolter"
    CROWN = "crown"
    ZERO = "zero"
    ONE = "one"
    INTERVAL = "interval"
    OPTIMIZED = "optimized"
    LP_LAST = "lp-last"
    LP_ALL = "lp-all"
    MILP = "milp"
    COMPLETE = "complete"


class RangeMethod(StrEnum):
    WONG_KOLTER = "wong-kolter"
    CROWN = "crown"
    ZERO = "zero"
    ONE = "one"
    INTERVAL = "interval"
    OPTIMIZED = "optimized"


class BoxMethod(StrEnum):
    WONG_KOLTER = "wong-kolter"
    CROWN = "crown"
    ZERO = "zero"
    ONE = "one"
    INTERVAL = "interval"
    OPTIMIZED = "optimized"
    LP = "lp"


class FigureFormat(StrEnum):
    PDF = "pdf"
    SVG = "svg"


class Recovery(StrEnum):
    A = "A"
    B = "B"
    PAPER = "paper"


Network = Annotated[Path, typer.Argument(metavar="NET.onnx", help="The network.")]
Data = Annotated[Path, typer.Option(help=f"The examples: {KINDS}.")]
Label = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A table's column of labels, or for an .npy their own file."),
]
Classes = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="The labels, in the order of the network's outputs."),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="A table's columns of inputs.  [default: all others]"),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="A table's encoding.  [default: UTF-8]")
]
ChannelsLast = Annotated[
    bool, typer.Option("--channels-last", help="The images are saved as (height, width, channels).")
]
Eps = Annotated[float, typer.Option(help="The radius of the ball around each example.")]
NormOption = Annotated[
    Norm,
    typer.Option("--norm", help="The ball's norm. With 0, eps entries may change within --clip."),
]
Clip = Annotated[
    tuple[float, float] | None, typer.Option(metavar="LO HI", help="Keep inputs in this range.")
]
Select = Annotated[
    str | None, typer.Option(metavar="A:B", help="Examples A to B - 1.  [default: all]")
]
SplitOption = Annotated[Split, typer.Option("--split", help="Which files of an IDX folder.")]
PixelScale = Annotated[
    float | None, typer.Option(help="Divide the data by this.  [default: 255 for bytes, else 1]")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a self-contained HTML report.")
]
MethodOption = Annotated[
    Method,
    typer.Option(
        "--method",
        help="A policy for alpha, intervals, an LP, the MILP, or complete: branch and bound.",
    ),
]
TimeLimit = Annotated[float, typer.Option(metavar="SECONDS", help="For one example's branching.")]
Counterexamples = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Save each counterexample here, as N.npz.")
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="Where torch computes, such as cuda or cuda:1.")
]
Layers = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.py", help="Run this file, which registers your layers. Repeat it for several."
    ),
]
Jobs = Annotated[int, typer.Option(metavar="N", help="Work in this many local processes.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Work on the Dask cluster at this address.")
]
ChunkSize = Annotated[
    int | None,
    typer.Option(metavar="N", help="Examples in one piece of work.  [default: 16 to 200 on a CPU]"),
]
AsReal = Annotated[
    bool, typer.Option("--as-real", help="Read a query's floating-point tensors over the reals.")
]
Certificates = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Save each certificate here, as N.json.")
]
DataOrQuery = Annotated[
    Path,
    typer.Option("--data", "--query", help=f"A .vnnlib(.gz) query, or {KINDS}."),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", metavar="NAME", help="Use this output of the network, by name or position."
    ),
]
