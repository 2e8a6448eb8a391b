"""The arguments of `verify`, `supports` and `recheck`."""

from pathlib import Path
from typing import Annotated

import typer

from crosscheck.cli.options import AsReal, Device, Json, Layers, Network
from crosscheck.cli.status import FAILED, exit_status
from crosscheck.common.terminal import note, show


def verify(
    query: Annotated[Path, typer.Argument(metavar="QUERY", help="A .vnnlib or .vnnlib.gz file.")],
    network: Annotated[
        list[str],
        typer.Option(metavar="NAME=MODEL.onnx", help="A network. For one, NAME= is optional."),
    ],
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Give up by then.")
    ] = None,
    result_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the competition's result file.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the proof of unsat, for recheck.")
    ] = None,
    serialise_assignments: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Not supported: the assignment is printed instead."),
    ] = None,
    as_real: AsReal = False,
    layers: Layers = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Decide a VNN-LIB query: sat, unsat, unknown or timed-out."""
    with exit_status():
        from crosscheck.commands.verify import run_verify

        options = as_real, as_json, device, layers or [], certificate
        run_verify(query, network, timeout, result_file, *options)
        if serialise_assignments is not None:
            note("--serialise-assignments is not supported, so an assignment is printed")


def recheck(
    network: Network,
    certificates: Annotated[list[Path], typer.Argument(help="Certificates, or their folders.")],
    query: Annotated[
        Path | None,
        typer.Option("--query", metavar="QUERY", help="Also confirm that they prove it unsat."),
    ] = None,
    as_real: AsReal = False,
    as_json: Json = False,
) -> None:
    """Prove certificates again over the reals, with no torch and no solver."""
    with exit_status():
        from crosscheck.commands.recheck import run_recheck

        proved = run_recheck(network, certificates, as_json, query, as_real)
    if not proved:
        raise typer.Exit(FAILED)


def supports(flag: Annotated[str, typer.Argument(help="Such as --onnx-operators.")]) -> None:
    """Say what verify supports, in the terms of the VNN-LIB standard."""
    with exit_status():
        from crosscheck.commands.capabilities import capability

        show("\n".join(capability(flag)))
