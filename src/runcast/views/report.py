"""A report: all that is shown of an answer, as data. The terminal, a page and JSON are each a rendering of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Plot = dict[str, Any]  # the `data` and `layout` of a plotly figure
Style = Literal["", "good", "bad", "code", "badge"]


@dataclass(frozen=True, slots=True)
class Span:
    """Text that is marked, or that a page turns into a link."""

    text: str
    link: str = ""
    style: Style = ""


@dataclass(frozen=True, slots=True)
class Figure:
    """One of the few numbers that head a report."""

    name: str
    value: str
    detail: str = ""
    is_repeated: bool = False  # a table or the verdict has it too, so the terminal leaves it out
    is_detail: bool = False  # the terminal has it only with --verbose


@dataclass(frozen=True, slots=True)
class Column:
    header: str
    numeric: bool = False
    unbroken: bool = False  # its cells are never wrapped
    tree: bool = False  # its cells are indented names, which a terminal may cut short
    wide_only: bool = False  # a narrow terminal leaves it out
    splits: bool = False  # a terminal begins another table here, and repeats the first column
    is_detail: bool = False  # the terminal has it only with --verbose
    has_messages: bool = False  # its cells are sentences, which may name options

    @staticmethod
    def of(header: "str | Column") -> "Column":
        """A header that starts with ">" is short for a numeric column, which is aligned to the right."""
        if isinstance(header, Column):
            return header
        return Column(header.removeprefix(">"), numeric=header.startswith(">"))


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The rows of a long table that a terminal has room for, and a note about the others. --verbose has all."""

    rows: Sequence[int]
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class _Card:
    """What every section has. On a page, each is a card."""

    title: str = ""
    caption: str = ""
    notes: Sequence[str] = ()
    links: Sequence[Span] = ()  # only a page has these
    half_width: bool = False
    terse: bool = False  # it speaks for itself, so the terminal leaves out its title and caption
    is_detail: bool = False  # the terminal has it only with --verbose, and a page has it below the answer


@dataclass(frozen=True, kw_only=True)
class Table(_Card):
    """With no columns, each row is the name and the value of a fact."""

    columns: Sequence[Column] = ()
    rows: Sequence[Sequence[str | Span]] = ()
    excerpt: Excerpt | None = None
    in_words: Sequence[str] = ()  # a sentence for each row, which a terminal prints in its place unless --verbose
    folded: bool = False  # a page shows its title, which opens it
    kind: Literal["table"] = "table"


@dataclass(frozen=True, kw_only=True)
class Chart(_Card):
    plot: Plot
    legend: Mapping[str, str] | None = None  # colours by name, for names too long for plotly's own legend
    kind: Literal["chart"] = "chart"


@dataclass(frozen=True, kw_only=True)
class Code(_Card):
    """Text to paste, so no view breaks its lines."""

    text: str
    kind: Literal["code"] = "code"


@dataclass(frozen=True, kw_only=True)
class Text(_Card):
    lines: Sequence[str | Span]
    kind: Literal["text"] = "text"


Section = Table | Chart | Code | Text


@dataclass(frozen=True, slots=True)
class Later:
    """Sections that take a while to make, and are made only by a view that shows them.

    The terminal prints all that stands before them first, so that the answer does not wait for them, and
    never makes those that are `page_only`, as charts are.
    """

    make: Callable[[], Iterable[Section]]
    page_only: bool = False
    is_detail: bool = False  # so are all of its sections, and the terminal makes them only with --verbose


@dataclass(frozen=True, kw_only=True)
class Report:
    """It is shown in this order: the verdict, one table, what to do next, the notes, and then every detail."""

    title: str = ""
    subtitle: str = ""
    verdict: str = ""  # the answer in one sentence: does it fit, how long, how much, how sure
    figures: Sequence[Figure] = ()
    sections: Sequence[Section | Later] = ()
    next_steps: Sequence[str] = ()  # what the user can do now, a sentence each
    notes: Sequence[str] = ()  # those that could change a decision
    detail_notes: Sequence[str] = ()  # all others, which the terminal has only with --verbose
    document: Callable[[], Any] = dict  # makes what --json prints
    failure: str = ""  # why the answer is no, as when no plan meets the limits
    unchecked: str = ""  # why it is unknown whether the answer meets its limits
    refusal: str = ""  # why there is no answer at all; then only the document is filled in

    def all_sections(self) -> list[Section]:
        """Makes those that were left for later."""
        sections: list[Section] = []
        for section in self.sections:
            if isinstance(section, Later):
                sections.extend(section.make())
            else:
                sections.append(section)
        return sections

    def to_dict(self) -> dict[str, Any]:
        """The whole report as JSON data, with nothing left to make."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "figures": [asdict(figure) for figure in self.figures],
            "sections": [asdict(section) for section in self.all_sections()],
            "document": self.document(),
        }

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Report":
        from pydantic import TypeAdapter

        made = {
            "figures": [Figure(**figure) for figure in data["figures"]],
            "sections": TypeAdapter(list[Section]).validate_python(data["sections"]),
            "document": lambda: data["document"],
        }
        return Report(**{**data, **made})


# What each column shows of an item, by its header.
Cells = dict[str | Column, Callable[[T], str | Span]]


def table(headers: Iterable[str | Column], rows: Iterable[Iterable[str | Span]], **card: Any) -> Table:
    """`card` takes the other fields of a `Table`, such as its title."""
    return Table(columns=[Column.of(header) for header in headers], rows=[list(row) for row in rows], **card)


def table_of(items: Iterable[T], cells: Cells[T], **card: Any) -> Table:
    """A table with a row for each item."""
    return table(cells, ([cell(item) for cell in cells.values()] for item in items), **card)
