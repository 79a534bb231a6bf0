"""Messages name options as Python's keywords. A command shows them as its own flags."""

import re
from collections.abc import Mapping
from dataclasses import replace

from runcast.views.report import Later, Report, Section, Table

Flags = Mapping[str, str]  # by keyword, such as {"max_job_seconds": "--deadline"}

# A word of its own: no part of a path, a flag or a quotation.
_WORD = r"(?<![\w./\\\"'`=-])(?P<name>[a-z][a-z0-9_]*)"
_WORD_END = r"(?![\w/\\\"'`=(-]|\.\w)"
# Where a word is an option, and not plain English: "max_num_seqs", "tp=3", "Set dp to 2" and 'needs mode "train"'.
_WITH_UNDERSCORE = re.compile(rf"(?=[a-z0-9]+_){_WORD}{_WORD_END}")
_WITH_NUMBER = re.compile(rf"(?<!\(){_WORD}=(?P<value>\d+)")
_WITH_CHOICE = re.compile(rf'(?P<verb>needs|Use|Pass|such as) {_WORD} "(?P<value>[\w-]+)"')
_ORDER = re.compile(r"\b(?P<verb>Set|Give|Leave|Raise|Pass|Make) (?P<names>[a-z]+(?: (?:or|and) [a-z]+)?)=?(?![\w-])")
_SUBJECT = re.compile(rf"^{_WORD}(?= (?:must|needs|cannot be) )")
_QUOTED_EXCEPTION = re.compile(r"\w(?:Error|Exception): ")
_OF_A_SCRIPT = ("total_steps",)  # scripts have variables of this name, which notes quote


def with_flags(message: str, flags: Flags) -> str:
    """What follows the name of an exception is someone else's text, and stays as it is."""
    quoted = _QUOTED_EXCEPTION.search(message)
    own, rest = (message[: quoted.start()], message[quoted.start() :]) if quoted else (message, "")

    def flag(match: re.Match[str]) -> str:
        if match["name"] not in flags or match["name"] in _OF_A_SCRIPT:
            return match[0]
        parts = match.groupdict()
        return " ".join(filter(None, [parts.get("verb"), flags[match["name"]], parts.get("value")]))

    def order(match: re.Match[str]) -> str:
        words = match["names"].split()
        if words[0] not in flags:
            return match[0]
        return " ".join([match["verb"], *(flags.get(word, word) for word in words)])

    for pattern in (_WITH_NUMBER, _WITH_CHOICE, _WITH_UNDERSCORE, _SUBJECT):
        own = pattern.sub(flag, own)
    return _ORDER.sub(order, own) + rest


def report_with_flags(report: Report, flags: Flags) -> Report:
    """Its JSON document keeps the keywords, as Python has them."""
    return replace(
        report,
        sections=[_section_with_flags(section, flags) for section in report.sections],
        notes=[with_flags(note, flags) for note in report.notes],
        detail_notes=[with_flags(note, flags) for note in report.detail_notes],
    )


def _section_with_flags(section: Section | Later, flags: Flags) -> Section | Later:
    if not isinstance(section, Table) or not any(column.has_messages for column in section.columns):
        return section
    rows = [
        [
            with_flags(cell, flags) if column.has_messages and isinstance(cell, str) else cell
            for column, cell in zip(section.columns, row, strict=True)
        ]
        for row in section.rows
    ]
    return replace(section, rows=rows)
