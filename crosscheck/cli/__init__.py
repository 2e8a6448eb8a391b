"""The `dualcheck` command: its entry point here, and its arguments in the files beside this.

None of them loads torch or a solver; each command imports its work when it runs.
"""

import gc
import os
import threading
from importlib.metadata import version
from typing import Annotated

import typer

from crosscheck.cli.audit import audit
from crosscheck.cli.data_sets import alpha, bound, certify, check, demo, radius
from crosscheck.cli.status import FAILED, exit_status
from crosscheck.cli.text import certify_text, train_text
from crosscheck.cli.train import train
from crosscheck.cli.verify import recheck, supports, verify
from crosscheck.common.terminal import show
from crosscheck.decide.outcome import VERIFY_THREAD

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def overview(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    show_name: Annotated[bool, typer.Option("--name", help="Print the name.")] = False,
) -> None:
    """Fast dual bounds on neural networks, cross-checked against the full relaxed LP.

    Exit status: 0 done, 1 a check, a claim or a worker failed, 2 bad input, 130 interrupted.
    """
    if show_version or show_name:
        show(f"dualcheck {version('dualcheck')}" if show_version else "dualcheck")
        raise typer.Exit


for command in (demo, check, audit, bound, certify, radius, alpha, train, verify):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(supports)
app.command()(recheck)
app.command()(train_text)
app.command()(certify_text)


def main() -> None:
    gc.set_threshold(5000)  # or a tenth of the start-up goes into collecting among torch's imports
    try:
        with exit_status():  # --help and --version print outside of any command.
            app()
    except SystemExit as stop:
        # Work that verify gave up on may be inside torch or HiGHS, which a normal exit would abort.
        if any(thread.name == VERIFY_THREAD for thread in threading.enumerate()):
            os._exit(stop.code if isinstance(stop.code, int) else FAILED)
        gc.freeze()  # or the interpreter spends a third of a second collecting torch's objects
        raise
