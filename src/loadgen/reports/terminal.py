"""The report for a terminal. Every string is drawn as a `Text`, so none is read as markup."""

import io
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from loadgen.reports import document, tables, wording
from loadgen.reports.document import Listing
from loadgen.reports.escaping import one_line
from loadgen.reports.tables import Column, Grid
from loadgen.result import Run

_GAP = 2
_LONGEST_WORD = 12  # Columns of words wrap down to this width before another column is given up.
_STYLES = {
    **dict.fromkeys(("stable", "counted", "passed", "improved"), "green"),
    **dict.fromkeys(("unstable", "overloaded", "interrupted", "over limit", "undecided", "inconclusive"), "yellow"),
    **dict.fromkeys(("failed", "regressed", "error"), "bold red"),
    "warning": "yellow",
}
_RULE_UNDER_HEAD = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def render(run: Run, problems: bool = True) -> RenderableType:
    """`problems` adds the run's warnings and its error, for a reader who has not just seen them."""
    figures, details, timers, verdicts = (
        document.figures(run),
        document.details(run),
        document.timers(run),
        document.verdicts(run),
    )
    # A terminal shows the end, but the routes' conclusion belongs under their table.
    blocks = figures + (verdicts + details + timers if run.routes else details + timers + verdicts)
    blocks += document.problems(run) if problems else []
    drawn = (Fitted(block) if isinstance(block, Grid) else _listing(block) for block in blocks)
    return Group(title(run), *(part for block in drawn for part in (Text(), block)))


def as_text(run: Run, problems: bool = True) -> str:
    """For a pipe: no colour, and no line is wrapped."""
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(render(run, problems))
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def title(run: Run) -> Text:
    return Text.assemble((one_line(wording.model(run), 200), "bold"), "  ", one_line(" · ".join(wording.setting(run))))


def comparison(run: Run) -> RenderableType:
    return Fitted(tables.changes(run.comparison)) if run.comparison else Group()


@dataclass(frozen=True)
class Fitted:
    """A grid with as many of its columns as the width holds."""

    grid: Grid

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = list(self.grid.columns)
        while sum(_least_width(column) + _GAP for column in columns) - _GAP > options.max_width:
            if not (spare := max(column.spare for column in columns)):
                break
            columns.remove(next(column for column in columns if column.spare == spare))
        if self.grid.title:
            yield Text(one_line(self.grid.title), "bold")
        if columns:
            yield _table(columns, ruled=not self.grid.title)
        yield from (Text(one_line(footnote), "dim") for footnote in self.grid.footnotes)


def _least_width(column: Column) -> int:
    width = max(cell_len(one_line(text)) for text in (column.name, column.unit, *column.cells))
    return min(width, _LONGEST_WORD) if column.words else width


def _table(columns: list[Column], ruled: bool) -> Table:
    lines, gap = (_RULE_UNDER_HEAD, _GAP - 1) if ruled else (None, _GAP)
    table = Table(box=lines, show_edge=False, pad_edge=False, padding=(0, gap, 0, 0), header_style="none")
    units = any(column.unit for column in columns)
    for column in columns:
        head = Text.assemble((column.name, "bold" if ruled else "dim"), (f"\n{column.unit}" if units else "", "dim"))
        if column.words:
            table.add_column(head, overflow="fold")
        else:
            table.add_column(head, justify="right", no_wrap=True, overflow="ellipsis")
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(one_line(cell), _style(column, cell)) for column, cell in zip(columns, row, strict=True)))
    return table


def _style(column: Column, cell: str) -> str:
    if column.name in ("status", "verdict"):
        return _STYLES.get(cell, "")
    return {"": "dim", "errors": "" if cell == "0" else "red"}.get(column.name, "")


def _listing(listing: Listing) -> RenderableType:
    if not listing.title:
        return Group(*(Text(one_line(words), "bold") for _, words in listing.items))
    table = Table.grid(padding=(0, 1))
    table.add_column(overflow="fold", max_width=2 * _LONGEST_WORD)
    table.add_column(overflow="fold")
    for label, words in listing.items:
        table.add_row(Text(one_line(label) or "-", _STYLES.get(label, "dim")), Text(one_line(words)))
    return Group(Text(listing.title, "bold"), table)
