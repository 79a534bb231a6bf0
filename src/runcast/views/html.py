"""Any report as HTML: a file that needs no network, or a notebook's output. The templates escape all text."""

from functools import cache
from typing import Any

import plotly.io
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from runcast.views.report import Report, Table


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
    result.filters["plot_json"] = plotly.io.json.to_json_plotly
    result.globals["plotly_script"] = lambda: Markup(get_plotlyjs())
    return result


def html_file(report: Report) -> str:
    return _render("report.html", report=report, sections=report.all_sections())


def notebook_html(report: Report) -> str:
    """Tables alone: they keep a notebook small, take its theme, and show where scripts are not allowed."""
    return _render("notebook.html", report=report, tables=[each for each in report.sections if isinstance(each, Table)])


def _render(template: str, **values: Any) -> str:
    return environment().get_template(template).render(**values)
