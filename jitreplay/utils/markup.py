"""The HTML of a notebook's cards. Text is escaped here, and colours come from the page, to suit any theme."""

import html
from collections.abc import Callable, Sequence
from typing import Any

from jitreplay.utils import nests
from jitreplay.utils.messages import printable

_MOST_ROWS = 24
_MOST_LETTERS = 160

_RULE = "1px solid rgba(128,128,128,0.4)"
_FAINT = "opacity:0.75"
_CELL = "padding:1px 18px 1px 0;border:0;text-align:left;vertical-align:top;white-space:normal;max-width:40em"
_CODE = "font-family:monospace;overflow-wrap:anywhere"


def card(title: str, subtitle: str, *parts: str) -> str:
    """`parts` are HTML from the other functions here. The classes keep MathJax from reading `$x$` as a formula."""
    style = (
        f"display:inline-block;min-width:24em;margin:2px 0;padding:10px 14px;border:{_RULE};border-radius:8px;"
        "background:rgba(128,128,128,0.06);color:currentColor;font-family:sans-serif;font-size:13px;line-height:1.5"
    )
    heading = f'<div><b>{_text(title)}</b> <span style="margin-left:6px;{_FAINT}">{_text(subtitle)}</span></div>'
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{heading}{"".join(parts)}</div>'


def bar(share: float) -> str:
    """A fill gauge, on which anything above nothing can be seen."""
    width = max(100 * share, 1 if share else 0)
    return (
        '<div style="margin-top:6px;border-radius:3px;background:rgba(128,128,128,0.25)">'
        f'<div style="width:{width:.1f}%;height:6px;border-radius:3px;background:rgba(56,139,253,0.9)"></div></div>'
    )


def facts(rows: Sequence[tuple[str, str]]) -> str:
    return _table([_row((name, _FAINT), (value, "")) for name, value in rows])


def field_table(nest: Any, headings: Sequence[str], cells_of: Callable[[Any], Sequence[str]], **extra: Any) -> str:
    """A row for each of a nest's first leaves, then for each `extra`: its name, and the cells that `cells_of` gives."""
    leaves = list(nests.leaves(nest))
    rows = [_row(*((heading, f"{_FAINT};border-bottom:{_RULE}") for heading in ("field", *headings)))]
    for path, leaf in leaves[:_MOST_ROWS]:
        rows.append(_row(*((cell, _CODE) for cell in (nests.dotted(path), *cells_of(leaf)))))
    if len(leaves) > _MOST_ROWS:
        rows.append(_row((f"and {len(leaves) - _MOST_ROWS:,} more", _FAINT)))
    for name, value in extra.items():
        rows.append(_row(*((cell, f"{_CODE};{_FAINT}") for cell in (name, *cells_of(value)))))
    return _table(rows, "width:100%")


def batch_card(batch: Any, cells_of: Callable[[Any], Sequence[str]]) -> str:
    """`cells_of` gives a leaf's shape and dtype, and reads no tensor, so that showing a batch never waits for a GPU."""
    ids = batch.ids
    where = f"tensors on {ids.device}" if type(ids).__module__.startswith("torch") else "arrays"
    rows = " × ".join(f"{size:,}" for size in ids.shape) or "1"
    table = field_table(batch, ("shape", "dtype"), cells_of, ids=ids, weights=batch.weights)
    return card("Batch", f"{rows} {'row' if rows == '1' else 'rows'}, as {where}", table)


def _table(rows: list[str], style: str = "") -> str:
    plain = "margin:8px 0 0;border:0;border-collapse:collapse;table-layout:auto;color:currentColor;font-size:inherit"
    return f'<table style="{plain};{style}">{"".join(rows)}</table>'


def _row(*cells: tuple[str, str]) -> str:
    content = "".join(f'<td style="{_CELL};{style}">{_text(text)}</td>' for text, style in cells)
    return f'<tr style="background:transparent;border:0">{content}</tr>'


def _text(text: str) -> str:
    short = text if len(text) <= _MOST_LETTERS else text[: _MOST_LETTERS - 3] + "..."
    return html.escape(printable(short))
