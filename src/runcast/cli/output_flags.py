"""The switches of nearly every command. They stand apart from `flags`, which takes a while to load."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the whole answer as JSON instead.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also print the details: every row, table and note.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an output file if it exists already.")]
