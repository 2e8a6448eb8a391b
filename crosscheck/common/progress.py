"""The progress bar that every command shows on standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from crosscheck.common.terminal import note


@contextmanager
def progress(verb: str, total: int, notes: Sequence[str] = ()) -> Iterator[Callable[[float], None]]:
    """Yields `advance(count)`.

    The notes and the bar show from its first call, even with 0, so that a refusal before then
    stays a single line.
    """
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True))
    handle = bar.add_task(verb, total=total)

    def advance(count: float) -> None:
        if not bar.live.is_started:
            for remark in notes:
                note(remark)
            bar.start()
        bar.advance(handle, count)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def live_line(text: Callable[[], str]) -> Live:
    """A context in which a terminal shows this text as it changes. It is erased afterwards."""
    return Live(
        console=Console(stderr=True),
        get_renderable=lambda: Text(text()),
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextmanager
def in_shares(advance: Callable[[float], None], count: int) -> Iterator[Callable[[float], None]]:
    """Yields `show(share)`, which moves a bar through `count` items that are worked on together."""
    shown = 0.0

    def show(share: float) -> None:
        nonlocal shown
        # In whole 1024ths, whose sum has no rounding that could keep the bar from ending.
        share = int(share * 1024) / 1024
        advance((share - shown) * count)
        shown = share

    yield show
    show(1)
