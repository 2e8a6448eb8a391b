"""The parts of a self-contained page. Each takes plain text and returns escaped markup."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Even a name that slipped through unescaped could then load and run nothing.
CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.5rem; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d0d7de; }
h3 { font-size: 1rem; margin-bottom: .3rem; }
img { max-width: 100%; }
.scroll { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #e6e9ed; }
th { background: #f3f5f7; }
th:first-child, td:first-child { text-align: left; }
.good, .caution, .bad { padding: .6rem 1rem; font-weight: 600; border-left: 4px solid; }
.good { color: #115c2a; background: #e3f7e8; }
.caution { color: #6b4a00; background: #fff5cc; }
.bad { color: #a01020; background: #ffebe9; }
"""


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def banner(text: str, tone: Literal["good", "caution", "bad"]) -> str:
    return f'<p class="{tone}">{escape(text)}</p>'


def bullets(items: Iterable[str]) -> str:
    return f"<ul>{_cells('li', items)}</ul>"


def html_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "".join(f"<tr>{_cells('td', row)}</tr>\n" for row in rows)
    return f'<div class="scroll"><table><tr>{_cells("th", header)}</tr>\n{body}</table></div>'


def image(figure: Figure, description: str) -> str:
    # Imported here because a page without plots needs no matplotlib.
    from crosscheck.pages.figures import rendered

    data = base64.b64encode(rendered(figure, "svg")).decode()
    return f'<p><img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}"></p>'


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">',
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>\n</head>\n<body>",
        heading(title, 1),
        *parts,
        "</body>\n</html>\n",
    ]
    try:
        # A file's name need not be valid Unicode.
        path.write_text("\n".join(lines), encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable(path, error) from error


def require_writable(path: Path) -> None:
    """Refuse a path before the work rather than after it, and leave it as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise _unwritable(path, error) from error
    if not existed:
        path.unlink()


def _unwritable(path: Path, error: OSError) -> ValueError:
    return ValueError(f"{path}: {error.strerror}; give a file in a folder that you can write to")


def _cells(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
