"""A value as labelled rows of plain text, drawn for a terminal or a notebook."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from rath._base.terminal import one_line, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_CHARACTERS = 2000
_LINES = 40
# Only labels have a colour, and one that can be read on white and on black.
_COLOURS = {"blue": "#3b82d6", "green": "#23914f", "red": "#dc4c4c", "dim": "#80868f"}
_CELL = "text-align:left;vertical-align:top;padding:3px 14px 3px 0"


class Row(NamedTuple):
    label: str
    text: str
    tone: Literal["blue", "green", "red", "dim"] = "dim"
    code: bool = False


View = tuple[str, Sequence[Row]]


class Viewable:
    """A mixin that renders the title and rows from `_view` in `rich.print` and in notebooks."""

    __slots__ = ()

    def _view(self) -> View:
        raise NotImplementedError

    def __rich__(self) -> RenderableType:
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        title, rows = self._view()
        grid = Table.grid(padding=(0, 2))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        for row in rows:
            grid.add_row(Text(one_line(row.label, 24), row.tone), Text(_clipped(row.text)))
        return Group(Text(one_line(title, 200), "bold"), grid)

    def _repr_html_(self) -> str:
        title, rows = self._view()
        # Without these classes, Jupyter reads what stands between two dollar signs as TeX.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="max-width:60rem">'
            f"<b>{html.escape(one_line(title, 200))}</b>"
            '<table style="border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit;'
            f'font-size:inherit">{"".join(map(_html_row, rows))}</table></div>'
        )


def _html_row(row: Row) -> str:
    font = ";font-family:monospace" if row.code else ""
    rule = ";border-top:1px solid #8884" if row.label else ""
    return (
        f'<tr style="background:none{rule}"><th style="{_CELL};white-space:nowrap;'
        f'color:{_COLOURS[row.tone]}">{html.escape(one_line(row.label, 24))}</th>'
        f'<td style="{_CELL};white-space:pre-wrap;overflow-wrap:anywhere{font}">'
        f"{html.escape(_clipped(row.text))}</td></tr>"
    )


def _clipped(text: str) -> str:
    kept = "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    rest = len(text) - len(kept)
    return printable(kept) + (f"... ({rest:,} more characters)" if rest else "")
