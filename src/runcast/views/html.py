"""Any report as HTML: a file that needs no network, or a notebook's output. The templates escape all text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import plotly.io
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from runcast.views.charts.points import points_table
from runcast.views.report import Chart, Figure, Later, Report, Section, Table


@dataclass(frozen=True, slots=True)
class Outline:
    """A report's parts in the order of a page. The next steps and the notes come between the answer and the details."""

    figures: Sequence[Figure]
    answer: Sequence[Section]  # its one table first, and then what to do, such as a command
    details: Sequence[Section]  # with the charts

    @property
    def has_charts(self) -> bool:
        return any(isinstance(section, Chart) for section in self.details)


def made_sections(report: Report) -> list[Section]:
    """Makes those that were left for later. What only a page has is a detail, and so is every chart."""
    sections: list[Section] = []
    for section in report.sections:
        if isinstance(section, Later):
            is_detail = section.is_detail or section.page_only
            sections += [replace(each, is_detail=is_detail or each.is_detail) for each in section.make()]
        else:
            sections.append(section)
    return [
        replace(section, is_detail=True) if isinstance(section, Chart) else section
        for section in sections
        if not isinstance(section, Chart) or section.plot["data"]
    ]


def outline_of(report: Report) -> Outline:
    sections = made_sections(report)
    return Outline(
        figures=[figure for figure in report.figures if not (figure.is_repeated and report.verdict)],
        answer=[section for section in sections if not section.is_detail],
        details=[section for section in sections if section.is_detail],
    )


@cache
def environment() -> Environment:
    """The templates in views/templates. For a folder of your own, use `environment().overlay(loader=...)`."""
    result = Environment(
        loader=PackageLoader("runcast.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result.filters |= {"plot_json": plotly.io.json.to_json_plotly, "with_code": _with_code, "points": points_table}
    result.globals["plotly_script"] = lambda: Markup(get_plotlyjs())
    return result


def _with_code(text: str) -> Markup:
    """What a sentence has in backticks is shown as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def html_file(report: Report) -> str:
    return _render("report.html", report=report, outline=outline_of(report))


def notebook_html(report: Report) -> str:
    """Tables alone: they keep a notebook small, take its theme, and show where scripts are not allowed."""
    return _render("notebook.html", report=report, tables=[each for each in report.sections if isinstance(each, Table)])


def _render(template: str, **values: Any) -> str:
    return environment().get_template(template).render(**values)
