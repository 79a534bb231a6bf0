"""The one reader of delimited tables, as people and spreadsheets save them, and the one writer."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_lines
from runcast.base.files.writing import StrPath

# Rows are streamed, so only a line and the text above the table have limits.
MAX_LINE_CHARACTERS = 128 * 1024
MAX_TITLE_LINES = 50

_COMMENT = re.compile(r"#(?!(DIV/0|VALUE|REF|NUM|NULL)!|N/A|NAME\?)")  # a spreadsheet's errors are cells
_SEPARATORS = ("\t", ";", ",", "|")
_SPACES = re.compile(r"[\s'\u2019]")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, slots=True)
class Row:
    path: StrPath
    line: int
    separator: str
    cells: Mapping[str, str]

    def error(self, problem: str) -> RuncastError:
        return RuncastError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        """Gives a cell's text, which is empty if the cell or the column is absent."""
        return self.cells.get(column, "")

    def number(self, column: str) -> float:
        try:
            return parse_number(self.text(column), self.separator)
        except RuncastError as error:
            raise self.error(f"{column}: {error}") from None


def parse_number(text: str, separator: str = ",") -> float:
    """Takes a decimal point or comma, and digit groups. `separator` is that of the table the cell is from."""
    digits = text
    if not _PLAIN_NUMBER.fullmatch(digits) or separator == ";":
        digits = _SPACES.sub("", text).replace("\u2212", "-")
        # Semicolons mark a locale with decimal commas, where a point may group thousands.
        ambiguous_mark = "." if separator == ";" else ","
        if digits.count(ambiguous_mark) == 1 and _GROUPED[ambiguous_mark].fullmatch(digits):
            whole, decimal = digits.replace(ambiguous_mark, ""), digits.replace(",", ".")
            raise RuncastError(
                f'"{text}" could mean {whole} or {decimal}. Write {whole}, or {digits}0 for the decimal.'
            )
        marks = [character for character in digits if character in ".,"]
        if len(marks) > 1:
            whole, point, fraction = digits.rpartition(marks[-1]) if marks[0] != marks[-1] else (digits, "", "")
            if _GROUPED[marks[0]].fullmatch(whole):
                digits = whole.replace(marks[0], "") + point + fraction
        digits = digits.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(digits) or not math.isfinite(number := float(digits)):
        raise RuncastError(f'"{text[:80]}" is not a number.' if text else "the cell is empty, but needs a number.")
    return number


def column_name(header: str) -> str:
    """A header such as "Price per hour" names the column price_per_hour."""
    return re.sub(r"\W+", "_", header.casefold()).strip("_")


def read_table(
    path: StrPath, required: Sequence[str], *, aliases: Mapping[str, str] | None = None, any_of: Sequence[str] = ()
) -> Iterator[Row]:
    """The rows under the first line that names all the required columns, and one of `any_of` if that lists any.

    `aliases` maps other names to ours.
    """

    def columns(cells: Sequence[str]) -> list[str]:
        return [(aliases or {}).get(name, name) for name in map(column_name, cells)]

    def is_header(cells: Sequence[str]) -> bool:
        names = set(columns(cells))
        return names.issuperset(required) and not (any_of and names.isdisjoint(any_of))

    listed = [*required, *(f"{name} or the like" for name in any_of[:1])]
    wanted = f"a header with the {'columns' if len(listed) > 1 else 'column'} {', '.join(listed)}"
    separator, records = _records(path, is_header, wanted)
    line, header = next(records)
    names = columns(header)
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise RuncastError(f"{path}, line {line}: the column {repeated[0]} appears twice. Remove one.")
    for line, cells in records:
        # Joined files repeat the header.
        may_be_header = not cells[0][:1].isdigit() or names[0][:1].isdigit()
        if not (may_be_header and columns(cells[:1]) == names[:1] and columns(cells) == names):
            yield _row(path, line, separator, names, cells)


def read_headerless(path: StrPath, columns: Sequence[str], is_data: Callable[[Sequence[str]], bool]) -> Iterator[Row]:
    """The rows from the first one that `is_data` accepts. A title or a header above it is passed over."""
    separator, records = _records(path, is_data, f"a row of {', '.join(columns)}")
    for line, cells in records:
        yield _row(path, line, separator, columns, cells)


def _row(path: StrPath, line: int, separator: str, names: Sequence[str], cells: Sequence[str]) -> Row:
    row = Row(path, line, separator, dict(zip(names, cells, strict=False)))
    if any(cells[len(names) :]) or (separator == "," and row.text("")[:1].isdigit() and names[0]):
        raise row.error(f'more cells than columns. Put quotes round any value that holds a "{separator}".')
    return row


def _records(
    path: StrPath, is_start: Callable[[Sequence[str]], bool], wanted: str
) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    lines = read_lines(path, MAX_LINE_CHARACTERS)
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES + 1), 1):
        if line.startswith("PK\x03\x04"):
            raise RuncastError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        for separator in [mark for mark in _SEPARATORS if mark in line] or [","]:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if is_start(cells):
                return separator, _split(path, chain([line], lines), separator, number)
    raise RuncastError(f"{path}: expected {wanted}, and found none in the first {MAX_TITLE_LINES} lines.")


def _split(path: StrPath, lines: Iterable[str], separator: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = first_line
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells) and not _COMMENT.match(cells[0]):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise RuncastError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def write_table(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(file, lineterminator="\r\n")  # with both characters here, a cell that holds either is quoted
    for row in chain([header], rows):
        writer.writerow([f"'{cell}" if _is_formula(cell) else cell for cell in row])


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS)
