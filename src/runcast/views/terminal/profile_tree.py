"""A profile in the terminal."""

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from runcast.trace.describing import describe_options
from runcast.trace.summary import Summary, trace_of
from runcast.views import profile_figures as figures
from runcast.views.terminal.console import as_text, plain, table

_WIDE_COLUMNS = 110


def profile_view(summary: Summary, depth: int | None = None, top: int | None = None) -> list[RenderableType]:
    depth, top = figures.DEFAULT_DEPTH if depth is None else depth, top or figures.DEFAULT_TOP
    wide = Console().width >= _WIDE_COLUMNS
    totals = Table.grid(padding=(0, 2))
    for justify in ("left", "right"):
        totals.add_column(justify=justify, no_wrap=True)
    for name, value, detail in figures.headline(summary):
        totals.add_row(name, Text(value, "bold"), Text(plain(detail), "dim"))

    def section(title: str, rows: figures.Rows) -> list[RenderableType]:
        columns = figures.columns_of(summary, wide=wide, of_modules=title == "Module")
        result = table(title, *columns)
        for column in result.columns[1:]:
            column.no_wrap = True
        for name, row in rows:
            result.add_row(
                Text(plain(name), no_wrap=True, overflow="ellipsis"), *(show(row) for show in columns.values())
            )
        return ["", result] if rows else []

    title = Text.assemble((plain(summary.name), "bold"), ": ", describe_options(trace_of(summary)))
    notes: list[RenderableType] = [Text(plain(f"Note: {note}"), "yellow") for note in figures.notes_of(summary)]
    return [
        *(title, "", totals),
        *section("Phase", figures.phase_rows(summary)),
        *section("Module", figures.module_rows(summary, depth, top)),
        *section("Operator", figures.operator_rows(summary, top)),
        *[""] * bool(notes),
        *notes,
    ]


def profile_text(summary: Summary, depth: int | None = None, top: int | None = None) -> str:
    return as_text(profile_view(summary, depth, top))
