"""The flags of the command that is running, so that its messages can name them."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from runcast.base.errors import RuncastError
from runcast.views.option_names import Flags, with_flags


def flags_in(context: typer.Context) -> Flags:
    """By Python keyword. Of two spellings, the longer is taken."""
    options = [each for each in context.command.params if each.param_type_name == "option"]
    return {each.name: max(each.opts, key=len) for each in options if each.name}


@contextmanager
def errors_naming_flags(context: typer.Context) -> Iterator[None]:
    try:
        yield
    except RuncastError as error:
        error.args = (with_flags(str(error), flags_in(context)),)
        raise
