"""`runcast results`: the commands that work on the store alone."""

import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import atomic_text, check_output
from runcast.base.progress import progress
from runcast.cli.commands import results_checks, results_sharing
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.cli.result_options import Label, Store, with_filters
from runcast.views.terminal.console import note, show, show_json
from runcast.views.terminal.render import print_report

if TYPE_CHECKING:
    from runcast.results.benchmark_record import Record
    from runcast.results.selection import Filter

_ROWS_SHOWN = 30
_MESSAGES_SHOWN = 50

command = typer.Typer(
    no_args_is_help=True,
    help="Browse, compare, replay, import and share benchmark records.\n\nExample: runcast results list --model resnet",
)


@command.command("list")
@with_filters()
def list_results(
    wanted: "Filter",
    limit: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, metavar="N", help="How many records to list. Default: 30, or all with --json."),
    ] = None,
    store: Store = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """List records, the most recently added first.

    \b
    Examples:
      runcast results list --model resnet50 --batch 1
      runcast results list --source mlperf --device orin --json
    """
    from runcast.results.choosing import stored
    from runcast.views.record_verdicts import list_verdict, opened_with
    from runcast.views.reports.records import records_report

    if as_json:
        show_json([entry.to_dict() for entry in islice(stored(store, wanted), limit)])
        return
    shown = limit or _ROWS_SHOWN
    records = [entry.record for entry in islice(stored(store, wanted), shown + 1)]
    if records:
        verdict = list_verdict(len(records[:shown]), has_more=len(records) > shown)
        print_report(opened_with(verdict, records_report(records[:shown])), verbose=verbose)
    else:
        show("No results. `runcast bench` and `runcast results import` add some.")
    if len(records) > shown:
        note(f"There are more than these {shown}. Filter them, or raise --limit.")


@command.command("show")
def show_result(
    id: Annotated[str, typer.Argument(metavar="ID", help="A record's id, or the start of it.")],
    store: Store = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Show a record: its times and what was timed. --verbose adds the host, and --json the raw samples.

    \b
    Example:
      runcast results show 3fa29c
    """
    from runcast.results.store.database import Database
    from runcast.results.store.queries import find
    from runcast.views.record_verdicts import opened_with, record_verdict
    from runcast.views.reports.records import record_report

    with Database(store) as database:
        entry = find(database, id)
    if as_json:
        show_json(entry.to_dict())
    else:
        report = record_report(entry.record, entry.labels)
        print_report(opened_with(record_verdict(entry.record), report), verbose=verbose)


@command.command("export")
@with_filters()
def export_results(
    wanted: "Filter",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .json or .csv file. Default: stdout.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, whatever the file's name.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON, whatever the file's name.")] = False,
    overwrite: Overwrite = False,
    store: Store = None,
) -> None:
    """Write records as JSON, which imports again whole, or as CSV, which has their figures but no samples.

    \b
    Examples:
      runcast results export --label main -o baseline.json
      runcast results export --source mlperf -o mlperf.csv
    """
    from runcast.results import export
    from runcast.results.choosing import stored

    suffix = Path(output.name.lower().removesuffix(".gz")).suffix if output else ".json"
    if as_csv == as_json and (as_csv or suffix not in (".json", ".csv")):
        raise RuncastError("choose one format: name a .json or .csv file, or pass one of --json and --csv.")
    write = export.write_csv if as_csv or (suffix == ".csv" and not as_json) else export.write_json
    records = (entry.record for entry in stored(store, wanted))
    if output is None:
        write(sys.stdout, records)
        return
    check_output(output, overwrite=overwrite)
    with atomic_text(output) as file:
        count = write(file, records)
    note(f"Wrote {count:,} results to {output}.")


@command.command("import")
def import_results(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or folders to search.")],
    label: Label = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Import results of Collective Knowledge, MLPerf, CM, pytest-benchmark, Google Benchmark, vLLM or runcast.

    The format is detected. Importing twice adds nothing. A malformed file is named and the others are still
    imported; the exit status is then 2.

    \b
    Examples:
      runcast results import inference_results_v5.1/
      runcast results import .benchmarks/ --label main
    """
    from runcast.results.importers.scan import FORMATS, Scan
    from runcast.results.store.database import Database
    from runcast.results.store.writes import add_records

    scan, found = Scan(), 0

    def counted() -> Iterator["Record"]:
        nonlocal found
        with progress("Results read") as advance:
            for record in scan.records(paths):
                found += 1
                advance(1)
                yield record

    with Database(store) as database:
        added = add_records(database, counted(), label=label)
    if as_json:
        show_json({"added": added, "known": found - added, **vars(scan)})
    else:
        show(f"Added {added:,} results from {scan.files_read:,} files; {found - added:,} were already stored.")
        if scan.passed_over:
            show(f"{len(scan.passed_over):,} other files hold no results of their own; --json lists them.")
    messages = [f"error: {fault}" for fault in scan.faults] + [f"left out: {row}" for row in scan.left_out]
    for message in messages[:_MESSAGES_SHOWN]:
        note(message)
    if len(messages) > _MESSAGES_SHOWN:
        note(f"{len(messages) - _MESSAGES_SHOWN:,} more messages are not shown; --json lists them all.")
    if scan.faults:
        raise typer.Exit(2)
    if not scan.files_read:
        raise RuncastError(f"found no result files there. runcast reads results of {FORMATS}.")


command.command("compare")(results_checks.compare)
command.command("replay")(results_checks.replay)
command.command("push")(results_sharing.push)
command.command("pull")(results_sharing.pull)
command.command("retract")(results_sharing.retract)
command.add_typer(results_sharing.token_command, name="token")
