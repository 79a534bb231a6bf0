"""`runcast profile`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output, write_text
from runcast.base.units import parse_share
from runcast.cli.flags import Guidance, Images, Loss, Model, Steps, input_options, workload_options
from runcast.cli.output_flags import Json, Overwrite
from runcast.views.terminal.console import note, show, show_json

_GROWN_MODULES_SHOWN = 20


@workload_options()
def command(
    model: Model,
    options: dict[str, Any],
    loss: Loss = None,
    steps: Steps = None,
    guidance: Guidance = None,
    images: Images = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run it on this machine and time each part.")] = False,
    depth: Annotated[int | None, typer.Option(metavar="N", min=0, help="Levels of modules. Default: 4.")] = None,
    top: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Operators, and children per module. Default: 8.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if an operator has no formula.")] = False,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with a saved profile.")] = None,
    max_increase: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Exit with 1 if a total grew by more. Default: 0%.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the profile.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with charts.")] = None,
    chrome_trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count a model's parameters, MACs, FLOPs and memory.

    The figures are given by module, operator and phase. No weights are needed, unless it is measured.

    \b
    Examples:
      runcast profile llama-3.1-8b --mode generate --seq 512 --new-tokens 128
      runcast profile resnet-18 --mode train --measure --html report.html
      runcast profile model.py:make -o old.json
      runcast profile model.py:make --against old.json --max-increase 5%
    """
    from runcast.jobs.profile import profile
    from runcast.views.profile_figures import profile_document
    from runcast.views.terminal import growth
    from runcast.views.terminal.profile_tree import profile_view

    if max_increase is not None and against is None:
        raise RuncastError("--max-increase needs a saved profile to compare with. Add --against FILE.")
    limit = parse_share(max_increase or "0%")
    written = [check_output(path, overwrite=overwrite).resolve() for path in (output, html, chrome_trace) if path]
    if len(set(written)) < len(written):
        raise RuncastError("--output, --html and --chrome-trace each need a file of their own.")
    baseline = growth.read_baseline(against) if against else None

    result = profile(model, measure=measure, **options, **input_options(loss, steps, guidance, images))

    comparison = growth.compare(baseline, profile_document(result), limit) if baseline else None
    if output:
        result.save(output)
    if html:
        from runcast.views.pages.profile_page import profile_page

        write_text(html, profile_page(result, depth, top))
    if chrome_trace:
        from runcast.views import chrome_trace as timeline

        write_text(chrome_trace, timeline.chrome_trace(result))
    if as_json:
        show_json(profile_document(result, depth, top) | ({"against": comparison.to_dict()} if comparison else {}))
    else:
        show(*profile_view(result, depth, top))
        if comparison and against:
            show("", *growth.comparison_view(comparison, against, top or _GROWN_MODULES_SHOWN))
    for path in filter(None, (output, html, chrome_trace)):
        note(f"Wrote {path}")
    if incomplete := strict and result.uncounted:
        note(f"Failed: no formula for {', '.join(result.uncounted)}.")
    if incomplete or (comparison and not comparison.passed):
        raise typer.Exit(1)
