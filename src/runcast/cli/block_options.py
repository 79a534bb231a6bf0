"""Options that the `runcast blocks` commands share."""

from pathlib import Path
from typing import Annotated

import typer

PATIENCE = "8s"  # for each 200 blocks
FORMATS = "a .tfrecord, .pbtxt, .csv (BHive's) or .hex file"
Inputs = Annotated[list[Path], typer.Argument(metavar="INPUT...", help=f"An ELF binary, LLVM IR, or {FORMATS}.")]
Output = Annotated[Path, typer.Option("--output", "-o", help=f"Where to write: {FORMATS}.")]
Symbols = Annotated[
    list[str] | None,
    typer.Option(
        "--symbol",
        "-s",
        metavar="NAME",
        help="Only this function of a binary. Give it again for more; * and ? are wildcards.",
    ),
]
Runs = Annotated[int, typer.Option(min=1, max=99, help="Time each block this many times, and keep the middle timing.")]
Limit = Annotated[str | None, typer.Option(metavar="COUNT", help="Stop after this many blocks, such as 20k.")]
Shards = Annotated[int | None, typer.Option(help="Split the blocks over this many files, named NAME-00000-of-0000N.")]
SkipInvalid = Annotated[bool, typer.Option("--skip-invalid", help="Count and leave out blocks that cannot be read.")]
FromPer100 = Annotated[
    bool | None,
    typer.Option(
        "--from-per-100/--from-per-iteration",
        help="The input's unit: cycles per 100 iterations, or per iteration. Default: told from the timings' size.",
    ),
]
