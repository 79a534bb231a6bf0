"""Messages and reports in the words of a form: its labels take the place of flags and Python keywords."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from runcast.views.option_names import with_flags
from runcast.views.report import Chart, Report, Section, Span, Table, Text
from runcast.web.question_forms import FORMS
from runcast.web.web_forms import Field

# Quotes hold the visitor's own text, and backticks a command to type, unless they hold a bare flag.
_KEPT = r'"[^"]*"|`(?!--)[^`]*`'
_FLAG = r"(?<![\w/-])--[a-z][a-z0-9-]*"
_ABBREVIATION = r"(?<![\w./:-])(?:seq|[tpdec]p)(?![\w/-])"
# What a page has in place of something that only the command line has.
_ON_A_PAGE = {
    r"--json( and --html)?": "this answer's JSON",
    r"`runcast plan MODEL [^`]*`": "Filling in --model",
    r"`runcast predict --engine llama\.cpp`": 'the page "My machine"',
    r"Leave out --engine": 'Use the page "Run"',
    r"(,| or) a file of requests": "",
}


@cache
def _flags_by_keyword() -> dict[str, str]:
    """Of all the forms, so that an option is also recognised where a form lacks it."""
    fields = (field for form in FORMS.values() for field in form.fields())
    return {field.name: field.as_flag for field in fields if field.name not in ("on", "model", "config")}


class Labels:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._titles = {field.as_flag: field.title for field in fields}
        self._titles |= {f"--no-{flag[2:]}": f'{title} "no"' for flag, title in self._titles.items()}

    def message(self, text: str) -> str:
        """A way out that the form has no field for is left out, since the visitor cannot take it.

        The first sentence states the fact. Unless it speaks of flags, it stays, with any such option in plain words.
        """
        for pattern, words in _ON_A_PAGE.items():
            text = _replaced(pattern, words, text)
        kept = []
        for number, sentence in enumerate(_sentences(re.sub(r"`(--[^`]*)`", r"\1", text))):
            flagged = with_flags(sentence, _flags_by_keyword())
            if self._has_every_flag(flagged if number else sentence):
                kept.append(re.sub(f"{_KEPT}|{_FLAG}|{_ABBREVIATION}", self._label, flagged))
        return re.sub(r";$", ".", "".join(kept).rstrip())

    def messages(self, texts: Iterable[str]) -> list[str]:
        return [text for text in map(self.message, texts) if text]

    def report(self, report: Report) -> Report:
        """Text to paste keeps its flags."""
        return replace(
            report,
            verdict=self.message(report.verdict),
            sections=[self._section(section) for section in report.all_sections()],
            next_steps=self.messages(report.next_steps),
            notes=self.messages(report.notes),
            detail_notes=self.messages(report.detail_notes),
        )

    def _section(self, section: Section) -> Section:
        if isinstance(section, Table):
            worded = [at for at, column in enumerate(section.columns) if column.has_messages]
            rows = [[self._cell(cell, at in worded) for at, cell in enumerate(row)] for row in section.rows]
            section = replace(section, rows=rows)
        elif isinstance(section, Text):
            lines = (self.message(line) if isinstance(line, str) else line for line in section.lines)
            section = replace(section, lines=list(filter(None, lines)))
        title = section.title if isinstance(section, Chart) else self.message(section.title)
        return replace(section, title=title, caption=self.message(section.caption), notes=self.messages(section.notes))

    def _cell(self, cell: str | Span, is_message: bool) -> str | Span:
        """Flags to add become fields to set, and a message is relabelled. Any other cell is a name or a figure."""
        if isinstance(cell, Span):
            return cell
        if cell.startswith("--"):
            settings = (setting.partition(" ") for setting in re.split(r"\s+(?=--)", cell))
            return ", ".join(f"{self._titles.get(flag, flag)}: {value}" for flag, _, value in settings)
        return self.message(cell) if is_message else cell

    def _has_every_flag(self, sentence: str) -> bool:
        return all(flag in self._titles for flag in re.findall(_FLAG, re.sub(_KEPT, "", sentence)))

    def _label(self, match: re.Match[str]) -> str:
        word = match[0]
        if word.startswith("--"):
            return self._titles.get(word) or word.removeprefix("--").replace("-", " ")
        return self._titles.get(f"--{word}", word)


def _replaced(pattern: str, words: str, text: str) -> str:
    return re.sub(f"(?P<found>{pattern})|{_KEPT}", lambda match: words if match["found"] else match[0], text)


def _sentences(text: str) -> list[str]:
    """Each with the space after it. A semicolon ends one too."""
    return re.findall(rf"(?>{_KEPT}|.)+?(?:[.?;]\s+|$)", text, re.DOTALL)
