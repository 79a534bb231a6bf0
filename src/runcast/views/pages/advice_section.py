"""Advice as a card of a page."""

from collections.abc import Callable

from markupsafe import Markup

from runcast.jobs.planning.advice import Advice, Suggestion
from runcast.views.pages import html
from runcast.views.terminal.advice_view import advice_columns, advice_notes, advice_title


def advice_section(advice: Advice, address: Callable[[Suggestion], str] | None = None) -> html.Section:
    """With `address`, each change links to its own prediction."""

    def title(change: Suggestion) -> str:
        return Markup('<a href="{}">{}</a>').format(address(change), change.title) if address else change.title

    body = Markup()
    if advice.changes:
        columns = advice_columns(advice)
        rows = [[title(each), *(cell(each) for cell in columns.values()), each.flags] for each in advice.changes]
        body = html.table(["Suggestion", *columns, "Flags"], rows)
    return html.Section(advice_title(advice), body, " ".join(advice_notes(advice, "")))
