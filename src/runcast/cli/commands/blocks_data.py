"""`runcast blocks extract`, `measure`, `annotate` and `convert`: making a training set."""

from pathlib import Path
from typing import Annotated

import typer

from runcast.base.errors import RuncastError
from runcast.base.units import parse_seconds
from runcast.cli.block_options import (
    PATIENCE,
    FromPer100,
    Inputs,
    Limit,
    Output,
    Runs,
    Shards,
    SkipInvalid,
    Symbols,
)
from runcast.cli.block_streams import begin, finish, note_doubts, read, write
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.views.reports.blocks import measured_report, written_report


def extract(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="BINARY...", help="ELF executables, libraries or objects; LLVM IR.")
    ],
    output: Output,
    symbols: Symbols = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Write the distinct basic blocks of x86-64 binaries.

    Branches, calls, system calls and privileged instructions are left out.

    \b
    Examples:
      runcast blocks extract libm.so.6 -o libm.csv
      runcast blocks extract libtorch_cpu.so -s '*sgemm*' -o gemm.tfrecord
    """
    tally = begin()
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import BINARY, LLVM_IR, format_of

    for path in inputs:
        if format_of(path) not in (BINARY, LLVM_IR):
            raise RuncastError(
                f"{path} is not an ELF binary or LLVM IR. `runcast blocks convert` takes files of blocks."
            )
    destination = Destination(output)
    destination.check(inputs, overwrite=overwrite)
    document = write(read(inputs, tally, limit, symbols=symbols or ()), destination, tally)
    finish(document, tally, written_report, as_json, verbose)


def measure(
    inputs: Inputs,
    output: Output,
    symbols: Symbols = None,
    limit: Limit = None,
    shards: Shards = None,
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="A name for this CPU in the records.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="How many processes time blocks, each on a core of its own. Default: every core.")
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    patience: Annotated[
        str, typer.Option(metavar="TIME", help="How long 200 blocks may wait for a quiet core.")
    ] = PATIENCE,
    runs: Runs = 1,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Time blocks in a sandbox, and write a training set.

    Beside the output go NAME.vocab.txt and NAME.failures.csv. If it is interrupted, the same command resumes.
    Needs Linux on x86-64.

    \b
    Examples:
      runcast blocks measure libm.so.6 -o libm.tfrecord
      runcast blocks measure blocks.csv -o zen3.tfrecord --cpu zen3 --shards 8
    """
    tally = begin(skip_invalid)
    from runcast.blocks import measuring
    from runcast.blocks.formats.block_writer import Destination

    destination = Destination(output, shards)
    destination.check(inputs, overwrite=overwrite)
    destination = Destination(output, shards, measuring.vocabulary_path(output))
    destination.check(inputs, overwrite=overwrite, beside=[measuring.failures_path(output)])
    blocks = read(inputs, tally, limit, symbols=symbols or ())
    document = measuring.measure(
        blocks,
        destination,
        patience_seconds=parse_seconds(patience),
        runs=runs,
        cpu=cpu,
        workers=workers,
        scheduler=scheduler,
    )
    finish(document, tally, measured_report, as_json, verbose)
    note_doubts(document)
    if not document["measured"]:
        raise RuncastError(f"no block could be measured. {document['failures_file']} gives the reason for each.")


def annotate(
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tfrecord file.")],
    symbols: Symbols = None,
    limit: Limit = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Write the registers and memory that each block needs, for Gematria's own benchmarking.

    \b
    Example:
      runcast blocks annotate kernel.ll -o kernel.tfrecord
    """
    tally = begin(skip_invalid)
    from runcast.blocks import annotating
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import TFRECORD, format_by_name

    if format_by_name(output.name) != TFRECORD:
        raise RuncastError(f"execution annotations need a .tfrecord file, and {output} is not one.")
    destination = Destination(output)
    destination.check(inputs, overwrite=overwrite)
    blocks = annotating.annotate(read(inputs, tally, limit, symbols=symbols or ()), tally)
    finish(write(blocks, destination, tally), tally, written_report, as_json, verbose)


def convert(
    inputs: Inputs,
    output: Output,
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The CPU that the timings in a CSV are from, or whose timings are to be written to one.",
        ),
    ] = None,
    from_per_100: FromPer100 = None,
    to_per_100: Annotated[
        bool, typer.Option("--to-per-100", help="Write records in cycles per 100 iterations.")
    ] = False,
    shards: Shards = None,
    vocabulary: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write Gematria's tokens.")] = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Convert between TFRecord, text proto and BHive CSV.

    A CSV holds cycles per 100 iterations; records are written in cycles per iteration.

    \b
    Examples:
      runcast blocks convert skl.csv -o skl.tfrecord --cpu skl
      runcast blocks convert skl.tfrecord -o skl.pbtxt
    """
    tally = begin(skip_invalid)
    from runcast.blocks.formats.block_writer import Destination

    destination = Destination(output, shards, vocabulary, cpu, to_per_100)
    destination.check(inputs, overwrite=overwrite)
    document = write(read(inputs, tally, cpu=cpu, per_100=from_per_100), destination, tally)
    finish(document, tally, written_report, as_json, verbose)
