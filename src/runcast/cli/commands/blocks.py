"""`runcast blocks`: from a binary to a training set and a throughput model."""

import typer

from runcast.cli.commands import blocks_data, blocks_models

command = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Extract, time and predict x86-64 basic blocks.\n\nExample: runcast blocks predict 480fafc04801d8 --cpu skl",
)
command.command()(blocks_data.extract)
command.command()(blocks_data.measure)
command.command()(blocks_data.annotate)
command.command()(blocks_data.convert)
command.command()(blocks_models.train)
command.command()(blocks_models.learn)
command.command()(blocks_models.predict)
