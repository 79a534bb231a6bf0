"""What predict, run, simulate and plan do round their answer: check the outputs, write them, print and exit."""

from collections.abc import Callable, Mapping
from itertools import combinations
from pathlib import Path

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output, write_text
from runcast.cli.own_flags import errors_naming_flags, flags_in
from runcast.views.option_names import report_with_flags
from runcast.views.report import Report
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report


def check_outputs(paths: Mapping[str, Path | None], *, overwrite: bool) -> None:
    """Refuses a file that cannot be written, or that two flags name. `paths` is by flag."""
    given = {flag: path for flag, path in paths.items() if path}
    for first, second in combinations(given, 2):
        if given[first].resolve() == given[second].resolve():
            raise RuncastError(f"{first} and {second} both name {given[first]}. Give each a file of its own.")
    for path in given.values():
        check_output(path, overwrite=overwrite)


def answer(
    context: typer.Context,
    make_report: Callable[[], Report],
    *,
    html: Path | None,
    overwrite: bool,
    as_json: bool,
    verbose: bool,
    output: Path | None = None,
) -> None:
    """Exits with 1 if the report is a failure, and with 2 if it is a refusal or could not be checked.

    `output` is a file that `make_report` writes itself. No work starts before both files are known to be free.
    """
    check_outputs({"-o": output, "--html": html}, overwrite=overwrite)
    with errors_naming_flags(context):
        report = report_with_flags(make_report(), flags_in(context))
        if report.refusal:
            if as_json:
                print_report(report, as_json=True)
            raise RuncastError(report.refusal)
    if html:
        write_html(report, html)
    print_report(report, as_json=as_json, verbose=verbose)
    if report.failure or report.unchecked:
        if as_json:  # the terminal's report says it already
            note(f"{report.failure} {report.unchecked}".strip())
        raise typer.Exit(1 if report.failure else 2)


def write_html(report: Report, path: Path) -> None:
    from runcast.views.html import html_file

    write_text(path, html_file(report))
    note(f"Wrote {path}")
