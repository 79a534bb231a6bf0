"""`runcast run`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.files.writing import check_output, write_text
from runcast.cli import running
from runcast.cli.flags import flags_of
from runcast.cli.output_flags import Json, Overwrite
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.run import SETTLED, run_script
from runcast.sources.script import ScriptLaunch
from runcast.views.terminal.console import note, show, show_json

# All that follows the script is its own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_DEFAULT_DEVICE = "h100-sxm"


@flags_of("asked", ScriptLaunch, *STEP_OPTIONS, without=SETTLED)
def command(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS...]", help="The script and its arguments.")],
    asked: dict[str, Any],
    on: Annotated[
        list[str] | None, running.devices_option(f"Devices from `runcast devices`. Default: {_DEFAULT_DEVICE}.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module, as for python -m.")] = False,
    price: running.Price = None,
    prices: running.PriceFile = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Save the step as a profile.")
    ] = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Run an unchanged training script with no GPU, and predict its step.

    The script believes that it has the GPUs. No weights are loaded, and most of its steps are skipped. What it
    writes is thrown away, and of the network it can only read the Hugging Face hub. Options go before the script.

    \b
    Examples:
      runcast run --on a100-sxm-40gb,h100-sxm --gpus 8 train.py --config big.yaml
      runcast run --on h100-sxm --gpus 64 --price h100-sxm=2.50 -m my.trainer
    """
    from runcast.jobs.profile import Profile
    from runcast.views.terminal.prediction_view import predictions_view

    asked["prices"] = running.prices_of(prices, price)
    if output and html and output.resolve() == html.resolve():
        raise RuncastError(f"-o and --html both name {output}. Give each a file of its own.")
    for path in filter(None, (output, html)):
        check_output(path, overwrite=overwrite)

    results = run_script(words[0], words[1:], on or _DEFAULT_DEVICE, asked, module=module, output_to_stderr=as_json)
    predictions = [each.prediction for each in results]
    first = next((each for each in results if not each.prediction.error), results[0])
    if output:
        Profile(first.job.trace).save(output)
        note(f"Wrote {output}")
    if html and not first.prediction.error:
        from runcast.views.pages.prediction_page import prediction_page

        write_text(html, prediction_page(results))
        note(f"Wrote {html}")
    if as_json:
        show_json([each.to_dict() | {"measured": []} for each in predictions])
    if first.prediction.error:
        raise RuncastError(" ".join(dict.fromkeys(each.error or "" for each in predictions)))
    if not as_json:
        show("", *predictions_view(first.job.trace, predictions, {}))
