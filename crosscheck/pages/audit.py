"""An audit as one page."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from crosscheck.audits.result import STATUSES, Audit, Verdicts, title_of
from crosscheck.pages.markup import (
    banner,
    bullets,
    heading,
    html_table,
    image,
    paragraph,
    write_page,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FINDINGS_SHOWN = 5  # for each layer
LONGEST_LABEL = 40
TONES: dict[str, Literal["good", "caution", "bad"]] = {
    "proved": "good",
    "open": "caution",
    "refuted": "bad",
}
LEGEND = (
    "“Looser by” is the mean distance from a claim to our best bound, and for a line to the best "
    "offset at its slope. It is negative where the claim is tighter. “Width / ours” compares the "
    "distances of both from the value at the centre."
)


def write_audit(path: str | Path, result: Audit, title: str = "Audit") -> None:
    """Write an audit as one self-contained page."""
    parts = [banner(result.summary, TONES[result.status])]
    if (fault := result.fault) is not None:
        parts.append(paragraph(f"In {fault}. Later layers may only inherit this error."))
    if result.claims:
        parts += [
            heading("Layer by layer"),
            image(_plot(result.claims), "The verdicts and the widths of each layer's claims"),
            html_table(*result.table()),
            paragraph(LEGEND),
        ]
    for name, lines in result.findings(FINDINGS_SHOWN).items():
        parts += [heading(name), bullets(lines)]
    write_page(Path(path), title, parts)


def _plot(claims: Sequence[Verdicts]) -> "Figure":
    from crosscheck.pages.figures import colour, legend, literal, panels

    figure, (shares, widths) = panels(2, 1.2 + 0.25 * len(claims), sharey=True)
    rows, counts = range(len(claims)), [own.counts for own in claims]
    left, handles = [0.0] * len(claims), {}
    for status, shade in zip(STATUSES, (2, 4, 5), strict=True):
        share = [100 * own[status] / max(sum(own.values()), 1) for own in counts]
        handles[status] = shares.barh(rows, share, left=left, color=colour(shade))
        left = [a + b for a, b in zip(left, share, strict=True)]
    shares.set_yticks(rows, [literal(title_of(own)[:LONGEST_LABEL]) for own in claims])
    shares.set(xlabel="% of the claims", xlim=(0, 100), ylim=(len(claims) - 0.5, -0.5))
    ratios = [own.ratio if 0 < own.ratio < math.inf else math.nan for own in claims]
    widths.axvline(1, color=colour(6), linewidth=0.8)
    widths.plot(ratios, rows, "o", color=colour(0))
    widths.set(
        xlabel="claimed width / ours", xscale="log" if any(r > 10 for r in ratios) else "linear"
    )
    legend(figure, handles)
    return figure
