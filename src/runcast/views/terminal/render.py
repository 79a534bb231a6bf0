"""Any report in the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence

import rich.table
import rich.text
from rich.console import Console, RenderableType
from rich.segment import Segment, Segments

from runcast.views.report import Chart, Code, Column, Figure, Later, Report, Section, Span, Table, Text
from runcast.views.terminal import console
from runcast.views.terminal.console import plain

_WIDE_COLUMNS = 110
_FACT_NAME_COLUMNS = 26
_STYLES = {"good": "bold green", "bad": "bold red"}

Block = list[RenderableType]  # printed with no empty line inside it


def print_report(report: Report, *, as_json: bool = False) -> None:
    if as_json:
        console.show_json(report.document())
        return
    console.show(*_spaced(_prompt_blocks(report)))
    sys.stdout.flush()
    for block in _later_blocks(report):
        console.show("", *block)


def report_text(report: Report) -> str:
    """What `print_report` would print, without colour, for a `__str__`."""
    return console.as_text(_spaced([*_prompt_blocks(report), *_later_blocks(report)]))


def _spaced(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for number, block in enumerate(blocks):
        if number:
            yield ""
        yield from block


def _prompt_blocks(report: Report) -> Iterator[Block]:
    """All that is ready at once."""
    if report.title:
        yield [_bold(f"{report.title}: {report.subtitle}" if report.subtitle else report.title)]
    if report.verdict:
        yield [report.verdict]
    if figures := [figure for figure in report.figures if not figure.is_repeated]:
        yield [_figures(figures)]
    for section in report.sections:
        if not isinstance(section, Later):
            yield from _section_blocks(section)
    excerpts = [each.excerpt for each in report.sections if isinstance(each, Table) and each.excerpt]
    if notes := [*(each.note for each in excerpts if each.note), *report.notes]:
        yield [_bullets(notes)]


def _later_blocks(report: Report) -> Iterator[Block]:
    for later in report.sections:
        if isinstance(later, Later) and not later.page_only:
            for section in later.make():
                yield from _section_blocks(section)


def _section_blocks(section: Section) -> Iterator[Block]:
    if isinstance(section, Chart):
        return
    heading: Block = []
    if section.title and not section.terse:
        heading.append(_bold(section.title))
    if section.caption and not section.terse:
        heading.append(section.caption)
    if isinstance(section, Code):
        yield [*heading, Segments([Segment(f"{plain(line)}\n") for line in section.text.splitlines()])]
    elif isinstance(section, Text):
        yield [*heading, *map(_styled, section.lines)]
    else:
        yield from _table_blocks(section, heading)
    if section.notes:
        yield [_bullets(section.notes)]


def _table_blocks(table: Table, heading: Block) -> Iterator[Block]:
    excerpt = table.excerpt
    rows = table.rows if excerpt is None else [table.rows[number] for number in excerpt.rows]
    if rows and not table.columns:
        yield [_facts(table.title, rows)]
    elif rows:
        for numbers in _column_groups(table.columns):
            columns = [table.columns[number] for number in numbers]
            yield [*heading, _grid(columns, [[row[number] for number in numbers] for row in rows])]
            heading = []
    elif heading and excerpt is None:
        yield heading


def _column_groups(columns: Sequence[Column]) -> list[list[int]]:
    """The columns of each table that a wide one is printed as."""
    is_narrow = any(column.wide_only for column in columns) and Console().width < _WIDE_COLUMNS
    groups: list[list[int]] = [[]]
    for number, column in enumerate(columns):
        if column.splits:
            groups.append([0])
        if not (is_narrow and column.wide_only):
            groups[-1].append(number)
    return groups


def _grid(columns: Sequence[Column], rows: Iterable[Sequence[str | Span]]) -> rich.table.Table:
    grid = console.table()
    for column in columns:
        grid.add_column(
            plain(column.header),
            justify="right" if column.numeric else "left",
            overflow="fold",
            no_wrap=column.unbroken,
        )
    for row in rows:
        cells = [_styled(cell) for cell in row]
        for column, cell in zip(columns, cells, strict=True):
            if column.tree:
                cell.no_wrap, cell.overflow = True, "ellipsis"
        grid.add_row(*cells)
    return grid


def _facts(title: str, rows: Iterable[Sequence[str | Span]]) -> rich.table.Table:
    grid = _grid([Column(title), Column("")], rows)
    grid.columns[0].min_width = _FACT_NAME_COLUMNS
    return grid


def _figures(figures: Sequence[Figure]) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(justify="right", no_wrap=True)
    for figure in figures:
        grid.add_row(plain(figure.name), _bold(figure.value), rich.text.Text(plain(figure.detail), "dim"))
    return grid


def _bullets(lines: Sequence[str]) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column()
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row("-", plain(line))
    return grid


def _bold(text: str) -> rich.text.Text:
    return rich.text.Text(plain(text), "bold")


def _styled(text: str | Span) -> rich.text.Text:
    if isinstance(text, str):
        return rich.text.Text(plain(text))
    return rich.text.Text(plain(text.text), _STYLES.get(text.style, ""))
