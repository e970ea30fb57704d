"""A Status in the terminal. All that a run has named goes in as Text, so that none of it is read as markup."""

import math
from dataclasses import dataclass, replace

from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from raygrad.report import sheets
from raygrad.report.sheets import Cell, Sheet, Spark
from raygrad.report.status import Status
from raygrad.values import printable

_LEVELS = {"healthy": "green", "recovered": "cyan", "warning": "yellow", "failed": "red", "unknown": "white"}
_MOST_ROWS = 8


def render(status: Status) -> RenderableType:
    return _view(status, _MOST_ROWS)


def render_to_fit(status: Status, console: Console) -> RenderableType:
    """With fewer rows, and at last fewer words, until it fits the screen."""
    options = console.options.reset_height()
    for rows in (_MOST_ROWS, 4, 2, 1):
        if len(console.render_lines(view := _view(status, rows), options)) <= console.height:
            return view
    main_figures = [figure for figure in status.figures if figure.name in ("loss", "grad_norm")]
    return _view(replace(status, verdict=replace(status.verdict, details=[]), figures=main_figures), 1)


def _view(status: Status, rows: int) -> RenderableType:
    verdict = status.verdict
    headline = Table.grid(padding=(0, 1))
    badge = Text(f" {verdict.level.upper()} ", f"bold reverse {_LEVELS[verdict.level]}")
    headline.add_row(badge, _text(verdict.headline, "bold"))
    parts: list[RenderableType] = [
        headline,
        *(Padding(_text(line), (0, 0, 0, 1), expand=False) for line in verdict.details),
    ]
    parts += [Text(), _text(", ".join(status.facts)), _text(str(status.folder), "dim")]
    for sheet in sheets.overview(status, rows):
        parts += [Text(), _Table(sheet)]
    return Group(*parts)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


@dataclass
class _Table:
    sheet: Sheet

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Where the terminal is narrow, whole columns go, from the right: a number is never cut."""
        sheet, ramp = self.sheet, "_.-=^" if options.ascii_only else "▁▂▃▄▅▆▇█"
        header = [Text(sheet.header[0], "bold"), *(Text(name, "dim") for name in sheet.header[1:])]
        rows = [header, *([_cell(cell, ramp) for cell in row] for row in sheet.rows)]
        widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
        widths[0] = min(widths[0], options.max_width // 2)
        table, room = Table.grid(padding=(0, 2)), options.max_width
        for index, width in enumerate(widths):
            wraps = index == len(widths) - 1 and sheet.ends_in_prose
            if (room := room - 2 * bool(index) - (min(width, 20) if wraps else width)) < 0:
                break
            justify: JustifyMethod = "right" if sheet.numeric[index] else "left"
            table.add_column(justify=justify, width=None if wraps else width, overflow="fold")
        for row in rows:
            table.add_row(*row[: len(table.columns)])
        yield table
        if sheet.note:
            yield Text(sheet.note, "dim")


def _cell(cell: Cell, ramp: str) -> Text:
    if not isinstance(cell, Spark):
        return _text(cell.text, "bold red" if cell.alarming else "")
    line = Text(style="blue")
    for height in cell.heights():
        line.append(*("!", "bold red") if math.isinf(height) else (ramp[round(height * (len(ramp) - 1))],))
    return line
