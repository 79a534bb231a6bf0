"""Finds the subcommand and turns errors into exit statuses."""

import inspect
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from runcast.base import progress
from runcast.base.errors import RuncastError
from runcast.sources.workloads.ownership import own_process

# In the order of --help. Each is a module in `commands`.
COMMANDS = (
    *("run", "predict", "explain", "simulate", "plan", "profile", "devices", "prices"),
    *("calibrate", "record", "fit"),
    *("bench", "results", "serve"),
    *("place", "blocks"),
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"runcast {version('runcast')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """What a PyTorch model will cost on hardware you do not have: time, memory and money.

    Example: runcast predict gpt2 --mode train --batch 8 --seq 1024 --on t4,h100-sxm
    """


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """typer passes on pydantic's words about a number, which call the flag "Input"."""
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            if not (error.param and (wanted := re.match(r"Input should be ([^,]+)", error.message))):
                raise
            plain = wanted[1].replace("a valid integer", "a whole number").replace("a valid ", "a ")
            raise RuncastError(f"{max(error.param.opts, key=len)} must be {plain}.") from None


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        module = import_module(f"runcast.cli.commands.{name}")
        command = module.command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    _keep_summaries_whole(app)
    return app


def _keep_summaries_whole(app: typer.Typer) -> None:
    """A list of commands cuts each summary at the end of its line, unless the summary is given outright."""
    for command in app.registered_commands:
        command.short_help = inspect.cleandoc(command.callback.__doc__ or "").partition("\n\n")[0]
    for group in app.registered_groups:
        if group.typer_instance is not None:
            _keep_summaries_whole(group.typer_instance)


def run_command(arguments: list[str]) -> None:
    # Loading only the command that was asked for keeps start-up short.
    app = build_app(arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS)
    token = progress.shown.set(True)
    owning = own_process.set(arguments[:1] != ["run"])  # which runs a script of the user's
    try:
        app(arguments, prog_name="runcast")
    except RuncastError as error:
        if os.environ.get("RUNCAST_TRACEBACK"):
            raise
        from runcast.views.terminal.console import note

        note(f"error: {error}")
        sys.exit(2)
    finally:
        progress.shown.reset(token)
        own_process.reset(owning)
