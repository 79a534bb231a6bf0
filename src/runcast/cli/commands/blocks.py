"""`runcast blocks`: from a binary to a training set and a throughput model."""

import sys
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.extras import require
from runcast.base.units import parse_count, parse_seconds, parse_share
from runcast.cli.output_flags import Json, Overwrite
from runcast.views.terminal import block_views as views
from runcast.views.terminal.console import note, show_json

if TYPE_CHECKING:
    from runcast.blocks.block import Block, Tally
    from runcast.blocks.formats.block_writer import Destination

command = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Extract, time and predict x86-64 basic blocks.\n\nExample: runcast blocks predict 480fafc04801d8 --cpu skl",
)

_LISTED_BLOCKS = 10
_PATIENCE = "8s"  # for each 200 blocks


class Architecture(StrEnum):
    graph = "graph"
    sequence = "sequence"


_FORMATS = "a .tfrecord, .pbtxt, .csv (BHive's) or .hex file"
Inputs = Annotated[list[Path], typer.Argument(metavar="INPUT...", help=f"An ELF binary, LLVM IR, or {_FORMATS}.")]
Output = Annotated[Path, typer.Option("--output", "-o", help=f"Where to write: {_FORMATS}.")]
Symbols = Annotated[
    list[str] | None,
    typer.Option("--symbol", "-s", metavar="NAME", help="Only this function of a binary. Repeatable; takes * and ?."),
]
Runs = Annotated[int, typer.Option(min=1, max=99, help="Time each block so often, and keep the middle timing.")]
Limit = Annotated[str | None, typer.Option(metavar="COUNT", help="Stop after so many blocks, such as 20k.")]
Shards = Annotated[int | None, typer.Option(help="Deal the blocks out to files named NAME-00000-of-0000N.")]
SkipInvalid = Annotated[bool, typer.Option("--skip-invalid", help="Count and leave out blocks that cannot be read.")]
FromPer100 = Annotated[
    bool | None,
    typer.Option(
        "--from-per-100/--from-per-iteration", help="The unit of input records. Default: told from the timings."
    ),
]


def _begin(skip_invalid: bool = False) -> "Tally":
    require("blocks", "`runcast blocks`")
    from runcast.blocks.block import Tally

    return Tally(lenient=skip_invalid)


def _read(inputs: list[Path], tally: "Tally", limit: str | None = None, **options: Any) -> Iterator["Block"]:
    from runcast.blocks.formats.reading import read_files

    return islice(read_files(inputs, tally, **options), None if limit is None else min(parse_count(limit), sys.maxsize))


def _finish(document: dict[str, Any], tally: "Tally", view: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        show_json(document | {"left_out": dict(tally.counts)})
    else:
        view(document)
    views.note_left_out(tally.counts, tally.reencoded)
    for source in sorted(tally.per_100):
        note(f'The timings of "{source}" were read as cycles per 100 iterations. If not, pass --from-per-iteration.')


def _write(blocks: Iterator["Block"], destination: "Destination", tally: "Tally") -> dict[str, Any]:
    from runcast.blocks.formats.block_writer import write_blocks

    written, timed = write_blocks(blocks, destination, tally)
    outputs = [str(path) for path in destination.files]
    return {"blocks": written, "timed": timed, "unit": destination.unit, "outputs": outputs}


@command.command()
def extract(
    inputs: Annotated[
        list[Path], typer.Argument(metavar="BINARY...", help="ELF executables, libraries or objects; LLVM IR.")
    ],
    output: Output,
    symbols: Symbols = None,
    limit: Limit = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the distinct basic blocks of x86-64 binaries.

    Branches, calls, system calls and privileged instructions are left out.

    \b
    Examples:
      runcast blocks extract libm.so.6 -o libm.csv
      runcast blocks extract libtorch_cpu.so -s '*sgemm*' -o gemm.tfrecord
    """
    tally = _begin()
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import BINARY, LLVM_IR, format_of

    for path in inputs:
        if format_of(path) not in (BINARY, LLVM_IR):
            raise RuncastError(
                f"{path} is not an ELF binary or LLVM IR. `runcast blocks convert` takes files of blocks."
            )
    destination = Destination(output)
    destination.check(inputs, overwrite=overwrite)
    document = _write(_read(inputs, tally, limit, symbols=symbols or ()), destination, tally)
    _finish(document, tally, views.show_written, as_json)


@command.command()
def measure(
    inputs: Inputs,
    output: Output,
    symbols: Symbols = None,
    limit: Limit = None,
    shards: Shards = None,
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="A name for this CPU in the records.")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes, one to a core. Default: every core.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    patience: Annotated[
        str, typer.Option(metavar="TIME", help="How long 200 blocks may wait for a quiet core.")
    ] = _PATIENCE,
    runs: Runs = 1,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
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
    tally = _begin(skip_invalid)
    from runcast.blocks import measuring
    from runcast.blocks.formats.block_writer import Destination

    destination = Destination(output, shards)
    destination.check(inputs, overwrite=overwrite)
    destination = Destination(output, shards, measuring.vocabulary_path(output))
    destination.check(inputs, overwrite=overwrite, beside=[measuring.failures_path(output)])
    blocks = _read(inputs, tally, limit, symbols=symbols or ())
    document = measuring.measure(
        blocks,
        destination,
        patience_seconds=parse_seconds(patience),
        runs=runs,
        cpu=cpu,
        workers=workers,
        scheduler=scheduler,
    )
    _finish(document, tally, views.show_measured, as_json)
    views.note_doubts(document)
    if not document["measured"]:
        raise RuncastError(f"no block could be measured. {document['failures_file']} gives the reason for each.")


@command.command()
def annotate(
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tfrecord file.")],
    symbols: Symbols = None,
    limit: Limit = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the registers and memory that each block needs, for Gematria's own benchmarking.

    \b
    Example:
      runcast blocks annotate kernel.ll -o kernel.tfrecord
    """
    tally = _begin(skip_invalid)
    from runcast.blocks import annotating
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import TFRECORD, format_by_name

    if format_by_name(output.name) != TFRECORD:
        raise RuncastError(f"execution annotations need a .tfrecord file, and {output} is not one.")
    destination = Destination(output)
    destination.check(inputs, overwrite=overwrite)
    blocks = annotating.annotate(_read(inputs, tally, limit, symbols=symbols or ()), tally)
    _finish(_write(blocks, destination, tally), tally, views.show_written, as_json)


@command.command()
def convert(
    inputs: Inputs,
    output: Output,
    cpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose timings a CSV holds, or is to get from the records.")
    ] = None,
    from_per_100: FromPer100 = None,
    to_per_100: Annotated[
        bool, typer.Option("--to-per-100", help="Write records in cycles per 100 iterations.")
    ] = False,
    shards: Shards = None,
    vocabulary: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write Gematria's tokens.")] = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert between TFRecord, text proto and BHive CSV.

    A CSV holds cycles per 100 iterations; records are written in cycles per iteration.

    \b
    Examples:
      runcast blocks convert skl.csv -o skl.tfrecord --cpu skl
      runcast blocks convert skl.tfrecord -o skl.pbtxt
    """
    tally = _begin(skip_invalid)
    from runcast.blocks.formats.block_writer import Destination

    destination = Destination(output, shards, vocabulary, cpu, to_per_100)
    destination.check(inputs, overwrite=overwrite)
    document = _write(_read(inputs, tally, cpu=cpu, per_100=from_per_100), destination, tally)
    _finish(document, tally, views.show_written, as_json)


@command.command()
def train(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Timed blocks: .tfrecord, .pbtxt or .csv.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file, in safetensors format.")],
    architecture: Annotated[
        Architecture | None, typer.Option(help="graph (the default) is like GRANITE, sequence like Ithemal.")
    ] = None,
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="Train one head, for this CPU.")] = None,
    fine_tune: Annotated[bool, typer.Option("--fine-tune", help="Start from the shipped model, or --model.")] = False,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Fine-tune this model.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: 16 (sequence: 6), more on small sets.")] = None,
    held_out: Annotated[str, typer.Option(metavar="SHARE", help="The share of blocks kept for the report.")] = "10%",
    test: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Hold out this file's blocks instead.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the first weights and the order of the blocks.")] = 0,
    from_per_100: FromPer100 = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a throughput model, with a head for each CPU.

    Reports the error and Kendall's tau on held-out blocks.

    \b
    Examples:
      runcast blocks train libm.tfrecord -o host.safetensors --fine-tune
      runcast blocks train hsw.csv skl.csv -o m.safetensors --epochs 10
    """
    tally = _begin(skip_invalid)
    from runcast.blocks.block import UNNAMED_CPU
    from runcast.blocks.formats.block_writer import check_apart
    from runcast.blocks.model.examples import collect
    from runcast.blocks.model.model_file import SHIPPED, load_model, save_model

    if (share := parse_share(held_out)) >= 1:
        raise RuncastError("--held-out must be under 100%, to leave blocks to train on.")
    files = [*inputs, *(test or ())]
    check_apart(output, files, overwrite=overwrite)
    base = load_model(model or SHIPPED) if fine_tune or model else None
    if base and architecture not in (None, kind := base.network.architecture.split()[-1]):
        raise RuncastError(f"the model to fine-tune is a {kind} model. Leave out --architecture.")
    examples = collect(_read(files, tally, per_100=from_per_100), tally, cpu=cpu)
    if len(inputs) > 1 and any(UNNAMED_CPU in samples for samples in examples.values()):
        note("CSV files that name no CPU are taken to be of one. `runcast blocks convert --cpu` tells them apart.")

    from runcast.blocks.model import training

    chosen = training.among(_read(test, _begin(True))) if test else training.by_hash(share)
    kind = str(architecture or Architecture.graph)
    trained = training.train(examples, held_out=chosen, architecture=kind, base=base, epochs=epochs, seed=seed)
    save_model(trained, output)
    _finish(trained.report | {"output": str(output)}, tally, views.show_trained, as_json)


@command.command()
def learn(
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file, in safetensors format.")],
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUT...]", help="Code like yours. Default: libc and libm.")
    ] = None,
    limit: Annotated[str, typer.Option(metavar="COUNT", help="Measure a sample of at most so many blocks.")] = "100k",
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the blocks.")] = 48,
    runs: Runs = 3,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Extract, measure and fine-tune in one step, for a model of this machine.

    The timings are kept beside the model. The error is reported on functions that were left out.

    \b
    Example:
      runcast blocks learn -o host.safetensors
    """
    tally = _begin()
    from runcast.blocks import learning, measuring
    from runcast.blocks.formats.block_writer import Destination, check_apart
    from runcast.blocks.model.examples import collect
    from runcast.blocks.model.model_file import SHIPPED, load_model, save_model

    sources, timings = inputs or learning.system_libraries(), Destination(output.with_suffix(".tfrecord"))
    if output == timings.path:
        raise RuncastError(f"the timings go to {timings.path}. End the model's name in .safetensors.")
    check_apart(output, sources, overwrite=overwrite)
    timings.check(sources, overwrite=overwrite, beside=[measuring.failures_path(timings.path)])
    blocks = learning.sample(list(_read(sources, tally)), parse_count(limit))
    measured = measuring.measure(blocks, timings, patience_seconds=parse_seconds(_PATIENCE), runs=runs, cpu="host")
    views.note_doubts(measured)
    if not measured["measured"]:
        raise RuncastError(f"no block could be measured. {measured['failures_file']} gives the reason for each.")
    tally.counts.update(measured["failures"])

    from runcast.blocks.model import training

    examples, kept_back = collect(_read([timings.path], tally), tally), filter(learning.is_held_out, blocks)
    trained = training.train(examples, held_out=training.among(kept_back), base=load_model(SHIPPED), epochs=epochs)
    save_model(trained, output)
    _finish(trained.report | {"output": str(output), "timings": str(timings.path)}, tally, views.show_trained, as_json)


@command.command()
def predict(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help=f"A block in hex, an ELF binary, or {_FORMATS}.")
    ],
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="hsw, skl or ivb; or a CPU of --model.")] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A model from `runcast blocks train`.")] = None,
    symbols: Symbols = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=f"Write the predictions to {_FORMATS}.")] = None,
    listing: Annotated[
        bool | None, typer.Option(help="Show the instructions. Default: for --symbol, and for up to 10 blocks.")
    ] = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Predict the cycles that each block takes per iteration.

    \b
    Examples:
      runcast blocks predict 480fafc04801d8 --cpu skl
      runcast blocks predict blocks.csv --cpu hsw -o predicted.csv
      runcast blocks predict libm.so.6 -s hypot --model host.safetensors
    """
    tally = _begin(skip_invalid)
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import read_hex_or_files
    from runcast.blocks.model import inference
    from runcast.blocks.model.model_file import SHIPPED, load_model

    if output:
        Destination(output).check([Path(name) for name in inputs], overwrite=overwrite)
    loaded = load_model(model or SHIPPED)
    name = loaded.find_cpu(cpu)
    stream = inference.predict(read_hex_or_files(inputs, tally, symbols=symbols or ()), loaded, name, tally)
    if not (first := list(islice(stream, _LISTED_BLOCKS + 1))):
        raise RuncastError(f"there are no blocks to predict{tally.summary()}.")
    listed = (bool(symbols) or len(first) <= _LISTED_BLOCKS) if listing is None else listing
    predictions = [*first, *stream] if as_json else chain(first, stream)
    if output:
        written = _write((one.as_block() for one in predictions), Destination(output), tally)
    if as_json:
        show_json([one.to_dict(listing=listed) for one in predictions])
    elif output:
        views.show_written(written)
    else:
        views.show_predictions(one.to_dict(listing=listed) for one in predictions)
    views.note_left_out(tally.counts, tally.reencoded)
    for source in sorted(tally.per_100):
        note(f'The timings of "{source}" were read as cycles per 100 iterations. If not, pass --from-per-iteration.')
    if tally.extrapolated:
        note(f"Extrapolated: {tally.extrapolated:,} blocks hold instructions that no training block of {name} has.")
