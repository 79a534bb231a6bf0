"""`runcast results compare` and `replay`."""

from typing import Annotated

import typer

from runcast.base.errors import RuncastError
from runcast.base.units import parse_seconds, parse_share
from runcast.cli.output_flags import Json, Verbose
from runcast.cli.result_options import Label, Processes, SampleTime, Store, Timeout, TorchDevice
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report

_SIDE = "A label, a file of results, or ids joined by commas."


def compare(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help=_SIDE)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=_SIDE)],
    threshold: Annotated[
        str, typer.Option(metavar="PERCENT", help="A smaller change than this counts as none.")
    ] = "10%",
    allow_new: Annotated[bool, typer.Option("--allow-new", help="Pass over workloads that BASELINE lacks.")] = False,
    store: Store = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Test whether NEW is slower than BASELINE. The exit status is 1 if a workload is slower, or now fails.

    It is 2 if any workload could not be tested. Each side needs at least two processes of each.

    \b
    Examples:
      runcast results compare main my-branch
      runcast results compare baseline.json 3fa29c --threshold 5%
    """
    from runcast.results import comparison
    from runcast.results.choosing import named_results
    from runcast.views.record_verdicts import comparisons_verdict, differences_notes, opened_with
    from runcast.views.reports.records import comparisons_report

    share = parse_share(threshold)
    comparisons = comparison.compare(named_results(baseline, store), named_results(new, store), threshold=share)
    verdicts = [each.verdict for each in comparisons]
    if set(verdicts) <= {"unmatched"}:
        raise RuncastError(
            "the two sides have no timed workload in common. `runcast results list` shows what is stored."
        )
    report = opened_with(
        comparisons_verdict(comparisons), comparisons_report(comparisons), differences_notes(comparisons)
    )
    print_report(report, as_json=as_json, verbose=verbose)
    if set(verdicts) & set(comparison.FAILING):
        raise typer.Exit(1)
    if skipped := [c for c in comparisons if c.verdict in ("untested", "unmatched") and (c.baseline or not allow_new)]:
        raise RuncastError(
            f"{len(skipped)} of {len(verdicts)} workloads could not be tested: a side lacks their times, has only one "
            "process, or is too noisy. Run more processes, or import several runs under one --label. "
            "--allow-new passes over workloads that the baseline lacks."
        )


def replay(
    id: Annotated[str, typer.Argument(metavar="ID", help="A record's id, or the start of it.")],
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Run this model, where the record's is not at hand.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many threads to run with. Default: the record's, if this machine has as many."
        ),
    ] = None,
    device: TorchDevice = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with a Hugging Face model.")
    ] = False,
    processes: Processes = None,
    time: SampleTime = "1s",
    timeout: Timeout = "10min",
    label: Label = None,
    store: Store = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run a record's workload on this machine, store the result, and show what differs in time and environment.

    Another system's record runs as the PyTorch preset of the same name.

    \b
    Examples:
      runcast results replay 3fa29c
      runcast results replay 3fa29c --model model.py:build
    """
    from runcast.measure.bench import benching
    from runcast.results import comparison
    from runcast.results.store.database import Database
    from runcast.results.store.queries import find
    from runcast.views.record_verdicts import differences_notes, opened_with, replay_verdict
    from runcast.views.reports.records import replay_report

    with Database(store) as database:
        original = find(database, id).record
    rerun = benching.replay(
        original.id,
        model=model,
        threads=threads,
        device=device,
        trust_remote_code=trust_remote_code,
        processes=processes,
        seconds=parse_seconds(time),
        timeout_seconds=parse_seconds(timeout),
        label=label,
        store=store,
    )
    (compared,) = comparison.judge([([original], [rerun])])
    report = opened_with(
        replay_verdict(compared), replay_report(original, rerun, compared), differences_notes([compared])
    )
    print_report(report, as_json=as_json, verbose=verbose)
    for remark in rerun.notes:
        note(remark)
    if rerun.status == "failed":
        raise RuncastError(f"the replay failed: {rerun.error}")
