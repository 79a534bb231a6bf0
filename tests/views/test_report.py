"""Any report reads the same in every view."""

import json

import pytest

from runcast.views.charts.plots import plot
from runcast.views.html import html_file
from runcast.views.report import Chart, Code, Column, Excerpt, Figure, Later, Report, Span, Text, table
from runcast.views.terminal.render import print_report, report_text

HOSTILE = "<img src=x>[red]\x1b"


def everything(text):
    """A report with that text in each place that can hold one."""
    card = {"title": text, "caption": text, "notes": [text], "links": [Span(text, "/")]}
    return Report(
        title=text,
        subtitle=text,
        verdict=text,
        figures=[Figure(text, text, text)],
        sections=[
            table([text, ">Time"], [[text, Span(text, style="bad")]], excerpt=Excerpt([0], text), **card),
            Code(text=text, **card),
            Later(lambda: [Text(lines=[text], **card)]),
            Later(lambda: [Chart(plot=plot([{"x": [1], "y": [2]}]), legend={text: "red"}, **card)], page_only=True),
        ],
        notes=[text],
        document=lambda: {"name": text},
    )


def test_a_report_sent_as_json_gives_the_same_page_and_document():
    report = everything("some text")
    received = Report.from_dict(json.loads(json.dumps(report.to_dict())))
    assert html_file(received) == html_file(report)
    assert received.document() == {"name": "some text"}


def test_users_text_stays_text_wherever_it_is():
    page, terminal = html_file(everything(HOSTILE)), report_text(everything(HOSTILE))
    assert ("<img src=x>" in page, "&lt;img src=x&gt;" in page) == (False, True)
    assert ("\x1b" in terminal, "<img src=x>[red]\\x1b" in terminal) == (False, True)


def test_the_terminal_makes_no_chart_and_no_document_and_json_no_section(capsys):
    def fail():
        pytest.fail("it was made")

    print_report(Report(title="net", sections=[Later(fail, page_only=True)], document=fail))
    print_report(Report(sections=[Later(fail)], document=lambda: [1]), as_json=True)
    assert capsys.readouterr().out.split() == ["net", "[", "1", "]"]


def test_the_answer_is_printed_before_slow_sections_are_made(capsys):
    def advice():
        assert "the answer" in capsys.readouterr().out
        return [Text(lines=["the advice"])]

    print_report(Report(sections=[Later(advice)], verdict="the answer"))
    assert capsys.readouterr().out == "\nthe advice\n"


def test_a_terminal_splits_and_shortens_a_table_that_a_page_has_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    columns = ["Name", "A", Column("Wide", wide_only=True), Column("B", splits=True)]
    rows = [["first", "a1", "w1", "b1"], ["second", "a2", "w2", "b2"]]
    report = Report(sections=[table(columns, rows, excerpt=Excerpt([0], "One more."))])
    lines = [line.split() for line in report_text(report, verbose=False).splitlines() if line.strip("─ ")]
    assert lines == [["Name", "A"], ["first", "a1"], ["One", "more."], ["Name", "B"], ["first", "b1"]]
    assert [cell for row in rows for cell in row if f">{cell}</td>" not in html_file(report)] == []


def test_code_is_never_wrapped(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    command = " ".join(["--flag value"] * 20)
    assert report_text(Report(sections=[Code(text=command)])) == command


def test_details_are_neither_printed_nor_made_without_verbose(capsys):
    made = []

    def slow():
        made.append("it")
        return [Text(lines=["later"])]

    report = Report(
        title="net",
        verdict="Yes.",
        sections=[
            Later(slow, is_detail=True),
            Text(lines=["aside"], is_detail=True),
            table(["Name", Column("Extra", is_detail=True)], [["first", "x1"], ["second", "x2"]], excerpt=Excerpt([0])),
            table(["Change"], [["tabled"]], in_words=["worded"]),
        ],
        next_steps=["Next."],
        notes=["key"],
        detail_notes=["minor"],
    )

    def words(**options):
        print_report(report, **options)
        return " ".join(word for word in capsys.readouterr().out.split() if word.strip("─-"))

    assert (words(), made) == ("Yes. net Name first worded Next. key Add --verbose for the details.", [])
    assert words(verbose=True) == "Yes. net Name Extra first x1 second x2 Change tabled Next. key later aside minor"
