"""The report of a profile."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.trace.describing import describe_options
from runcast.trace.summary import Figures, Summary, trace_of
from runcast.views import profile_figures as figures
from runcast.views.notes import sorted_notes
from runcast.views.report import Cells, Chart, Column, Later, Report, Table, table

_DEPTH, _TOP = 4, 8
_PAGE_DEPTH, _PAGE_TOP = 6, 20


def profile_report(
    summary: Summary, depth: int | None = None, top: int | None = None, *, for_page: bool = False
) -> Report:
    """`depth` limits the levels of modules, and `top` the rows under each. A page has room for more by default."""
    default_depth, default_top = (_PAGE_DEPTH, _PAGE_TOP) if for_page else (_DEPTH, _TOP)
    tables = _tables(summary, default_depth if depth is None else depth, top or default_top)
    notes = sorted_notes(figures.notes_of(summary))
    return Report(
        title=summary.name,
        subtitle=describe_options(trace_of(summary)),
        verdict=figures.verdict(summary),
        figures=[replace(figure, is_detail=True) for figure in figures.headline(summary)],
        sections=[Later(lambda: _charts(summary), page_only=True), *tables],
        notes=notes.key,
        detail_notes=notes.details,
        document=lambda: figures.profile_document(summary, depth, top),
    )


def _charts(summary: Summary) -> Iterator[Chart]:
    from runcast.views.charts.profile import profile_charts

    return profile_charts(summary)


def _tables(summary: Summary, depth: int, top: int) -> Iterator[Table]:
    groups = {
        "Module": figures.module_rows(summary, depth, top),
        "Phase": figures.phase_rows(summary),
        "Operator": figures.operator_rows(summary, top),
    }
    for header, rows in groups.items():
        if rows:
            cells = _cells(summary, of_modules=header == "Module")
            texts = ([name, *(cell(row) for cell in cells.values())] for name, row in rows)
            columns = [Column(header, tree=True), *cells]
            yield table(columns, texts, title=f"By {header.lower()}", terse=True, is_detail=header != "Module")


def _cells(summary: Summary, *, of_modules: bool) -> Cells[Figures]:
    """In a narrow terminal, a measured profile gives up counts for times."""
    weight, timed, whole = figures.weight_of(summary), figures.is_timed(summary), summary.modules[""]
    backward = timed and of_modules and whole.backward_seconds is not None
    cells: Cells[Figures] = {}

    def add(
        header: str, value: Callable[[Figures], float | None], show: Callable[[float], str], wide_only: bool = False
    ) -> None:
        column = Column(header, numeric=True, unbroken=True, wide_only=wide_only)
        cells[column] = lambda row: show(number) if (number := value(row)) else "-"

    if of_modules:
        add("Params", lambda row: row.params, format_count, wide_only=backward)
        if whole.active_params != whole.params:
            add("Active", lambda row: row.active_params, format_count, wide_only=True)
    else:
        add("Calls", lambda row: row.calls, "{:,}".format)
    add("MACs", lambda row: row.macs, format_count)
    if whole.recomputed_macs:
        add("Recomputed", lambda row: row.recomputed_macs, format_count, wide_only=True)
    add("FLOPs", lambda row: row.flops, format_count, wide_only=timed)
    if timed:
        add("Time", lambda row: row.seconds, format_seconds)
    add("Share", weight, lambda part: f"{part / weight(whole):.1%}".replace("100.0", "100"))
    if backward:
        add("Backward", lambda row: row.backward_seconds, format_seconds)
    if timed:
        add("FLOP/s", lambda row: row.flops / row.seconds if row.seconds else None, format_count)
    add("Moved", lambda row: row.bytes_moved, format_bytes, wide_only=timed)
    add("Memory", lambda row: row.memory_bytes, format_bytes)
    return cells
