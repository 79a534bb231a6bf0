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


def print_report(report: Report, *, as_json: bool = False, verbose: bool = False) -> None:
    if as_json:
        console.show_json(report.document())
        return
    for number, block in enumerate(_blocks(report, verbose)):
        console.show(*([""] if number else []), *block)
        sys.stdout.flush()  # the next block may take a while to make


def report_text(report: Report, *, verbose: bool = True) -> str:
    """What `print_report` would print, without colour. It is whole by default, since a `__str__` takes no options."""
    return console.as_text(_spaced(_blocks(report, verbose)))


def _spaced(blocks: Iterable[Block]) -> Iterator[RenderableType]:
    for number, block in enumerate(blocks):
        if number:
            yield ""
        yield from block


def _blocks(report: Report, verbose: bool) -> Iterator[Block]:
    """The answer, its table, what to do next, the notes and then the details. Each is made when it is asked for."""
    if opening := _opening(report):
        yield opening
    if figures := [each for each in report.figures if not each.is_repeated and (verbose or not each.is_detail)]:
        yield [_figures(figures)]
    details: list[Section | Later] = []
    for section in _sections(report.sections, details):
        yield from _section_blocks(section, verbose)
    if report.next_steps:
        yield list(report.next_steps)
    notes: Block = [_bullets(report.notes)] if report.notes else []
    if not verbose and (details or _has_details(report)):
        notes.append(rich.text.Text("Add --verbose for the details.", "dim"))
    if notes:
        yield notes
    if verbose:
        for detail in details:
            for section in detail.make() if isinstance(detail, Later) else [detail]:
                yield from _section_blocks(section, verbose)
        if report.detail_notes:
            yield [_bullets(report.detail_notes)]


def _opening(report: Report) -> Block:
    heading = ": ".join(filter(None, (report.title, report.subtitle)))
    if not report.verdict:
        return [_bold(heading)] if heading else []
    return [_bold(report.verdict), *([rich.text.Text(plain(heading), "dim")] if heading else [])]


def _sections(sections: Iterable[Section | Later], details: list[Section | Later]) -> Iterator[Section]:
    """Those that a terminal always prints. Details are added to `details`, and are not made."""
    for section in sections:
        if isinstance(section, Chart) or (isinstance(section, Later) and section.page_only):
            continue
        if section.is_detail:
            details.append(section)
        elif isinstance(section, Later):
            yield from _sections(section.make(), details)
        else:
            yield section


def _has_details(report: Report) -> bool:
    columns = [column for each in report.sections if isinstance(each, Table) for column in each.columns]
    marked: list[Column | Figure] = [*columns, *report.figures]
    return bool(report.detail_notes) or any(each.is_detail for each in marked)


def _section_blocks(section: Section, verbose: bool) -> Iterator[Block]:
    if isinstance(section, Chart):
        return
    heading: Block = []
    if section.title and not section.terse:
        heading.append(_bold(section.title))
    if section.caption and not section.terse:
        heading.append(section.caption)
    if isinstance(section, Code):
        blocks = [[*heading, Segments([Segment(f"{plain(line)}\n") for line in section.text.splitlines()])]]
    elif isinstance(section, Text):
        blocks = [[*heading, *map(_styled, section.lines)]]
    else:
        blocks = list(_table_blocks(section, heading, verbose))
    if section.notes:
        blocks = blocks or [[]]
        blocks[-1].extend(map(plain, section.notes))
    yield from filter(None, blocks)


def _table_blocks(table: Table, heading: Block, verbose: bool) -> Iterator[Block]:
    excerpt = None if verbose else table.excerpt
    rows = table.rows if excerpt is None else [table.rows[number] for number in excerpt.rows]
    remark: Block = [rich.text.Text(plain(excerpt.note), "dim")] if excerpt and excerpt.note else []
    if table.in_words and not verbose:
        yield [*heading, _bullets(table.in_words)]
    elif rows and not table.columns:
        yield [_facts(table.title, rows), *remark]
    elif rows:
        for numbers in _column_groups(table.columns, verbose):
            columns = [table.columns[number] for number in numbers]
            yield [*heading, _grid(columns, [[row[number] for number in numbers] for row in rows]), *remark]
            heading, remark = [], []
    else:
        yield heading if excerpt is None else remark


def _column_groups(columns: Sequence[Column], verbose: bool) -> list[list[int]]:
    """The columns of each table that a wide one is printed as."""
    is_narrow = any(column.wide_only for column in columns) and Console().width < _WIDE_COLUMNS
    groups: list[list[int]] = [[]]
    for number, column in enumerate(columns):
        if column.is_detail and not verbose:
            continue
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
