"""`runcast run`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.cli import running
from runcast.cli.answering import answer
from runcast.cli.flags import flags_of
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.jobs.parsing import STEP_OPTIONS
from runcast.jobs.run import SETTLED, run_script
from runcast.jobs.script_check import ScriptLimits
from runcast.sources.script import ScriptLaunch
from runcast.views.report import Report
from runcast.views.terminal.console import note

# All that follows the script is its own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_DEFAULT_DEVICE = "h100-sxm"


@flags_of("asked", ScriptLaunch, ScriptLimits, *STEP_OPTIONS, without=SETTLED)
def command(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND [ARGS...]", help="A script, a notebook or any command, with its arguments."),
    ],
    asked: dict[str, Any],
    on: Annotated[
        list[str] | None,
        running.devices_option(f"The devices to predict for, from `runcast devices`. Default: {_DEFAULT_DEVICE}."),
    ] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="COMMAND is a module, as for python -m.")] = False,
    advice: Annotated[
        bool | None,
        typer.Option(
            "--advice/--no-advice",
            help="Suggest changes to the script for every device, or for none. Default: for one device.",
            show_default=False,
        ),
    ] = None,
    measured: running.Measured = None,
    price: running.Price = None,
    prices: running.PriceFile = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Save the recorded step, for `runcast predict FILE` or --against."
        ),
    ] = None,
    html: running.Html = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Run an unchanged training script with no GPU, and predict its step.

    The script believes that it has the GPUs. No weights are loaded, and most of its steps are skipped. Files that
    it writes are thrown away, and it cannot reach the network except to read the Hugging Face hub. What it prints
    goes to stderr. Put runcast's options before the command.

    \b
    Examples:
      runcast run --on a100-sxm-40gb,h100-sxm --gpus 8 train.py --config big.yaml
      runcast run --on h100-sxm --gpus 64 --price h100-sxm=2.50 -m my.trainer
      runcast run accelerate launch --config_file fsdp.yaml train.py
      runcast run --python .venv/bin/python job.sbatch
      runcast run --measured trace.json.gz --on h100-sxm,mi300x train.py
      runcast run --must-fit --against main.json --max-increase 5% train.py
    """
    from runcast.jobs.profile import Profile
    from runcast.views.reports.script import script_report

    asked["prices"] = running.prices_of(prices, price)

    def report() -> Report:
        script, *arguments = words
        results = run_script(
            script,
            arguments,
            on or _DEFAULT_DEVICE,
            asked,
            module=module,
            output_to_stderr=True,
            advice=advice,
            measured=measured,
        )
        if output:
            first = next((each for each in results if not each.prediction.error), results[0])
            Profile(first.job.trace).save(output)
            note(f"Wrote {output}")
        made = script_report(results, asked.get("against"))
        if not (as_json or made.refusal):
            note("")  # after the script's own output
        return made

    answer(context, report, html=html, output=output, overwrite=overwrite, as_json=as_json, verbose=verbose)
