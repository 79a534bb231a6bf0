"""`runcast profile`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.units import parse_share
from runcast.cli.answering import check_outputs, write_html
from runcast.cli.flags import Guidance, Images, Loss, Model, Steps, input_options, workload_options
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.cli.own_flags import errors_naming_flags
from runcast.views.report import Report
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report


@workload_options()
def command(
    context: typer.Context,
    model: Model,
    options: dict[str, Any],
    loss: Loss = None,
    steps: Steps = None,
    guidance: Guidance = None,
    images: Images = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run it on this machine and time each part.")] = False,
    depth: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="How many levels of modules to show. Default: 4.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="How many operators to show, and how many children of each module. Default: 8."
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if an operator has no formula.")] = False,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with a profile that -o saved.")] = None,
    max_increase: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="With --against, exit with 1 if a total grew by more than this. Default: 0%."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Save the profile, for `runcast predict FILE` or --against."
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report to this HTML file, with charts.")
    ] = None,
    chrome_trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto.")] = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Count a model's parameters, MACs, FLOPs and memory.

    The figures are given by module and, with --verbose, by phase and operator. Only --measure needs the weights.

    \b
    Examples:
      runcast profile llama-3.1-8b --mode generate --seq 512 --new-tokens 128
      runcast profile resnet-18 --mode train --measure --html report.html
      runcast profile model.py:make -o old.json
      runcast profile model.py:make --against old.json --max-increase 5%
    """
    from runcast.jobs.profile import profile
    from runcast.views import growth
    from runcast.views.profile_figures import profile_document
    from runcast.views.reports.profile import profile_report

    if max_increase is not None and against is None:
        raise RuncastError("--max-increase needs a saved profile to compare with. Add --against FILE.")
    limit = parse_share(max_increase or "0%")
    check_outputs({"--output": output, "--html": html, "--chrome-trace": chrome_trace}, overwrite=overwrite)
    baseline = growth.read_baseline(against) if against else None

    with errors_naming_flags(context):
        result = profile(model, measure=measure, **options, **input_options(loss, steps, guidance, images))
    check = growth.compare(baseline, profile_document(result), limit) if baseline else None

    def report(*, for_page: bool) -> Report:
        made = profile_report(result, depth, top, for_page=for_page)
        if check is None:
            return made
        from runcast.views.reports.growth import with_growth

        return with_growth(made, check, str(against), top)

    for path, save in ((output, result.save), (chrome_trace, result.save_chrome_trace)):
        if path:
            save(path)
            note(f"Wrote {path}")
    if html:
        write_html(report(for_page=True), html)
    print_report(report(for_page=False), as_json=as_json, verbose=verbose)
    if is_incomplete := strict and result.uncounted:
        note(f"Failed: no formula for {', '.join(result.uncounted)}.")
    if is_incomplete or (check and not check.passed):
        raise typer.Exit(1)
